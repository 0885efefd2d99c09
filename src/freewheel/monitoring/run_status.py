"""What monitoring may read of the controller's loops."""

from typing import Any, Protocol


class RunStatus(Protocol):
    """Lets the watchdog and stall reports describe the loops without importing them."""

    def progress(self) -> object:
        """A value that changes whenever any part of the run gets further."""

    def is_waiting_for_worker(self) -> bool:
        """Such a wait has a time limit of its own."""

    def time_for_episodes(self) -> float:
        """How long the episodes that are running may yet take, or 0 if there are none."""

    def waits(self) -> list[str]:
        """For each loop, a sentence on what it waits for. The train loop's comes first."""

    def summary_details(self) -> dict[str, Any]:
        """The fields of summary.json that the store doesn't hold."""
