"""A trainer's ranks, called as one. When any of them dies, they all do."""

import asyncio
from collections.abc import Sequence
from typing import Any

from freewheel.records import StepRecord, StepResult, Trace
from freewheel.runtime.worker import Worker


class TrainerGroup:
    def __init__(self, members: list[Worker]) -> None:
        self.members = members
        self.death = members[0].death
        """Resolves to the error of the first rank that was lost."""
        for member in members:
            member.death.add_done_callback(lambda death: self.give_up(death.result()))

    @property
    def is_dead(self) -> bool:
        return any(member.death.done() for member in self.members)

    def call(self, method: str, *args: Any) -> asyncio.Future[list[Any]]:
        """Every rank's answer."""
        return asyncio.gather(*(member.call(method, *args) for member in self.members))

    def tell(self, method: str, *args: Any) -> None:
        for member in self.members:
            member.tell(method, *args)

    def step(self, record: StepRecord, traces: Sequence[Sequence[Trace]]) -> asyncio.Future[StepResult]:
        """The first rank hands the batch on, which spares the controller a copy for each."""
        for member in self.members[1:]:
            member.tell("step", record, None)
        return self.members[0].call("step", record, traces)

    async def report(self) -> None:
        await asyncio.gather(*(member.report() for member in self.members))

    def give_up(self, error: Exception) -> None:
        for member in self.members:
            member.give_up(error)
