"""Drives the real scheduler and lending policy with simulated engines and trainers, on a virtual clock."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from statistics import fmean
from typing import Literal

from freewheel.commands.plan.costs import Costs
from freewheel.commands.plan.engine import Clock, Engine, Rollout
from freewheel.commands.plan.workload import Workload
from freewheel.config.recipe import Recipe
from freewheel.schedule.colocation_policy import ColocationPolicy
from freewheel.schedule.groups import Slot
from freewheel.schedule.scheduler import Batch, RunShape, Scheduler

Mode = Literal["sync", "async", "hybrid"]
TURNS_SIMULATED = 200_000
"""Past so many in all, neighbouring turns are merged. An episode keeps its tokens and its time in tools."""


@dataclass(frozen=True)
class Split:
    mode: Mode
    trainers: int
    engines: int


@dataclass(frozen=True)
class Forecast:
    steps_per_hour: float
    trainer_busy: float
    engine_busy: float | None
    staleness_mean: float
    staleness_max: int
    discarded: float
    """The share of started episodes that went stale."""


class Simulation:
    def __init__(self, recipe: Recipe, costs: Costs, workload: Workload, split: Split, steps: int) -> None:
        self._costs, self._workload, self._split, self._steps = costs, workload, split, steps
        self._clock, self._policy = Clock(), ColocationPolicy()
        shape = RunShape(
            steps, recipe.groups_per_batch, recipe.rollout.group_size, recipe.algorithm.filter_groups
        )
        settings = recipe.schedule.model_copy(update={"mode": split.mode})
        self._scheduler = Scheduler(settings, shape, {"all": 1.0}, lambda: self._clock.now)
        self._trains_on_ties = recipe.algorithm.learns_from_ties
        self._most_turns = max(2, TURNS_SIMULATED // (steps * recipe.trainer.batch_size))

        def engines(count: int) -> list[Engine]:
            limit, preamble = recipe.engine.max_running, workload.preamble
            return [Engine(self._clock, costs, limit, preamble, self._end_turn) for _ in range(count)]

        self._dedicated = engines(split.engines)
        self._lendable = engines(
            0 if split.mode == "async" else split.trainers // recipe.engine.tensor_parallel
        )
        self._serving = self._dedicated
        self._homes: dict[int, Engine] = {}
        self._rollouts: dict[Slot, Rollout] = {}
        self._homeless: list[Rollout] = []
        self._version = self._started = self._stale = 0
        self._is_waiting = False
        self._staleness: list[int] = []
        self._training_seconds = self._step_ends_at = 0.0
        self._round: list[tuple[float, Callable[[Rollout], None], Rollout]] = []
        self._round_seconds, self._is_handling = 0.0, False
        self._is_crowded = costs.cores == split.trainers + split.engines

    def run(self) -> Forecast:
        self._publish(0)
        while self._version < self._steps:
            self._clock.tick()
        seconds = self._clock.now
        lent = fmean(each.busy_seconds for each in self._lendable) if self._lendable else 0.0
        return Forecast(
            steps_per_hour=self._steps * 3600 / seconds,
            trainer_busy=min(1.0, (self._training_seconds + lent) / seconds),
            engine_busy=fmean(each.busy_seconds / seconds for each in self._dedicated)
            if self._dedicated
            else None,
            staleness_mean=fmean(self._staleness or [0]),
            staleness_max=max(self._staleness, default=0),
            discarded=self._stale / self._started,
        )

    def _publish(self, version: int) -> None:
        if self._clock.now < self._step_ends_at:  # the controller has held the step up
            self._clock.at(self._step_ends_at, self._publish, version)
            return
        self._version, self._is_waiting = version, False
        pause = self._costs.sync_seconds if version else 0.0
        for rollout in [rollout for engine in self._dedicated for rollout in engine.interrupt(pause)]:
            rollout.engine = None
            self._handle(self._generate, rollout)
        self._homes.clear()
        for engine in self._dedicated + self._lendable:
            engine.version, engine.episodes = version, 0
        if version < self._steps:
            self._scheduler.publish(version)
            # The ranks write the weights out, and only then can they be lent or step.
            self._clock.at(self._clock.now + pause, self._stand_by)
            if not self._dedicated or not (self._policy.delay or self._scheduler.has_batch):
                self._lend()  # before the requests that the sync cut are dealt out again
            self._obey()

    def _stand_by(self, _: None) -> None:
        self._is_waiting = True
        self._clock.at(self._clock.now + self._policy.delay, self._lend_if_waiting, self._version)
        self._obey()

    def _lend_if_waiting(self, version: int) -> None:
        if self._is_waiting and version == self._version:
            self._lend()

    def _lend(self) -> None:
        if self._lendable and self._serving is self._dedicated:
            self._serving = self._dedicated + self._lendable
            for engine in self._lendable:
                engine.interrupt(self._costs.switch_seconds)
            share = len(self._lendable) / len(self._serving)
            groups = [group for index, group in enumerate(self._homes) if index * share % 1 < share]
            self._unhome(groups)

    def _obey(self) -> None:
        scheduler = self._scheduler
        if self._is_waiting and (batch := scheduler.take_batch()):
            self._train(batch)
        while scheduler.to_start:
            slot = scheduler.to_start.popleft()
            sample = self._workload.samples[slot.group.id % len(self._workload.samples)]
            play = sample.plays[slot.id % len(sample.plays)]
            turns = min(play.turns, self._most_turns)
            self._rollouts[slot] = rollout = Rollout(slot, sample, play, turns, left=play.sampled / turns)
            self._handle(self._generate, rollout)
            self._started += 1
        while scheduler.to_drop:
            rollout = self._rollouts.pop(slot := scheduler.to_drop.popleft())
            self._stale += slot.final_state == "stale"
            if rollout.engine:
                rollout.engine.cancel(rollout)
            if slot.status == "running":
                self._leave(rollout)
        scheduler.to_close.clear()
        homeless, self._homeless = self._homeless, []
        for rollout in homeless:
            self._generate(rollout)

    def _generate(self, rollout: Rollout) -> None:
        group = rollout.slot.group
        if rollout.slot.final_state:
            return
        if not self._serving:
            self._homeless.append(rollout)
            return
        if group.id not in self._homes:  # as the router does it
            self._homes[group.id] = home = min(self._serving, key=attrgetter("episodes"))
            home.episodes += sum(slot.status == "running" for slot in group.slots)
        self._homes[group.id].submit(rollout)

    def _end_turn(self, rollout: Rollout) -> None:
        play = rollout.play
        rollout.turn, rollout.left = rollout.turn + 1, play.sampled / rollout.turns
        merged = play.turns / rollout.turns
        if rollout.turn < rollout.turns:
            self._handle(self._generate, rollout, merged, play.tool_seconds / (rollout.turns - 1))
        else:
            self._handle(self._end_episode, rollout, merged)

    def _end_episode(self, rollout: Rollout) -> None:
        if not rollout.slot.final_state:
            self._leave(rollout)
            self._scheduler.finish(rollout.slot, rollout.version or 0, rollout.play.reward)
            self._obey()

    def _handle(
        self, then: Callable[[Rollout], None], rollout: Rollout, turns: float = 1.0, delay: float = 0.0
    ) -> None:
        """An event loop takes all that is ready a little further in turn, so it all gets done together."""
        if not self._costs.turn_seconds:
            self._clock.at(self._clock.now + delay, then, rollout)
            return
        self._round.append((delay, then, rollout))
        self._round_seconds += turns * self._costs.turn_seconds
        if not self._is_handling:
            self._is_handling = True
            self._clock.at(self._clock.now, self._start_round)

    def _start_round(self, _: None) -> None:
        self._is_handling = bool(self._round)
        if self._round:
            ends_at = self._clock.now + self._occupy_a_core(self._round_seconds)
            for delay, then, rollout in self._round:
                self._clock.at(ends_at + delay, then, rollout)
            self._round, self._round_seconds = [], 0.0
            self._clock.at(ends_at, self._start_round)

    def _occupy_a_core(self, seconds: float) -> float:
        """Returns how long the controller's work takes. If every core is busy, they all slow down alike."""
        is_training = self._clock.now < self._step_ends_at
        if (
            self._is_crowded
            and (is_training or self._serving is not self._dedicated)
            and all(each.is_busy for each in self._serving)
        ):
            share = seconds / self._costs.cores
            for engine in self._serving:
                engine.hold_up(share)
            self._step_ends_at += share * is_training
            seconds += share
        return seconds

    def _leave(self, rollout: Rollout) -> None:
        if home := self._homes.get(rollout.slot.group.id):
            home.episodes -= 1

    def _unhome(self, groups: list[int]) -> None:
        running = {rollout.slot.group.id: rollout.slot.group for rollout in self._rollouts.values()}
        for id in groups:
            home = self._homes.pop(id)
            home.episodes -= (
                sum(slot.status == "running" for slot in running[id].slots) if id in running else 0
            )

    def _train(self, batch: Batch) -> None:
        costs, self._is_waiting = self._costs, False
        if self._serving is not self._dedicated:
            self._serving, lent = self._dedicated, set(self._lendable)
            self._unhome([group for group, home in self._homes.items() if home in lent])
            handed = [rollout for engine in self._lendable for rollout in engine.interrupt(0.0)]
            redone = sum(each.play.sampled * each.turn / each.turns for each in handed) / len(lent)
            self._policy.note_switch(costs.switch_seconds + redone * costs.prefill_seconds)
            self._homeless += handed
        if batch.waited:
            self._policy.note_wait(batch.waited)
        groups: dict[int, list[Rollout]] = {}
        for slot in batch.slots:
            groups.setdefault(slot.group.id, []).append(rollout := self._rollouts.pop(slot))
            self._staleness.append(self._version - (rollout.version or 0))
        tokens = longest = 0.0
        for members in groups.values():
            if self._trains_on_ties or len({each.play.reward for each in members}) > 1:
                sample = members[0].sample
                lengths = [each.play.sampled + each.play.observed for each in members]
                tokens += sample.prompt + sample.distinct * sum(lengths)
                longest = max(longest, sample.prompt + max(lengths))
        # No rank can take less than one episode.
        share = max(tokens / self._split.trainers, longest) + (self._workload.preamble if tokens else 0)
        self._training_seconds += share * costs.train_seconds + costs.sync_seconds
        self._step_ends_at = self._clock.now + share * costs.train_seconds + costs.overhead_seconds
        self._clock.at(self._step_ends_at, self._publish, self._version + 1)
