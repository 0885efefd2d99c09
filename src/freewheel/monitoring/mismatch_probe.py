"""Measures mismatch on a step whose batch has no token that the current weights sampled."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from freewheel.algorithms.diagnostics import mismatch
from freewheel.engines.protocol import Request
from freewheel.engines.router import Router
from freewheel.episode_tree import trained_episodes
from freewheel.records import Episode, StepRecord, StepResult
from freewheel.rollout.runner import RolloutRunner
from freewheel.store.episodes import read_from_file
from freewheel.workers.trainer_supervisor import TrainerSupervisor

PROBE_TOKENS = 16


class MismatchProbe:
    """Has an engine score a few tokens while it holds the weights that the step starts from.

    Making one starts it. It does nothing for a record that names no probe.
    """

    def __init__(
        self,
        record: StepRecord,
        episodes: Sequence[Episode],
        runners: Mapping[str, RolloutRunner],
        router: Router,
        trainer: TrainerSupervisor,
        run: Path,
    ) -> None:
        self._router = router
        self._trainer = trainer
        self._by_trainer: list[float] | None = None
        self.goes_first = False
        """Whether it has to end before the step begins. Otherwise it runs beside it."""
        if record.probe is None:
            self.task: asyncio.Future[list[float] | None] = asyncio.ensure_future(asyncio.sleep(0))
            return
        episode_index, trace_index = record.probe
        episode = _with_tokens(trained_episodes(episodes)[episode_index], episodes, run)
        trace = episode.traces[trace_index]
        first = trace.action_mask.index(1)
        count = min(PROBE_TOKENS, trace.turn_ends[0] - first)
        # Recorded routes and supports are those of older weights, so no engine could match them.
        self.goes_first = bool(trace.route_width or trace.supports)
        if self.goes_first:
            request = runners[episode.source].request(
                trace.tokens[:first], count, priority=-1, images=trace.images
            )
            work = self._sample_again(request)
        else:
            tokens = trace.tokens[: first + count]
            work = router.call_any_engine(
                lambda engine: engine.score(tokens, count, record.temperature, trace.images)
            )
        self.task = asyncio.ensure_future(work)

    async def metrics(self, result: StepResult) -> dict[str, float]:
        by_engine = await self.task
        by_trainer = self._by_trainer or result.probe_logprobs
        if not (by_engine and by_trainer):
            return {}
        gaps = mismatch(by_trainer[: len(by_engine)], by_engine)
        return {name: gap for name, gap in gaps.items() if math.isfinite(gap)}

    async def _sample_again(self, request: Request) -> list[float] | None:
        sampled = await self._router.call_any_engine(lambda engine: engine.generate(request))
        if not (sampled and sampled.tokens):
            return None
        trace = sampled.as_trace(request.prompt, request.images)
        self._by_trainer = await self._trainer.logprobs(trace, request.temperature)
        return sampled.logprobs


def _with_tokens(episode: Episode, roots: Sequence[Episode], run: Path) -> Episode:
    if episode.brief is None:
        return episode
    root = next(root for root in roots if root.id == episode.id)
    members = zip(root.tree(), read_from_file(run, episode.brief.location).tree(), strict=True)
    return next(whole for member, whole in members if member is episode)
