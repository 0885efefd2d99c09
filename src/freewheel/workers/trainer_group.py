"""A trainer's ranks, called as one."""

import asyncio
from collections.abc import Sequence

from freewheel.config.mesh import Mesh
from freewheel.records import StepRecord, StepResult, Trace, WeightChecksums
from freewheel.runtime.group import ClientGroup
from freewheel.runtime.worker import Client
from freewheel.trainer.shares import split_batch
from freewheel.workers.api import TrainerApi


class TrainerGroup(ClientGroup[TrainerApi]):
    """Adds the calls that only the first rank answers."""

    def __init__(self, ranks: Sequence[Client[TrainerApi]], mesh: Mesh) -> None:
        super().__init__(ranks)
        self._mesh = mesh

    def step(self, record: StepRecord, traces: Sequence[Sequence[Trace]]) -> asyncio.Future[StepResult]:
        """Sends each rank its own share. All have the same result, so only the first replies."""
        shares = split_batch(record, traces, self._mesh)
        for rank, share in zip(self.ranks[1:], shares[1:], strict=True):
            rank.tell(TrainerApi.step, record, share)
        return self.ranks[0].call(TrainerApi.step, record, shares[0])

    def checksums(self) -> asyncio.Future[WeightChecksums]:
        for rank in self.ranks[1:]:
            rank.tell(TrainerApi.checksums)
        return self.ranks[0].call(TrainerApi.checksums)
