"""The rollout loop: starts and cancels episodes for the scheduler, and tells it how they end."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import NamedTuple

from freewheel.config.sections.rollout import RootSettings
from freewheel.controller.group_scoring import GroupScoring
from freewheel.controller.group_tasks import GroupTasks
from freewheel.controller.limit_penalties import LimitPenalties, exceeded_a_limit
from freewheel.controller.outages import Outages
from freewheel.controller.resuming import DROPPED_NOTE, GroupRestorer
from freewheel.controller.timeout_controls import TimeoutControls
from freewheel.engines.router import Router
from freewheel.episode_tree import sub_rewards
from freewheel.monitoring.failures import FailureMonitor
from freewheel.playing.pool import RolloutWorkers
from freewheel.playing.turn_logs import TurnLogs
from freewheel.records import Episode
from freewheel.rollout.continuation.log import TurnLog
from freewheel.rollout.recorded import Sampler
from freewheel.rollout.runner import RolloutRunner
from freewheel.rollout.spawning import PromptTooLong
from freewheel.schedule.groups import Group, Slot
from freewheel.schedule.rollout_batch import RolloutBatch
from freewheel.schedule.scheduler import Batch, Scheduler
from freewheel.startup.task_state import CURSOR_KEY
from freewheel.store.database import Database
from freewheel.store.episodes import DROPPED, WAITING
from freewheel.store.journal import Journal
from freewheel.store.ledger import CUT_SHORT, Ledger


class _Running(NamedTuple):
    """An episode, and the asyncio task that fills it in."""

    episode: Episode
    playing: asyncio.Task[None]


class RolloutLoop:
    """Does the I/O for `Scheduler`, which enforces the staleness bound and has none of its own.

    It blocks until an episode, a group reward or an outage ends, or until the train loop's `publish` lets
    more groups start. It never waits for an engine or a tool: each episode is an asyncio task of its own.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runners: Mapping[str, RolloutRunner],
        tasks: GroupTasks,
        router: Router,
        database: Database,
        journal: Journal,
        failures: FailureMonitor,
        changed: Collection[str] = (),
        turn_logs: TurnLogs | None = None,
        workers: RolloutWorkers | None = None,
    ) -> None:
        """`changed` has `source/<name>` for each source whose tasks a resume may have edited.

        With `workers`, only probes are played in this process.
        """
        self.started = 0
        """How many episodes it has started, probes included."""
        self.on_complete_group: Callable[[Sequence[Episode]], None] = lambda episodes: None
        """Is given the episodes of each group that becomes ready for a batch."""
        self._scheduler = scheduler
        self._runners = runners
        self._tasks = tasks
        self._router = router
        self._workers = workers
        self._database = database
        self._ledger = Ledger(database)
        self._journal = journal
        self._failures = failures
        self._penalties = LimitPenalties(runners, scheduler.group_size)

        self._running: dict[Slot, _Running] = {}
        self._ended: deque[Slot] = deque()
        self._undecided: list[Slot] = []
        """Slots that exceeded a limit. They count as running until nearby episodes show if an outage was the
        cause."""
        self._finished: dict[Slot, Episode] = {}
        """Scored episodes that wait for a batch."""
        self._dropped: dict[str, list[Episode]] = {}
        """The episodes dropped since the last batch, by final state."""
        self._batches_taken = scheduler.batches_taken

        self._wake = asyncio.Event()
        self._buffer_changed = asyncio.Event()
        self._group_scoring = GroupScoring(runners, self._wake.set, workers)
        controls = TimeoutControls(runners, self._ledger, router, self._play_again)
        self._outages = Outages(scheduler, runners, failures, self._play_probes, controls, self._wake.set)
        self._probes = 0
        self._turn_logs = turn_logs
        if turn_logs:
            turn_logs.on_error = self._wake.set

        restorer = GroupRestorer(scheduler, runners, tasks, self._ledger, turn_logs)
        kept = restorer.restore(journal.step, changed, database.note(DROPPED_NOTE, ()))
        self._to_continue = kept.unfinished
        for slot, episode in kept.finished.items():
            self._keep_for_batch(slot, episode)
        if journal.step > 0 and any(map(self._has_scored_with_current_reward, runners)):
            failures.note_working_source()

    async def run(self) -> None:
        try:
            while True:
                await self._wake.wait()
                self._wake.clear()
                if self._turn_logs:
                    self._turn_logs.raise_if_failed()
                self._collect_ended()
                self._collect_group_rewards()
                self._outages.resume_recovered_sources()
                self._apply_pending_actions()
                self._buffer_changed.set()
        finally:
            await self._cancel_all()

    @property
    def has_batch(self) -> bool:
        return self._scheduler.has_batch

    @property
    def is_playing(self) -> bool:
        return bool(self._running)

    @property
    def starts_despite_outage(self) -> int | None:
        """While some sources are paused and others not: the episodes started so far, probes aside."""
        return self.started - self._probes if 0 < len(self._outages.waits) < len(self._runners) else None

    @property
    def waiting_for(self) -> str:
        sources = Counter(running.episode.source for running in self._running.values())
        episodes = ", ".join(f"{count} episodes of {source}" for source, count in sources.items())
        groups = self._scheduler.groups_under_way
        description = f"{episodes or 'no episode'}, with {len(self._finished)} finished in {groups} groups"
        if self._group_scoring.tasks:
            description += f". {len(self._group_scoring.tasks)} groups wait for their group reward"
        if self._outages.waits:
            description += f". Paused: {', '.join(self._outages.waits)}"
        return description

    def publish(self, version: int) -> None:
        self._scheduler.publish(version)
        self._wake.set()

    async def next_batch(self) -> RolloutBatch:
        while True:
            batch = self._scheduler.take_batch()
            if batch is not None:
                return self._with_episodes(batch)
            self._buffer_changed.clear()
            await self._buffer_changed.wait()

    def roll_back(self) -> RolloutBatch:
        """Drop everything that is running or finished. Its tasks are played again after `publish`."""
        self._scheduler.roll_back()
        self._outages.forget_blame()
        rollout_batch = self._with_episodes(Batch([], 0, 0.0))
        rollout_batch.dropped.pop("filtered", None)  # or the step would have the collapsed policy's reward
        return rollout_batch

    def _with_episodes(self, batch: Batch) -> RolloutBatch:
        self._apply_pending_actions()
        episodes = [self._finished.pop(slot) for slot in batch.slots]
        dropped = self._dropped
        self._dropped = {}
        self._batches_taken += 1
        return RolloutBatch(batch, episodes, dropped)

    def _has_scored_with_current_reward(self, source: str) -> bool:
        return self._ledger.last_reward_version(source) == self._runners[source].task_source.reward_version

    # Starting and dropping episodes

    def _apply_pending_actions(self) -> None:
        scheduler = self._scheduler
        actions = (scheduler.to_start, scheduler.to_drop, scheduler.to_close, scheduler.to_score)
        if not any(actions):
            return
        with self._database.transaction():
            self._delete_logs([slot.id for slot in scheduler.to_drop], at_once=True)
            # A slot has a final state already if its source was paused before it could start.
            starting = [slot for slot in scheduler.to_start if slot.final_state is None]
            self._start([slot for slot in starting if slot not in self._to_continue])
            for slot in starting:
                if slot in self._to_continue:
                    self._play(slot, *self._to_continue.pop(slot))
            for slot in scheduler.to_drop:
                self._drop(slot)
            if self._workers and any(slot in self._running for slot in scheduler.to_drop):
                self._database.set_note(DROPPED_NOTE, [slot.id for slot in self._running if slot.final_state])
            self._ledger.close_groups(group.id for group in scheduler.to_close)
        for group in scheduler.to_score:
            if group.awaits_group_reward:  # or one of its slots has gone stale since
                self._group_scoring.start(group, [self._finished[slot] for slot in group.finished])
        for pending in actions:
            pending.clear()

    def _start(self, slots: Sequence[Slot]) -> None:
        """Start an episode for each slot. All are stored before any environment code runs."""
        if not slots:
            return
        with self._database.transaction():
            episodes = [
                Episode(self._tasks.task_for(slot), slot.id, slot.group.source, slot.group.id)
                for slot in slots
            ]
            self._ledger.start(episodes)
            self._database.set_note(CURSOR_KEY, asdict(self._scheduler.cursor))
            self._tasks.store_positions()
        for slot, episode in zip(slots, episodes, strict=True):
            self._play(slot, episode, self._new_log(slot))

    def _new_log(self, slot: Slot) -> TurnLog | None:
        source = slot.group.source
        is_logged_here = not (slot.is_probe or self._workers)
        if self._turn_logs and is_logged_here and self._runners[source].task_source.continues_episodes:
            return self._turn_logs.log_for(slot.id, source)
        return None

    def _delete_logs(self, episodes: Collection[int], *, at_once: bool) -> None:
        """`at_once` is for those that the ledger may yet show as cut short, and so as able to go on."""
        if self._turn_logs:
            self._turn_logs.delete(episodes, at_once=at_once)

    def _play(
        self, slot: Slot, episode: Episode, log: TurnLog | None, sampler: Sampler | None = None
    ) -> None:
        self.started += 1
        if slot.is_probe:
            self._probes += 1
        else:
            self._outages.note_start(slot)
            self._penalties.note_start(slot)
        on_restart = partial(self._scheduler.restart, slot)
        if self._workers and not slot.is_probe:
            work = self._play_in_worker(self._workers, slot, episode, log, on_restart)
        else:
            work = self._runners[episode.source].play(episode, sampler or self._router, on_restart, log=log)
        playing = asyncio.create_task(work)
        self._running[slot] = _Running(episode, playing)

        def note_end(_: object) -> None:
            self._ended.append(slot)
            self._wake.set()

        playing.add_done_callback(note_end)

    async def _play_in_worker(
        self,
        workers: RolloutWorkers,
        slot: Slot,
        episode: Episode,
        log: TurnLog | None,
        on_restart: Callable[[], None],
    ) -> None:
        if log and self._turn_logs:
            await self._turn_logs.hand_over(slot.id)
        await workers.play(episode, log, on_restart, lambda: slot.final_state is not None)

    async def _play_probes(self, slots: Sequence[Slot]) -> Episode:
        self._start(slots)
        running = [self._running[slot] for slot in slots]
        await asyncio.wait([playing for _, playing in running])
        scored = [episode for episode, _ in running if episode.reward is not None]
        if not (slots[0].group.has_group_reward and scored):
            return running[0].episode
        await self._group_scoring.score(scored)
        return scored[0]

    async def _play_again(self, earlier: Episode, sampler: Sampler) -> Episode:
        slot = self._scheduler.new_probe_slot(earlier.source)
        episode = Episode(earlier.task, slot.id, earlier.source, slot.group.id)
        with self._database.transaction():
            self._ledger.start([episode])
            self._database.set_note(CURSOR_KEY, asdict(self._scheduler.cursor))
        self._play(slot, episode, log=None, sampler=sampler)
        await asyncio.wait([self._running[slot].playing])
        return episode

    def _drop(self, slot: Slot) -> None:
        assert slot.final_state is not None
        self._group_scoring.cancel(slot.group)
        if slot in self._running:
            self._running[slot].playing.cancel()
            self._wake.set()  # one that is undecided has ended already
        elif slot in self._to_continue:  # it never ran in this attempt, so no step's metrics count it
            episode, _ = self._to_continue.pop(slot)
            episode.error = CUT_SHORT
            self._ledger.end([(episode, "unused")], self._journal.step)
        elif slot in self._finished:
            self._ledger.drop(slot.id, slot.final_state, self._batches_taken)
            self._dropped.setdefault(slot.final_state, []).append(self._finished.pop(slot))

    async def _cancel_all(self) -> None:
        """Cancel what is running, let each environment close, and store what there is."""
        episodes = [running.playing for running in self._running.values()]
        tasks = [*self._outages.waits.values(), *self._group_scoring.tasks.values(), *episodes]
        for task in tasks:
            task.cancel()
        try:
            await asyncio.gather(*tasks, return_exceptions=True)
        finally:
            left = [
                (running.episode, slot.final_state or "unused") for slot, running in self._running.items()
            ]
            self._store_ended(left)
            ended = [slot.id for slot, running in self._running.items() if not running.playing.cancelled()]
            self._delete_logs(ended, at_once=True)
            if self._turn_logs:
                self._turn_logs.write()

    # Episodes that have ended

    def _collect_ended(self) -> None:
        """Store the episodes that have ended, and only then let the scheduler see them."""
        states = {slot: self._state_of(slot) for slot in self._take_decided()}
        if not states:
            return
        self._store_ended([(self._running[slot].episode, state) for slot, state in states.items()])
        self._delete_logs([slot.id for slot in states], at_once=False)
        episodes = {slot: self._running.pop(slot).episode for slot in states}
        tripped: dict[str, Episode] = {}
        for slot, episode in episodes.items():
            if episode.reward is not None and states[slot] == WAITING:
                self._keep_for_batch(slot, episode)
                self._note_scored(slot, episode)
                self._scheduler.finish(slot, episode.oldest_version, episode.reward)
                continue
            self._dropped.setdefault(states[slot], []).append(episode)
            if slot.final_state is not None:  # the scheduler dropped it
                continue
            self._scheduler.fail(slot)
            if states[slot] == "filtered":
                self._failures.skipped(episode)
                continue
            self._failures.failed(episode)
            if self._outages.trips_on_failure(slot):
                tripped[episode.source] = episode
        for group in dict.fromkeys(slot.group for slot in episodes):
            self._announce_if_complete(group)
        for last_failure in tripped.values():
            self._outages.pause(last_failure)

    def _announce_if_complete(self, group: Group) -> None:
        if group.complete and group.finished:
            self.on_complete_group([self._finished[slot] for slot in group.finished])

    def _keep_for_batch(self, slot: Slot, episode: Episode) -> None:
        self._finished[slot] = episode
        settings = self._runners[episode.source].task_source.settings
        assert isinstance(settings, RootSettings)
        slot.sub_rewards = sub_rewards(episode, settings.parent_weights)

    def _store_ended(self, ended: Sequence[tuple[Episode, str]]) -> None:
        """A dropped episode is stored so that a search finds it under the step whose metrics count it."""
        dropped = [(episode, state) for episode, state in ended if state in DROPPED]
        others = [(episode, state) for episode, state in ended if state not in DROPPED]
        with self._database.transaction():
            self._ledger.end(dropped, self._batches_taken)
            self._ledger.end(others, self._journal.step)

    def _take_decided(self) -> list[Slot]:
        """The slots that have ended, but for those that are still undecided."""
        for slot in self._ended:
            if not slot.is_probe:
                self._penalties.note_end(slot, self._running[slot].episode)
        ended = [*self._undecided, *self._ended]
        self._ended.clear()
        self._undecided = []
        decided = []
        for slot in ended:
            episode = self._running[slot].episode
            if exceeded_a_limit(episode) and slot.final_state is None:
                if not self._penalties.neighbours_have_ended(slot, episode):
                    self._undecided.append(slot)
                    continue
                is_known = self._outages.is_known_policy_timeout(episode)
                penalized = self._penalties.penalize_if_policy_is_to_blame(slot, episode, is_known=is_known)
                for sub_episode in penalized:
                    self._failures.penalized(sub_episode)
            decided.append(slot)
        return decided

    def _state_of(self, slot: Slot) -> str:
        episode, playing = self._running[slot]
        error = None if playing.cancelled() else playing.exception()
        if isinstance(error, PromptTooLong):
            episode.error = str(error)
            return slot.final_state or "filtered"
        if error is not None:
            raise error
        if episode.error and episode.reward is None:
            return "failed"
        return slot.final_state or WAITING

    def _note_scored(self, slot: Slot, episode: Episode) -> None:
        if episode.error:
            self._failures.penalized(episode)
        else:
            self._tasks.add_proposed(episode)
        if not slot.group.has_group_reward:
            self._outages.note_success(slot)

    def _collect_group_rewards(self) -> None:
        """As with episodes, they are stored before the scheduler sees them."""
        for group, has_succeeded in self._group_scoring.take_ended():
            slots = group.finished
            episodes = [self._finished[slot] for slot in slots]
            self._ledger.revise(episodes)
            uncounted = list(filter(self._outages.is_uncounted, slots))
            if has_succeeded:
                self._scheduler.finish_group(group, [episode.reward or 0.0 for episode in episodes])
                self._announce_if_complete(group)
                for slot in uncounted:
                    self._outages.note_success(slot)
                continue
            self._scheduler.fail_group(group)
            self._failures.failed(episodes[0])
            trips = [self._outages.trips_on_failure(slot) for slot in uncounted]
            if any(trips):
                self._outages.pause(episodes[0])
