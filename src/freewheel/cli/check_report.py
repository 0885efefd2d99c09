"""How `freewheel check` prints its report."""

from dataclasses import asdict
from typing import Any

from freewheel.commands.check.findings import Report
from freewheel.terminal import printable


def report_as_json(report: Report) -> dict[str, Any]:
    return {"passed": report.passed} | asdict(report)


def format_report(report: Report) -> str:
    lines = []
    for where, load in report.loads.items():
        lines.append(f"{where}: {load.episodes} episodes, {load.concurrency} at once, {load.failed} failed")
        rows = (
            [("tool", "calls", "errors", "faults", "time-outs", "retries", "p50 ms", "p99 ms")]
            if load.tools
            else []
        )
        for name, tool in load.tools.items():
            p50, p99 = (
                "-" if each is None else f"{each * 1000:.1f}" for each in (tool.seconds_p50, tool.seconds_p99)
            )
            rows.append(
                (
                    name,
                    str(tool.calls),
                    str(tool.errors),
                    str(tool.faults),
                    str(tool.timeouts),
                    str(tool.retries),
                    p50,
                    p99,
                )
            )
        width = max((len(row[0]) for row in rows), default=0)
        lines += [f"  {name:{width}}" + "".join(f"{cell:>11}" for cell in cells) for name, *cells in rows]
    grave = [finding for finding in report.findings if finding.grave]
    warnings = [finding for finding in report.findings if not finding.grave]
    lines += ["", *(f"warning: {each}" for each in warnings), *(f"GRAVE: {each}" for each in grave)]
    verdict = "Passed." if report.passed else "Failed. To accept a kind of finding, list it in check.allow."
    return printable("\n".join([*lines, f"{len(grave)} grave, {len(warnings)} to note. {verdict}"]))
