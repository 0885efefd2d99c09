"""How `freewheel check` prints its report."""

import textwrap
from dataclasses import asdict
from typing import Any

from freewheel.commands.check.findings import Finding, Report, ToolStats
from freewheel.terminal import printable

TOOL_HEADER = ("tool", "calls", "errors", "faults", "time-outs", "retries", "p50 ms", "p99 ms")


def report_as_json(report: Report) -> dict[str, Any]:
    return {
        "passed": report.passed,
        "loads": {where: asdict(load) for where, load in report.loads.items()},
        "findings": [_finding_as_json(finding) for finding in report.findings],
    }


def format_report(report: Report) -> str:
    lines = []
    for where, load in report.loads.items():
        lines.append(f"{where}: {load.episodes} episodes, {load.concurrency} at once, {load.failed} failed")
        if load.tools:
            lines += _tool_table(load.tools)
    errors = [f"ERROR: {_with_traceback(finding)}" for finding in report.findings if finding.is_error]
    warnings = [f"warning: {_with_traceback(finding)}" for finding in report.findings if not finding.is_error]
    verdict = "Passed." if report.passed else "Failed. To accept a kind of finding, list it in check.allow."
    summary = f"Errors: {len(errors)}. Warnings: {len(warnings)}. {verdict}"
    return printable("\n".join([*lines, "", *warnings, *errors, summary]))


def _with_traceback(finding: Finding) -> str:
    return f"{finding}\n{textwrap.indent(finding.traceback or '', '    ')}".rstrip()


def _finding_as_json(finding: Finding) -> dict[str, Any]:
    """Users' scripts read these keys."""
    return {
        "kind": finding.kind,
        "where": finding.where,
        "seen": finding.problem,
        "mend": finding.advice,
        "grave": finding.is_error,
        "traceback": finding.traceback,
    }


def _tool_table(tools: dict[str, ToolStats]) -> list[str]:
    rows: list[tuple[str, ...]] = [TOOL_HEADER]
    for name, tool in tools.items():
        counts = (tool.calls, tool.errors, tool.faults, tool.timeouts, tool.retries)
        rows.append(
            (name, *map(str, counts), _milliseconds(tool.seconds_p50), _milliseconds(tool.seconds_p99))
        )
    width = max(len(row[0]) for row in rows)
    lines = []
    for name, *cells in rows:
        lines.append(f"  {name:{width}}" + "".join(f"{cell:>11}" for cell in cells))
    return lines


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:.1f}"
