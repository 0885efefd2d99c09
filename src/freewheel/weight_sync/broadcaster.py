"""Arranges the broadcasts of weights from the trainer's ranks to the engines."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from freewheel.runtime.worker import Worker, WorkerDied
from freewheel.workers.trainer_group import TrainerGroup
from freewheel.workers.trainer_supervisor import TrainerSupervisor


class WeightBroadcaster:
    """An engine that doesn't get all the weights is given up, and so replaced. No other is harmed."""

    def __init__(self, trainer: TrainerSupervisor, urls: Mapping[str, str], seconds: float) -> None:
        """`urls` has every engine's name, in order, with its server's address if that is attached."""
        self._trainer, self._urls, self._seconds = trainer, urls, seconds
        self._senders: WeakKeyDictionary[Worker, TrainerGroup] = WeakKeyDictionary()
        self._revisions: WeakKeyDictionary[Worker, int] = WeakKeyDictionary()

    async def deliver(self, revision: int, engines: list[Worker], begin_sync: Callable[[], None]) -> None:
        """The trainer must stay at `revision` meanwhile. `begin_sync` has the engines stop and listen."""
        engines = [each for each in engines if self._revisions.get(each) != revision]
        team = await self._trainer.ready()
        await asyncio.gather(
            *(self._link(each, team) for each in engines if self._senders.get(each) is not team)
        )
        begin_sync()
        if not (names := [each.name for each in engines if not each.death.done()]):
            return
        try:
            answers = await team.call("broadcast", revision, names)
            failures = {name: cause for answer in answers for name, cause in answer.items()}
        except WorkerDied:
            failures = dict.fromkeys(names, "the trainer was lost")
        for engine in engines:
            self._revisions[engine] = revision
            if engine.name in failures:
                engine.give_up(
                    WorkerDied(f"The broadcast to the {engine.name} broke off: {failures[engine.name]}.")
                )

    async def _link(self, engine: Worker, team: TrainerGroup) -> None:
        sender = team.members[list(self._urls).index(engine.name) % len(team.members)]
        with suppress(WorkerDied, TimeoutError):
            ranks = await engine.call("ranks")  # it answers once it has loaded
            toward = urlsplit(self._urls[engine.name]).hostname or engine.host
            broadcast_init = await sender.call("invite", engine.name, ranks, toward)
            await asyncio.wait_for(engine.call("join", broadcast_init), self._seconds)
            self._senders[engine] = team
            return
        engine.give_up(
            WorkerDied(
                f"The {engine.name} could not join the trainer's broadcast. "
                "If the two can't reach each other, "
                'set engine.weights = "disk".'
            )
        )
