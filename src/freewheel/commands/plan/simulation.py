"""Runs the real scheduler and colocation policy with simulated engines and trainers, on a virtual clock."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from statistics import fmean, stdev
from typing import Literal

from freewheel.commands.plan.costs import Costs
from freewheel.commands.plan.engine import Clock, SimulatedEngine, SimulatedRollout, distinct_tokens
from freewheel.commands.plan.event_loop import SimulatedLoop
from freewheel.commands.plan.teacher import SimulatedTeacher, local_teachers
from freewheel.commands.plan.traffic import TrainingTime
from freewheel.commands.plan.workload import Workload
from freewheel.config.recipe import Recipe
from freewheel.records import POLICY
from freewheel.schedule.colocation_policy import ColocationPolicy
from freewheel.schedule.groups import Group, Slot
from freewheel.schedule.lending_trials import StepMeasurement
from freewheel.schedule.scheduler import Batch, RunShape, Scheduler

Mode = Literal["sync", "async", "hybrid"]
TURNS_SIMULATED = 200_000
"""Past so many in all, neighbouring turns are merged. An episode keeps its tokens and its time in tools."""
PASSES_PER_EPOCH = 3
"""In forward passes, of which a backward pass costs two. Activation checkpointing adds one."""
BLOCKS = 5
"""Neighbouring steps make up for each other, so the noise is judged from this many runs of steps."""


@dataclass(frozen=True)
class Split:
    """One way to use the devices: a scheduling mode, and how many trainer ranks and engines."""

    mode: Mode
    trainers: int
    engines: int


@dataclass(frozen=True)
class Forecast:
    """What a simulation predicts for one split."""

    steps_per_hour: float
    trainer_busy: float
    engine_busy: float | None
    staleness_mean: float
    staleness_max: int
    discarded: float
    """The share of started episodes that went stale."""
    communicating: float
    """The share of the trainer's steps during which its ranks only wait for each other's tensors."""
    standard_error: float
    """Of `steps_per_hour`, as a share of it."""


class Simulation:
    """Times one split. It drives the run's own scheduler, so the staleness rules can't drift from a run's."""

    def __init__(
        self,
        recipe: Recipe,
        costs: Costs,
        workload: Workload,
        split: Split,
        steps: int,
        training: TrainingTime,
    ) -> None:
        self._training = training
        self._costs = costs
        self._workload = workload
        self._split = split
        self._steps = steps
        self._clock = Clock()
        shape = RunShape(
            steps, recipe.groups_per_batch, recipe.rollout.group_size, recipe.algorithm.filter_groups
        )
        settings = recipe.schedule.model_copy(update={"mode": split.mode})
        self._policy = ColocationPolicy(settings, has_engines=split.engines > 0)
        self._scheduler = Scheduler(settings, shape, {"all": 1.0}, lambda: self._clock.now)
        self._context_parallel = recipe.trainer.context_parallel
        self._trains_on_ties = recipe.algorithm.learns_from_ties or bool(recipe.teachers)
        self._most_turns = max(2, TURNS_SIMULATED // (steps * recipe.trainer.batch_size))
        teachers = local_teachers(recipe)
        self._teacher = None
        if teachers:
            self._teacher = SimulatedTeacher(self._clock, costs.teacher_seconds, workload.preamble)
        on_one_machine = not recipe.cluster.address
        has_gpu = not costs.cores and any(teacher.device != "cpu" for teacher in teachers)
        self._teacher_shares_a_gpu = on_one_machine and has_gpu
        self._self_teaching_share = 0.0
        """What it adds to the training time if the policy is a teacher."""
        if POLICY in recipe.teachers.values():
            passes = PASSES_PER_EPOCH + recipe.trainer.activation_checkpointing
            self._self_teaching_share = 1 / (passes * recipe.trainer.epochs)

        def engines(count: int) -> list[SimulatedEngine]:
            limit = recipe.engine.max_running
            preamble = workload.preamble
            return [
                SimulatedEngine(self._clock, costs, limit, preamble, self._end_turn) for _ in range(count)
            ]

        self._dedicated = engines(split.engines)
        self._colocated = engines(
            0 if split.mode == "async" else split.trainers // recipe.engine.tensor_parallel
        )
        self._serving = self._dedicated
        self._engine_of_group: dict[int, SimulatedEngine] = {}
        self._rollouts: dict[Slot, SimulatedRollout] = {}
        self._unassigned: list[SimulatedRollout] = []
        self._version = 0
        self._started = 0
        self._stale = 0
        self._is_waiting = False
        self._lends = False
        self._waited = 0.0
        self._published_at = 0.0
        self._sampled_before = 0.0
        self._switched_at = 0.0
        self._staleness: list[int] = []
        self._training_seconds = 0.0
        self._stepping_seconds = 0.0
        self._communicating_seconds = 0.0
        self._publications: list[float] = []
        self._step_ends_at = 0.0
        self._controller = SimulatedLoop(self._clock, self._occupy_a_core)
        workers = [SimulatedLoop(self._clock, self._occupy_a_core) for _ in range(recipe.rollout.workers)]
        self._players = workers or [self._controller]
        self._kept_turn_seconds = costs.turn_seconds * costs.controller_share if workers else 0.0
        """What the controller still does of a turn that a rollout worker plays."""
        self._shares_cores = costs.cores == split.trainers + split.engines

    def run(self) -> Forecast:
        self._publish(0)
        while self._version < self._steps:
            self._clock.tick()
        seconds = self._clock.now
        colocated = fmean(engine.busy_seconds for engine in self._colocated) if self._colocated else 0.0
        return Forecast(
            steps_per_hour=self._steps * 3600 / seconds,
            trainer_busy=min(1.0, (self._training_seconds + colocated) / seconds),
            engine_busy=fmean(engine.busy_seconds / seconds for engine in self._dedicated)
            if self._dedicated
            else None,
            staleness_mean=fmean(self._staleness or [0]),
            staleness_max=max(self._staleness, default=0),
            discarded=self._stale / self._started,
            communicating=self._communicating_seconds / (self._stepping_seconds or 1),
            standard_error=_standard_error(self._publications),
        )

    def _publish(self, version: int) -> None:
        if self._clock.now < self._step_ends_at:  # the controller has held the step up
            self._clock.at(self._step_ends_at, self._publish, version)
            return
        self._version = version
        self._publications.append(self._clock.now)
        self._is_waiting = False
        pause = self._costs.sync_seconds if version else 0.0
        for rollout in [rollout for engine in self._dedicated for rollout in engine.interrupt(pause)]:
            rollout.engine = None
            self._on_player(self._generate, rollout)
        self._engine_of_group.clear()
        for engine in self._dedicated + self._colocated:
            engine.version = version
            engine.episodes = 0
        self._start_measuring()
        if version < self._steps:
            self._scheduler.publish(version)
            # The ranks write the weights out, and only then can they generate or step.
            self._clock.at(self._clock.now + pause, self._wait_for_batch)
            if not self._dedicated or not (self._policy.delay or self._scheduler.has_batch):
                self._colocate()  # before the requests that the sync aborted are sent out again
            self._apply_scheduler()

    def _start_measuring(self) -> None:
        """As in a run, the next step's choice is made before the last step's tokens are all counted."""
        sampled = sum(engine.sampled for engine in self._dedicated + self._colocated)
        seconds = self._clock.now - self._published_at
        tokens = sampled - self._sampled_before
        step = StepMeasurement(self._lends, seconds, self._waited, tokens, self._steps - self._version)
        self._lends = self._policy.lends
        self._published_at = self._clock.now
        self._sampled_before = sampled
        if self._policy.trials and seconds:
            self._policy.trials.note_step(step)

    def _wait_for_batch(self, _: None) -> None:
        self._is_waiting = True
        self._clock.at(self._clock.now + self._policy.delay, self._colocate_if_waiting, self._version)
        self._apply_scheduler()

    def _colocate_if_waiting(self, version: int) -> None:
        if self._is_waiting and version == self._version:
            self._colocate()

    def _colocate(self) -> None:
        if self._lends and self._serving is self._dedicated:
            self._serving = self._dedicated + self._colocated
            for engine in self._colocated:
                engine.interrupt(self._costs.switch_seconds / 2)
            self._switched_at = self._clock.now + self._costs.switch_seconds / 2
            share = len(self._colocated) / len(self._serving)
            groups = [group for index, group in enumerate(self._engine_of_group) if index * share % 1 < share]
            self._unassign(groups)

    def _apply_scheduler(self) -> None:
        scheduler = self._scheduler
        batch = scheduler.take_batch() if self._is_waiting else None
        if batch:
            self._train(batch)
        while scheduler.to_start:
            slot = scheduler.to_start.popleft()
            group_shape = self._workload.groups[slot.group.id % len(self._workload.groups)]
            episode = group_shape.episodes[slot.id % len(group_shape.episodes)]
            turns = min(episode.turns, self._most_turns)
            rollout = SimulatedRollout(slot, group_shape, episode, turns, tokens_left=episode.sampled / turns)
            self._rollouts[slot] = rollout
            self._on_player(self._generate, rollout)
            self._started += 1
        while scheduler.to_drop:
            slot = scheduler.to_drop.popleft()
            rollout = self._rollouts.pop(slot)
            self._stale += slot.final_state == "stale"
            if rollout.engine:
                rollout.engine.cancel(rollout)
            if slot.status == "running":
                self._release_engine(rollout)
        scheduler.to_close.clear()
        unassigned = self._unassigned
        self._unassigned = []
        for rollout in unassigned:
            self._generate(rollout)

    def _generate(self, rollout: SimulatedRollout) -> None:
        group = rollout.slot.group
        if rollout.slot.final_state:
            return
        if not self._serving:
            self._unassigned.append(rollout)
            return
        if group.id not in self._engine_of_group:  # as the router does it
            engine = min(self._serving, key=attrgetter("episodes"))
            self._engine_of_group[group.id] = engine
            engine.episodes += sum(slot.status == "running" for slot in group.slots)
        self._engine_of_group[group.id].submit(rollout)

    def _end_turn(self, rollout: SimulatedRollout) -> None:
        episode = rollout.episode
        rollout.turn = rollout.turn + 1
        rollout.tokens_left = episode.sampled / rollout.turns
        merged = episode.turns / rollout.turns
        if rollout.turn < rollout.turns:
            self._on_player(self._generate, rollout, merged, episode.tool_seconds / (rollout.turns - 1))
        else:
            self._on_player(self._report_episode, rollout, merged)

    def _report_episode(self, rollout: SimulatedRollout) -> None:
        if self._kept_turn_seconds:
            seconds = (rollout.episode.turns + 1) * self._kept_turn_seconds
            self._controller.queue(seconds, self._end_episode, rollout)
        else:
            self._end_episode(rollout)

    def _end_episode(self, rollout: SimulatedRollout) -> None:
        if not rollout.slot.final_state:
            self._release_engine(rollout)
            self._scheduler.finish(rollout.slot, rollout.version or 0, rollout.episode.reward)
            self._teach(rollout.slot.group)
            self._apply_scheduler()

    def _teach(self, group: Group) -> None:
        if self._teacher is None or not group.complete:
            return
        seconds = self._teacher.score(self._rollouts[slot] for slot in group.finished if not slot.final_state)
        if not self._teacher_shares_a_gpu:
            self._occupy_a_core(seconds)
        elif self._serving:
            (self._dedicated or self._serving)[-1].delay(seconds)

    def _on_player(
        self,
        then: Callable[[SimulatedRollout], None],
        rollout: SimulatedRollout,
        turns: float = 1.0,
        delay: float = 0.0,
    ) -> None:
        """Queue `then` behind the work of the process that plays the episode's group."""
        player = self._players[rollout.slot.group.id % len(self._players)]
        player.queue(turns * (self._costs.turn_seconds - self._kept_turn_seconds), then, rollout, delay)

    def _occupy_a_core(self, seconds: float) -> float:
        """Returns how long an event loop's work takes. If every core is busy, they all slow down alike."""
        is_training = self._clock.now < self._step_ends_at
        if (
            self._shares_cores
            and (is_training or self._serving is not self._dedicated)
            and all(engine.is_busy for engine in self._serving)
        ):
            share = seconds / self._costs.cores
            for engine in self._serving:
                engine.delay(share)
            self._step_ends_at += share * is_training
            seconds += share
        return seconds

    def _release_engine(self, rollout: SimulatedRollout) -> None:
        engine = self._engine_of_group.get(rollout.slot.group.id)
        if engine:
            engine.episodes -= 1

    def _unassign(self, groups: list[int]) -> None:
        running = {rollout.slot.group.id: rollout.slot.group for rollout in self._rollouts.values()}
        for id in groups:
            engine = self._engine_of_group.pop(id)
            if id in running:
                engine.episodes -= sum(slot.status == "running" for slot in running[id].slots)

    def _train(self, batch: Batch) -> None:
        costs = self._costs
        self._is_waiting = False
        self._waited = batch.waited
        starts_at = self._clock.now
        if self._serving is not self._dedicated:
            starts_at = max(starts_at, self._switched_at) + costs.switch_seconds / 2
            self._serving = self._dedicated
            colocated = set(self._colocated)
            self._unassign([group for group, engine in self._engine_of_group.items() if engine in colocated])
            aborted = [rollout for engine in self._colocated for rollout in engine.interrupt(0.0)]
            redone = sum(member.episode.sampled * member.turn / member.turns for member in aborted) / len(
                colocated
            )
            self._policy.note_switch(costs.switch_seconds + redone * costs.prefill_seconds)
            self._unassigned += aborted
        if batch.waited:
            self._policy.note_wait(batch.waited)
        groups: dict[int, list[SimulatedRollout]] = {}
        for slot in batch.slots:
            rollout = self._rollouts.pop(slot)
            groups.setdefault(slot.group.id, []).append(rollout)
            self._staleness.append(self._version - (rollout.version or 0))
        if self._teacher:
            for members in groups.values():
                self._teacher.score(members)  # what was not complete when it was taken
                starts_at = max(starts_at, *(member.scored_at or 0.0 for member in members))
        seconds = self._time_to_train(list(groups.values()))
        self._training_seconds += seconds + costs.sync_seconds
        self._step_ends_at = starts_at + seconds + costs.overhead_seconds
        self._clock.at(self._step_ends_at, self._publish, self._version + 1)

    def _time_to_train(self, groups: list[list[SimulatedRollout]]) -> float:
        if not self._trains_on_ties:
            groups = [group for group in groups if len({member.episode.reward for member in group}) > 1]
        if not groups:
            return 0.0
        lengths = [member.group_shape.prompt + member.tokens for group in groups for member in group]
        # No rank can take less than its part of one episode.
        context = self._context_parallel
        share = max(sum(map(distinct_tokens, groups)) / self._split.trainers, max(lengths) / context)
        share += self._workload.preamble / context
        computing = share * self._costs.train_seconds
        seconds = self._training.seconds(share, fmean(lengths), self._costs.train_seconds)
        self._communicating_seconds += seconds - computing
        seconds += computing * self._self_teaching_share
        self._stepping_seconds += seconds
        return seconds


def _standard_error(publications: list[float]) -> float:
    """Of the mean time of a step, as a share of it. A single step gives no measure, and counts as 100%."""
    steps = len(publications) - 1
    blocks = min(BLOCKS, steps)
    if blocks < 2:
        return 1.0
    bounds = pairwise(steps * block // blocks for block in range(blocks + 1))
    means = [(publications[end] - publications[start]) / (end - start) for start, end in bounds]
    return stdev(means) / math.sqrt(blocks) / fmean(means)
