"""What a check reports."""

from dataclasses import dataclass, field

from freewheel.config.sections.run import FindingKind


@dataclass(frozen=True)
class Finding:
    kind: FindingKind
    where: str
    seen: str
    mend: str
    grave: bool

    def __str__(self) -> str:
        return f"{self.where} [{self.kind}]: {self.seen.rstrip('.')}. {self.mend}"


@dataclass(frozen=True)
class ToolReading:
    calls: int
    errors: int
    """Calls that gave the model an error message, as many made-up ones should."""
    faults: int
    timeouts: int
    retries: int
    """Attempts that failed or timed out, and were repeated."""
    seconds_p50: float | None
    seconds_p99: float | None


@dataclass(frozen=True)
class Load:
    """What one source did under load."""

    concurrency: int
    episodes: int
    failed: int
    tools: dict[str, ToolReading]


@dataclass
class Report:
    loads: dict[str, Load] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not any(finding.grave for finding in self.findings)
