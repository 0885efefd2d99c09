"""Records what a worker spends its time on."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from freewheel.records import Span

Function = TypeVar("Function", bound=Callable[..., Any])
GAP_SECONDS = 0.02
"""Work of one kind with shorter gaps than this makes one span, or a long run would have billions."""


def activity(name: str) -> Callable[[Function], Function]:
    """Have the time for which a service's method blocks its worker recorded under `name`."""

    def mark(method: Function) -> Function:
        method.__dict__["activity"] = name
        return method

    return mark


def activity_of(method: Callable[..., object]) -> str | None:
    return getattr(method, "activity", None)


class SpanRecorder:
    """Holds a worker's spans until the heartbeat's thread sends them."""

    def __init__(self) -> None:
        self._spans: list[Span] = []
        self._lock = threading.Lock()

    def add(self, name: str, start: float, end: float) -> None:
        with self._lock:
            last = self._spans[-1] if self._spans else None
            if last and last.activity == name and start - last.end < GAP_SECONDS:
                last.end = end
                last.busy += end - start
            else:
                self._spans.append(Span(name, start, end, end - start))

    def take(self) -> list[Span]:
        with self._lock:
            spans = self._spans
            self._spans = []
        return spans
