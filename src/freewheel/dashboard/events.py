"""A run's events: the newest, those that are marked on curves, and the alerts that are still open."""

from collections import deque
from typing import Any

from freewheel.dashboard.curves import is_number
from freewheel.store.readers.tail import Tail

Event = dict[str, Any]
MARKED = ("alert", "collapse", "rollback", "restart", "stall", "resumed", "reward_jump", "forked")
KEPT = 300


class RunEvents:
    """What the page shows of a run's events.jsonl, kept up to date as the file grows."""

    def __init__(self, tail: Tail) -> None:
        self.tail = tail
        self.newest: deque[Event] = deque(maxlen=KEPT)
        self.marks: deque[Event] = deque(maxlen=KEPT)
        self.open: dict[tuple[str, str], Event] = {}

    def update(self) -> None:
        if self.tail.rewind_if_rewritten():
            for kept in (self.newest, self.marks, self.open):
                kept.clear()
        for event in self.tail.rows():
            has_position = is_number(event.get("step")) and is_number(event.get("time"))
            if not (has_position and all(isinstance(event.get(key), str) for key in ("kind", "message"))):
                self.tail.damaged += 1
                continue
            self.newest.append(event)
            if event["kind"] in MARKED:
                self.marks.append({key: event[key] for key in ("step", "kind", "message")})
            self._update_open_alerts(event)

    def _update_open_alerts(self, event: Event) -> None:
        alarm = str(event.get("alarm", ""))
        match event["kind"]:
            case "alert" | "collapse":
                self.open[event["kind"], alarm] = event
            case "alert_cleared":
                self.open.pop(("alert", alarm), None)
            case "recovered":
                self.open.pop(("collapse", ""), None)
            case "rollback":
                self.open.clear()
