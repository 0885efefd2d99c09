"""How `freewheel check --cluster` prints its report."""

import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from freewheel.commands.rehearsal.links import Outcome
from freewheel.terminal import printable

LABELS = {"ok": "ok", "warning": "warning", "failed": "FAILED", "skipped": "skipped"}


def has_passed(outcomes: Sequence[Outcome]) -> bool:
    return all(outcome.status in ("ok", "warning") for outcome in outcomes)


def rehearsal_as_json(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    return {"passed": has_passed(outcomes), "links": list(map(asdict, outcomes))}


def format_rehearsal(outcomes: Sequence[Outcome]) -> str:
    width = max(len(outcome.link) for outcome in outcomes)
    lines = []
    for outcome in outcomes:
        seconds = "" if outcome.status == "skipped" else f"{outcome.seconds:.1f} s"
        row = f"{LABELS[outcome.status]:8} {outcome.link:{width}} {seconds:>8}"
        if outcome.status == "ok":
            lines.append(f"{row}  {outcome.seen}")
        else:
            lines.append(row.rstrip())
            lines += textwrap.indent(f"{outcome.seen}\n{outcome.mend}".strip(), "    ").splitlines()
    failed = ", ".join(outcome.link for outcome in outcomes if outcome.status == "failed")
    verdict = "Passed." if has_passed(outcomes) else f"Failed: {failed}. What depends on that was not tried."
    return printable("\n".join([*lines, "", verdict]))
