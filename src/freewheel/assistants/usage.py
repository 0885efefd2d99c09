"""Counts what each second model is asked, which is what it costs."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass

from freewheel.assistants.protocol import AssistantTurn


@dataclass
class Usage:
    """One model's totals. Each field is a metric."""

    requests: int = 0
    retries: int = 0
    failed: int = 0
    """The requests that got no usable reply on any try."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0.0
    """Summed over the requests, with their waits."""

    @contextmanager
    def request(self) -> Iterator[None]:
        self.requests += 1
        started = time.monotonic()
        try:
            yield
        except Exception:
            self.failed += 1
            raise
        finally:
            self.seconds += time.monotonic() - started

    def add_tokens(self, turn: AssistantTurn) -> None:
        self.prompt_tokens += turn.prompt_tokens
        self.completion_tokens += turn.completion_tokens

    def add_change(self, before: "Usage", now: "Usage") -> None:
        """What another process has counted meanwhile."""
        for name, total in vars(now).items():
            setattr(self, name, getattr(self, name) + total - getattr(before, name))

    def __str__(self) -> str:
        return (
            f"{self.requests:,} requests ({self.failed:,} failed, {self.retries:,} retries), "
            f"{self.prompt_tokens:,} prompt tokens and {self.completion_tokens:,} completion tokens"
        )


class UsageMetrics:
    """Turns the totals into what each step adds."""

    def __init__(self, usage: Mapping[str, Usage]) -> None:
        self._usage = usage
        self._taken: dict[str, float] = {}

    def take(self) -> dict[str, float]:
        before = self._taken
        self._taken = {
            f"models/{name}/{field}": total
            for name, usage in self._usage.items()
            for field, total in asdict(usage).items()
        }
        return {metric: total - before.get(metric, 0) for metric, total in self._taken.items()}
