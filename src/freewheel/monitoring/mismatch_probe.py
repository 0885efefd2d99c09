"""Measures mismatch on a step whose batch has no token that the current weights sampled."""

import asyncio
import math
from collections.abc import Sequence

from freewheel.algorithms.diagnostics import mismatch
from freewheel.engines.router import Router
from freewheel.records import Episode, StepRecord, StepResult
from freewheel.rollout.runner import RolloutRunner
from freewheel.workers.trainer_supervisor import TrainerSupervisor

PROBE_TOKENS = 16


class MismatchProbe:
    """The engines hold the very weights that the step starts from. Making one starts it."""

    def __init__(
        self,
        record: StepRecord,
        episodes: Sequence[Episode],
        runners: dict[str, RolloutRunner],
        router: Router,
        trainer: TrainerSupervisor,
    ) -> None:
        self._ours: list[float] | None = None
        self.goes_first = False
        """Whether it has to end before the step begins. Otherwise it runs beside it."""
        if record.probe is None:
            self.task: asyncio.Future[list[float] | None] = asyncio.ensure_future(asyncio.sleep(0))
            return
        episode = episodes[record.probe[0]]
        trace = episode.traces[record.probe[1]]
        first = trace.action_mask.index(1)
        count = min(PROBE_TOKENS, trace.turn_ends[0] - first)

        async def sample_afresh() -> list[float] | None:
            request = runners[episode.source].request(trace.tokens[:first], count, priority=-1)
            if (sampled := await router.probe(lambda engine: engine.generate(request))) and sampled.tokens:
                self._ours = await trainer.logprobs(sampled.as_trace(request.prompt), request.temperature)
                return sampled.logprobs
            return None

        # Recorded routes and supports are those of older weights, so no engine could match them.
        self.goes_first = bool(trace.routes or trace.supports)
        tokens = trace.tokens[: first + count]
        self.task = asyncio.ensure_future(
            sample_afresh()
            if self.goes_first
            else router.probe(lambda engine: engine.score(tokens, count, record.temperature))
        )

    async def metrics(self, result: StepResult) -> dict[str, float]:
        theirs, ours = await self.task, self._ours or result.probe_logprobs
        gaps = mismatch(ours[: len(theirs)], theirs) if theirs and ours else {}
        return {name: gap for name, gap in gaps.items() if math.isfinite(gap)}
