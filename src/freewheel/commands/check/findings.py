"""What a check reports."""

from dataclasses import dataclass, field

from freewheel.config.sections.run import FindingKind


@dataclass(frozen=True)
class Finding:
    """One problem that a check found, and how to fix it. Only an error fails the check."""

    kind: FindingKind
    where: str
    problem: str
    advice: str
    is_error: bool
    traceback: str | None = None
    """That of the first episode which failed in this way."""

    def __str__(self) -> str:
        return f"{self.where} [{self.kind}]: {self.problem.rstrip('.')}. {self.advice}"


@dataclass(frozen=True)
class ToolStats:
    """How one tool behaved under load."""

    calls: int
    errors: int
    """Calls that gave the model an error message, as many generated ones should."""
    faults: int
    timeouts: int
    retries: int
    """Attempts that failed or timed out, and were repeated."""
    seconds_p50: float | None
    seconds_p99: float | None


@dataclass(frozen=True)
class LoadStats:
    """How one source or evaluation behaved under load."""

    concurrency: int
    episodes: int
    failed: int
    tools: dict[str, ToolStats]


@dataclass
class Report:
    """Everything that `freewheel check` prints."""

    loads: dict[str, LoadStats] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not any(finding.is_error for finding in self.findings)
