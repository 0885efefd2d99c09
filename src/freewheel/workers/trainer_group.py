"""A trainer's ranks, called as one."""

import asyncio
from collections.abc import Sequence

from freewheel.records import StepRecord, StepResult, Trace
from freewheel.runtime.group import ClientGroup
from freewheel.workers.api import TrainerApi


class TrainerGroup(ClientGroup[TrainerApi]):
    """Adds the one call whose arguments differ from rank to rank."""

    def step(self, record: StepRecord, traces: Sequence[Sequence[Trace]]) -> asyncio.Future[StepResult]:
        """The first rank hands the batch on, which spares the controller a copy for each."""
        for rank in self.ranks[1:]:
            rank.tell(TrainerApi.step, record, None)
        return self.ranks[0].call(TrainerApi.step, record, traces)
