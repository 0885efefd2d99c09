"""Answers one rollout worker's queries, from the models and the limits that the controller has."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from freewheel.assistants.second_models import SecondModels
from freewheel.envs.queries import Query, QueryResult
from freewheel.envs.runtime.host import EnvHost
from freewheel.envs.runtime.throttle import Slots
from freewheel.errors import Unscored
from freewheel.gateway.request import RequestError
from freewheel.playing.api import (
    AskAttachedJudge,
    AskSecondModel,
    KeepToToolRate,
    SampleFromStart,
    TakeToolSlot,
)


class Answers:
    """It counts the worker's slots of `tools.concurrency`, so that a lost worker takes none with it."""

    def __init__(self, models: SecondModels, hosts: Mapping[str, EnvHost]) -> None:
        """`hosts` are by role."""
        self._models = models
        self._hosts = hosts
        self._held: Counter[str] = Counter()

    async def answer(self, number: int, query: Query[Any]) -> QueryResult:
        """An error that is no model's doing is raised here, and ends the run."""
        try:
            return QueryResult(number, await self._handle(query))
        except (Unscored, RequestError) as error:
            return QueryResult(number, error=error)

    def free_slot(self, role: str) -> None:
        self._held[role] -= 1
        self._slots(role).release()

    def free_all_slots(self) -> None:
        """Call it once no `answer` is running."""
        for role in list(self._held.elements()):
            self.free_slot(role)

    async def _handle(self, query: Query[Any]) -> Any:
        match query:
            case AskSecondModel():
                return await self._models.by_name[query.name].reply(query.request)
            case AskAttachedJudge():
                return await self._models.attached_judge(query.settings).answer(query.request)
            case SampleFromStart():
                assert self._models.start is not None
                return await self._models.start.generate(0, query.request)
            case TakeToolSlot():
                await self._slots(query.role).acquire()
                self._held[query.role] += 1
            case KeepToToolRate():
                await self._hosts[query.role].throttle.keep_to_rate()
        return None

    def _slots(self, role: str) -> Slots:
        slots = self._hosts[role].throttle.slots
        assert slots is not None
        return slots
