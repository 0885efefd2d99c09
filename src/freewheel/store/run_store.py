"""A run folder that is open for writing."""

from contextlib import AbstractAsyncContextManager
from functools import partial

from freewheel.store.database import Database
from freewheel.store.folder import RunFolder
from freewheel.store.journal import Journal
from freewheel.store.ledger import Ledger
from freewheel.store.lineage import Lineage, is_whole, trace_back
from freewheel.store.steps import StepLog


class RunStore:
    """Open them only under the folder's lock. That clears up after a crash."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.checkpoints = folder, folder.checkpoints
        self.checkpoints.sweep()
        self.database = Database(folder.episodes, on_failure=folder.release_room)
        self.ledger, self.steps = Ledger(self.database), StepLog(self.database)
        self.journal = Journal(folder, self.steps)
        self._on_damage = partial(self.journal.event, "checkpoint_damaged")
        for step in self.checkpoints.steps():
            if step > self.steps.done:
                aside = self.checkpoints.set_aside(step)
                self._on_damage(f"The log ends before the checkpoint of step {step}, which is now {aside}.")

    def trace_back(self, version: int) -> AbstractAsyncContextManager[Lineage]:
        return trace_back(version, self.checkpoints, self.steps, self._on_damage)

    async def is_whole(self, checkpoint: int) -> bool:
        return await is_whole(checkpoint, self.checkpoints, self._on_damage)

    def close(self) -> None:
        self.database.close()
