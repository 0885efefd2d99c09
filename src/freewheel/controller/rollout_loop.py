"""The rollout loop: starts and cancels episodes as the scheduler orders, and reports how they end."""

import asyncio
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import asdict
from functools import partial
from weakref import WeakKeyDictionary

from freewheel.engines.router import Router
from freewheel.monitoring.failures import FailureMonitor
from freewheel.records import Episode, Task
from freewheel.rollout.runner import PromptTooLong, RolloutRunner
from freewheel.rollout.tasks import TaskSampler
from freewheel.schedule.breaker import Breaker
from freewheel.schedule.groups import Group, Slot
from freewheel.schedule.rollout_batch import RolloutBatch
from freewheel.schedule.scheduler import Batch, Cursor, RestoredEpisode, Scheduler
from freewheel.schedule.timeouts import Outcome, OutcomeHistory
from freewheel.store.database import Database
from freewheel.store.episodes import WAITING
from freewheel.store.journal import Journal
from freewheel.store.ledger import Ledger
from freewheel.store.tasks import TaskRecords

CURSOR, POSITIONS, OFFERS = "cursor", "positions", "offers"
KEPT_OFFERS = 64
"""For each source. The oldest give way, since they suited an older policy."""


def read_cursor(database: Database) -> Cursor:
    return Cursor(**database.note(CURSOR, {}))


class RolloutLoop:
    """Waits until an episode ends or the scheduler has orders; the train loop wakes it through `publish`
    and `next_batch`."""

    def __init__(
        self,
        scheduler: Scheduler,
        runners: dict[str, RolloutRunner],
        router: Router,
        database: Database,
        journal: Journal,
        failures: FailureMonitor,
        seed: int,
        revisit: float = 1.0,
        changed: Collection[str] = (),
    ) -> None:
        """`revisit` is the least chance of a task whose groups have stopped being mixed.

        `changed` holds `source/<name>` for each source whose tasks may have been edited since the last step.
        """
        self._revisit, self._task_records = revisit, TaskRecords(database)
        self._scheduler, self.runners, self._router = scheduler, runners, router
        self._database, self._ledger = database, Ledger(database)
        self._journal, self._failures = journal, failures
        positions = database.note(POSITIONS, {})
        self._decks = {
            name: TaskSampler(runner.task_source.tasks, f"{seed}/{name}", positions.get(name, 0))
            for name, runner in runners.items()
        }
        stored = database.note(OFFERS, {})
        self._offers = {name: deque(map(Task, stored.get(name, ())), KEPT_OFFERS) for name in runners}
        self._task_of: WeakKeyDictionary[Group, Task] = WeakKeyDictionary()
        self._running: dict[Slot, tuple[Episode, asyncio.Task[None]]] = {}
        self._breakers = {name: Breaker(scheduler.group_size) for name in runners}
        self._tickets: WeakKeyDictionary[Slot, int] = WeakKeyDictionary()
        self._history = {name: OutcomeHistory(scheduler.group_size) for name in runners}
        self._attempts: WeakKeyDictionary[Slot, Outcome] = WeakKeyDictionary()
        self._undecided: list[Slot] = []
        """They exceeded a limit, and count as running until the episodes around them show why."""
        self._outages: dict[str, asyncio.Task[None]] = {}
        self._ended: deque[Slot] = deque()
        self._waiting: dict[Slot, Episode] = {}
        self._dropped: dict[str, list[Episode]] = {}
        self._wake, self._buffer_changed = asyncio.Event(), asyncio.Event()
        self.started = self._probes = 0
        self._take_back_open_groups(changed)
        failures.is_proven = journal.step > 0 and any(
            self._ledger.last_reward_version(name) == runner.task_source.reward_version
            for name, runner in runners.items()
        )

    async def run(self) -> None:
        try:
            while True:
                await self._wake.wait()
                self._wake.clear()
                self._collect()
                self._end_outages()
                self._obey()
                self._buffer_changed.set()
        finally:
            await self._abandon()

    @property
    def has_batch(self) -> bool:
        return self._scheduler.has_batch

    @property
    def is_playing(self) -> bool:
        return bool(self._running)

    @property
    def starts_despite_outage(self) -> int | None:
        """While some sources are paused and others not: the episodes started so far, probes aside."""
        return self.started - self._probes if 0 < len(self._outages) < len(self.runners) else None

    @property
    def waiting_for(self) -> str:
        sources = Counter(episode.source for episode, _ in self._running.values())
        running = (
            ", ".join(f"{count} episodes of {source}" for source, count in sources.items()) or "no episode"
        )
        paused = f" Paused: {', '.join(self._outages)}" if self._outages else ""
        return (
            f"{running}, with {len(self._waiting)} finished in {self._scheduler.groups_under_way} groups"
            f"{paused and '.'}{paused}"
        )

    def publish(self, version: int) -> None:
        self._scheduler.publish(version)
        self._wake.set()

    async def next_batch(self) -> RolloutBatch:
        while (batch := self._scheduler.take_batch()) is None:
            self._buffer_changed.clear()
            await self._buffer_changed.wait()
        return self._rollout_batch(batch)

    def roll_back(self) -> RolloutBatch:
        """Set aside everything that is running or waiting. Its tasks are played again after `publish`."""
        self._scheduler.roll_back()
        rollout_batch = self._rollout_batch(Batch([], 0, 0.0))
        rollout_batch.dropped.pop("filtered", None)  # or the step would have the collapsed policy's reward
        return rollout_batch

    def _rollout_batch(self, batch: Batch) -> RolloutBatch:
        self._obey()
        dropped, self._dropped = self._dropped, {}
        return RolloutBatch(batch, [self._waiting.pop(slot) for slot in batch.slots], dropped)

    def _take_back_open_groups(self, changed: Collection[str]) -> None:
        groups = self._ledger.reopen(self._journal.step)
        edited = {
            name: _as_edited([each.task for each in groups if each.source == name], runner.task_source.tasks)
            for name, runner in self.runners.items()
            if f"source/{name}" in changed
        }
        for found in groups:
            task = edited.get(found.source, {}).get(found.task.id, found.task)
            if task is not found.task:
                self._ledger.open_group(found.id, found.source, task)
            # A group's rewards are compared with each other, so all must come from the reward as it is now.
            version = self.runners[found.source].task_source.reward_version
            kept = [each for each in found.finished if each.reward_version == version and task is found.task]
            self._ledger.set_final_state(
                {each.id for each in found.finished} - {each.id for each in kept}, "stale"
            )
            finished = [RestoredEpisode(each.id, each.oldest_version, each.reward or 0.0) for each in kept]
            group = self._scheduler.restore(found.id, found.source, finished)
            self._task_of[group] = task
            self._waiting.update(zip(group.slots, kept, strict=True))

    def _obey(self) -> None:
        scheduler = self._scheduler
        if not (scheduler.to_start or scheduler.to_drop or scheduler.to_close):
            return
        with self._database.transaction():
            # A slot has a final_state already if its source was paused before it could start.
            self._start([slot for slot in scheduler.to_start if slot.final_state is None])
            for slot in scheduler.to_drop:
                assert slot.final_state is not None
                if slot in self._running:
                    self._running[slot][1].cancel()
                    self._wake.set()  # one that is undecided has ended already
                elif slot in self._waiting:
                    self._ledger.set_final_state([slot.id], slot.final_state)
                    self._dropped.setdefault(slot.final_state, []).append(self._waiting.pop(slot))
            self._ledger.close_groups(group.id for group in scheduler.to_close)
        for orders in (scheduler.to_start, scheduler.to_drop, scheduler.to_close):
            orders.clear()

    def _start(self, slots: Sequence[Slot]) -> None:
        """They are on record before any of their code runs."""
        if not slots:
            return
        with self._database.transaction():
            episodes = [
                Episode(self._task(slot), slot.id, slot.group.source, slot.group.id) for slot in slots
            ]
            self._ledger.start(episodes)
            self._database.set_note(CURSOR, asdict(self._scheduler.cursor))
            self._database.set_note(POSITIONS, {name: deck.position for name, deck in self._decks.items()})
        for slot, episode in zip(slots, episodes, strict=True):
            self._play(slot, episode)

    def _task(self, slot: Slot) -> Task:
        group = slot.group
        if group not in self._task_of:
            if self._offers[group.source] and not slot.is_probe:
                self._task_of[group] = self._offers[group.source].popleft()
                self._store_offers()
            else:
                self._task_of[group] = self._decks[group.source].next_task(
                    partial(self._chance, group.source)
                )
            if not slot.is_probe:
                self._ledger.open_group(group.id, group.source, self._task_of[group])
        return self._task_of[group]

    def _take_offers(self, episode: Episode) -> None:
        for proposed in episode.proposed_tasks:
            if proposed.task not in self._offers[proposed.source]:
                self._offers[proposed.source].append(proposed.task)
                self._store_offers()

    def _store_offers(self) -> None:
        self._database.set_note(OFFERS, {name: [*map(dict, tasks)] for name, tasks in self._offers.items()})

    def _chance(self, source: str, task: Task) -> float:
        mixed = self._task_records.mixed(source, task.id) if self._revisit < 1 else None
        return 1.0 if mixed is None else max(mixed, self._revisit)

    def _play(self, slot: Slot, episode: Episode) -> None:
        if not slot.is_probe:
            self._tickets[slot] = self._breakers[episode.source].start()
            self._attempts[slot] = self._history[episode.source].start(episode.group)
        renew = partial(self._scheduler.restart, slot)
        playing = asyncio.create_task(self.runners[episode.source].play(episode, self._router, renew))
        self._running[slot] = episode, playing
        self.started += 1
        self._probes += slot.is_probe

        def note_end(_: object) -> None:
            self._ended.append(slot)
            self._wake.set()

        playing.add_done_callback(note_end)

    def _trips(self, slot: Slot, episode: Episode) -> bool:
        self._failures.failed(episode)
        source = episode.source
        return source not in self._outages and self._breakers[source].trips_on_failure(self._tickets[slot])

    async def _probe(self, source: str) -> Episode:
        self._start([slot := self._scheduler.probe(source)])
        episode, playing = self._running[slot]
        await asyncio.wait([playing])
        return episode

    def _end_outages(self) -> None:
        for source in [source for source, outage in self._outages.items() if outage.done()]:
            self._outages.pop(source).result()
            self._scheduler.resume(source)

    def _collect(self) -> None:
        """Store the episodes that have ended, and only then let the scheduler see them."""
        states = {slot: self._state_of(slot) for slot in self._take_decided()}
        if not states:
            return
        self._ledger.end(
            [(self._running[slot][0], state) for slot, state in states.items()], self._journal.step
        )
        episodes = {slot: self._running.pop(slot)[0] for slot in states}
        tripped = {}
        for slot, episode in episodes.items():
            if episode.reward is not None and states[slot] == WAITING:
                self._waiting[slot] = episode
                self._note_scored(slot, episode)
                self._scheduler.finish(slot, episode.oldest_version, episode.reward)
                continue
            self._dropped.setdefault(states[slot], []).append(episode)
            if slot.final_state is None:
                self._scheduler.fail(slot)
                if states[slot] == "filtered":
                    self._failures.skipped(episode)
                elif self._trips(slot, episode):
                    tripped[episode.source] = episode
        for source, last in tripped.items():
            self._scheduler.pause(source)
            self._outages[source] = asyncio.create_task(
                self._failures.wait_out_outage(last, partial(self._probe, source))
            )
            self._outages[source].add_done_callback(lambda _: self._wake.set())

    def _take_decided(self) -> list[Slot]:
        """The slots that have ended, but for those that are still undecided."""
        for slot in self._ended:
            if not slot.is_probe:
                _note_end(self._attempts[slot], self._running[slot][0])
        ended = [*self._undecided, *self._ended]
        self._ended.clear()
        self._undecided = []
        decided = []
        for slot in ended:
            episode = self._running[slot][0]
            if episode.exceeded and slot.final_state is None:
                if not self._history[episode.source].can_judge(self._attempts[slot]):
                    self._undecided.append(slot)
                    continue
                self._penalize_unless_in_outage(self._attempts[slot], episode)
            decided.append(slot)
        return decided

    def _penalize_unless_in_outage(self, attempt: Outcome, episode: Episode) -> None:
        """Dropping the episode would make the limit a way out of a bad reward."""
        history = self._history[episode.source]
        tool = next((call.name for call in episode.tool_calls if call.fault), None)
        if history.is_in_outage(attempt, tool):
            return
        if episode.exceeded != "time" or history.recurs(attempt):
            task_source = self.runners[episode.source].task_source
            earned = sum(
                value * task_source.settings.reward.weights.get(name, 1.0)
                for _, name, value in episode.credits
            )
            episode.penalize(min(earned, history.lowest_reward(attempt)))
            episode.reward_version = task_source.reward_version

    def _note_scored(self, slot: Slot, episode: Episode) -> None:
        if episode.error:
            self._failures.penalized(episode)
        else:
            self._take_offers(episode)
        breaker = self._breakers[episode.source]
        breaker.note_success(self._tickets[slot])
        self._failures.is_proven |= breaker.has_worked
        self._failures.succeeded()

    def _state_of(self, slot: Slot) -> str:
        episode, playing = self._running[slot]
        error = None if playing.cancelled() else playing.exception()
        if isinstance(error, PromptTooLong):
            episode.error = str(error)
            return slot.final_state or "filtered"
        if error is not None:
            raise error
        return "failed" if episode.error and episode.reward is None else slot.final_state or WAITING

    async def _abandon(self) -> None:
        """Cancel what is running, let each environment close, and store what there is."""
        tasks = [*self._outages.values(), *(playing for _, playing in self._running.values())]
        for task in tasks:
            task.cancel()
        try:
            await asyncio.gather(*tasks, return_exceptions=True)
        finally:
            left = [(episode, slot.final_state or "unused") for slot, (episode, _) in self._running.items()]
            self._ledger.end(left, self._journal.step)


def _note_end(attempt: Outcome, episode: Episode) -> None:
    attempt.tools = tuple({call.name for call in episode.tool_calls if call.valid})
    if episode.reward is not None:
        attempt.state = "scored"
        attempt.reward = episode.reward
    else:
        attempt.state = "failed" if episode.has_failed else "neither"


def _as_edited(stored: Sequence[Task], tasks: Sequence[Task]) -> dict[str, Task]:
    """By id, the rows that have taken the place of stored ones."""
    ids = {task.id for task in stored}
    rows = [task for task in tasks if "id" in task and task.id in ids]
    gone = {task.id for task in stored if task not in rows}
    return {task.id: task for task in rows if task.id in gone}
