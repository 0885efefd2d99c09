"""A trainer's ranks, called as one."""

import asyncio
import pickle
from collections.abc import Sequence
from pathlib import Path

from freewheel.config.mesh import Mesh
from freewheel.episode_tree import trained_episodes
from freewheel.records import Episode, StepRecord, StepResult, Trace, TraceOutline, WeightChecksums
from freewheel.runtime.group import ClientGroup
from freewheel.runtime.worker import Client
from freewheel.trainer.shares import episodes_of_rank, split_batch
from freewheel.workers.api import FiledBatch, TrainerApi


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

    def step_on(self, record: StepRecord, batch: Sequence[Episode], run: Path) -> asyncio.Future[StepResult]:
        """As `step`, but the ranks read for themselves what rollout workers have written under `run`."""
        episodes = trained_episodes(batch)
        if not any(root.brief for root in batch):
            return self.step(record, [episode.traces for episode in episodes])
        positions = {id(member): position for root in batch for position, member in enumerate(root.tree())}
        filed = FiledBatch(
            run,
            record,
            [list(map(TraceOutline.of, episode.traces)) for episode in episodes],
            [episode.brief and (episode.brief.location, positions[id(episode)]) for episode in episodes],
        )
        pickled = pickle.dumps(filed, pickle.HIGHEST_PROTOCOL)  # once, since there may be hundreds of ranks
        unfiled = {index for index, episode in enumerate(episodes) if not episode.brief}

        def sent_to(rank: int) -> dict[int, list[Trace]]:
            own = unfiled and unfiled & episodes_of_rank(record, rank, self._mesh)
            return {index: episodes[index].traces for index in own}

        for number, rank in enumerate(self.ranks[1:], start=1):
            rank.tell(TrainerApi.step_from_files, pickled, sent_to(number))
        return self.ranks[0].call(TrainerApi.step_from_files, pickled, sent_to(0))

    def checksums(self) -> asyncio.Future[WeightChecksums]:
        for rank in self.ranks[1:]:
            rank.tell(TrainerApi.checksums)
        return self.ranks[0].call(TrainerApi.checksums)
