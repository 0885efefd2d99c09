"""A teacher in a worker of its own."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path

from freewheel.assistants.retries import TryAgain
from freewheel.config.recipe import Recipe
from freewheel.config.sections.second_models import SecondModelSettings
from freewheel.errors import RunError
from freewheel.records import TeacherScores, Trace
from freewheel.runtime.protocol import Runtime
from freewheel.runtime.worker import Client
from freewheel.workers.api import TEACHER, TeacherApi
from freewheel.workers.local_model import LocalModel
from freewheel.workers.specs import TeacherSpec


class WorkerTeacher(LocalModel):
    """It is placed, watched and replaced as a local second model is, but its worker has no engine."""

    def __init__(
        self,
        name: str,
        key: str,
        settings: SecondModelSettings,
        recipe: Recipe,
        on_lost: Callable[[str, str], None],
    ) -> None:
        """`key` is the setting that error messages name."""
        super().__init__(name, settings, recipe, on_lost)
        self.name = f"teacher '{name}'"
        self.context = 0
        self._name = self.name
        self._key = key
        self._spec = TeacherSpec.of(recipe)
        self._client: Client[TeacherApi]
        self._lost_in_a_row: set[Client[TeacherApi]] = set()

    @property
    def costs(self) -> dict[str, float]:
        return self._client.costs

    async def serve(self, folder: Path, context: int) -> None:
        self._folder = folder
        self.context = context
        await self.load()

    async def score(self, traces: Sequence[Trace]) -> list[TeacherScores]:
        await self.load()
        client = self._client
        try:
            # The ping brings the costs, and a short run may end before the next heartbeat would.
            scores, _ = await asyncio.gather(client.call(TeacherApi.score, traces), client.ping())
        except Exception as error:
            if not client.is_dead:
                raise
            self._lost_in_a_row.add(client)
            # Unlike a server that is down, a model that runs out of memory doesn't get better with time.
            if len(self._lost_in_a_row) > self._settings.retries:
                raise RunError(f"The {self.name} keeps losing its worker. {error}") from None
            raise TryAgain(f"lost its worker ({error})") from None
        self._lost_in_a_row.clear()
        return scores

    async def _start_service(self, runtime: Runtime) -> Client[TeacherApi]:
        service = TEACHER(self._folder, self._place, self._spec)
        self._client = await runtime.start(self._name, service, bundle=self._name)
        return self._client

    def _read_folder(self) -> None:
        """`serve` was given all that there is to know."""
