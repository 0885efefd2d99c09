"""What a worker spends its time on."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from freewheel.records import Span

Method = TypeVar("Method", bound=Callable[..., Any])
# Work of one kind with shorter gaps than this makes one span, or a long run would have billions.
GAP_SECONDS = 0.02


def activity(name: str) -> Callable[[Method], Method]:
    """Have the time spent in a service's method recorded under `name`."""

    def mark(method: Method) -> Method:
        method.activity = name  # type: ignore[attr-defined]
        return method

    return mark


class SpanRecorder:
    def __init__(self) -> None:
        self._spans: list[Span] = []
        self._lock = threading.Lock()

    def add(self, name: str, start: float, end: float) -> None:
        with self._lock:
            last = self._spans[-1] if self._spans else None
            if last and last.activity == name and start - last.end < GAP_SECONDS:
                last.end, last.busy = end, last.busy + end - start
            else:
                self._spans.append(Span(name, start, end, end - start))

    def take(self) -> list[Span]:
        with self._lock:
            spans, self._spans = self._spans, []
        return spans
