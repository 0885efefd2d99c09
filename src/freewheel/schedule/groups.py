"""Groups and their slots, as the scheduler sees them."""

from dataclasses import dataclass, field
from typing import Literal

from freewheel.records import FinalState

NEVER = 2**62


@dataclass(eq=False)
class Slot:
    """One attempt at one of a group's rollouts. Its id is the episode's."""

    id: int
    group: "Group" = field(repr=False)
    deadline: int
    """The last version that this may update and still be within the staleness bound."""
    protected: bool
    """Whether the trainer must wait for it rather than let it go stale."""
    status: Literal["running", "finished", "failed"] = "running"
    reward: float = 0.0
    final_state: FinalState | None = None
    """Set when the scheduler drops it."""
    is_probe: bool = False
    """Whether it only tests if a paused source works again."""


@dataclass(eq=False)
class Group:
    """The rollouts of one task. A group with no slots holds a filtered group's place in a batch."""

    id: int
    source: str
    slots: list[Slot] = field(default_factory=list)

    @property
    def complete(self) -> bool:
        return all(slot.status != "running" for slot in self.slots)

    @property
    def finished(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.status == "finished"]

    @property
    def deadline(self) -> int:
        """The last version that it may update with none of its slots going stale."""
        return min((slot.deadline for slot in self.slots if slot.status != "failed"), default=NEVER)

    @property
    def due(self) -> int:
        """The earliest deadline of its protected slots: the trainer waits rather than pass it."""
        return min(
            (slot.deadline for slot in self.slots if slot.protected and slot.status != "failed"),
            default=NEVER,
        )
