"""The controller's record of one rollout worker's process, from its start to its end."""

import asyncio
import secrets
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from freewheel.assistants.second_models import SecondModels
from freewheel.assistants.usage import Usage
from freewheel.engines.router import Router
from freewheel.envs.queries import Query
from freewheel.envs.runtime.host import EnvHost
from freewheel.playing import api
from freewheel.playing.answers import Answers
from freewheel.playing.api import ROLLOUT_WORKER, RolloutApi, RolloutSpec
from freewheel.playing.engine_assignments import EngineAssignments
from freewheel.records import POLICY, Span
from freewheel.runtime.protocol import Runtime
from freewheel.runtime.service import Callback
from freewheel.runtime.worker import Client, WorkerDied
from freewheel.store.continuation.turn_logs import LogEntry, read_left_logs, remove_logs
from freewheel.store.run_store import RunStore
from freewheel.workers.restarts import RestartPolicy

SHUT_DOWN_SECONDS = 30.0


@dataclass(frozen=True)
class Surroundings:
    """The parts of the controller that all rollout workers share."""

    runtime: Runtime
    spec: RolloutSpec
    run_store: RunStore
    restarts: RestartPolicy
    router: Router
    assignments: EngineAssignments
    models: SecondModels
    hosts: Mapping[str, EnvHost]
    """By role."""
    on_spawn: Callable[[api.Spawned], None]
    on_restart: Callable[[int], None]
    on_spans: Callable[[str, list[Span]], None]
    on_error: Callable[[BaseException], None]
    """Ends the run."""


class RemoteWorker:
    """Starts the process, acts on its notices, and frees what it held once it has gone."""

    def __init__(self, name: str, surroundings: Surroundings) -> None:
        self.name = name
        self.client: Client[RolloutApi]
        self.episodes = 0
        """How many it is playing."""
        self.left_logs: asyncio.Future[dict[int, LogEntry]] = asyncio.Future()
        """The turn logs of its episodes, once it has died and `take_logs` has read them."""
        self._around = surroundings
        self._writer = secrets.randbits(63)
        self._answers = Answers(surroundings.models, surroundings.hosts)
        self._answering: dict[int, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._totals = api.Totals()

    async def start(self) -> None:
        """The run goes on with the other workers, so it waits for as long as a cluster has no room."""
        around = self._around
        service = ROLLOUT_WORKER(around.spec, self._writer, Callback(self._on_notice))
        self.client = await around.runtime.start(self.name, service, bundle=self.name, wait_forever=True)
        self.client.on_spans = partial(around.on_spans, self.name)

    async def wait_until_ready(self) -> None:
        seconds = self._around.spec.recipe.health.stall_seconds
        try:
            await asyncio.wait_for(self.client.ping(), seconds)
        except TimeoutError:
            raise WorkerDied(
                f"The {self.name} took over {seconds:g} s to start (health.stall_seconds)."
            ) from None
        self._run(self._fail_on_silence())

    async def shut_down(self) -> None:
        if self.client.has_answered:
            with suppress(TimeoutError, WorkerDied):
                async with asyncio.timeout(SHUT_DOWN_SECONDS):
                    await self.client.ping()  # which brings its last spans and costs
                    await self.client.call(RolloutApi.shut_down)

    async def kill(self) -> None:
        self.client.disconnect()
        for task in self._tasks:
            task.cancel()
        try:
            await self._around.runtime.stop(self.client)
        finally:
            await asyncio.gather(*self._tasks, return_exceptions=True)
            self._answers.free_all_slots()

    async def take_logs(self) -> None:
        """Call it after `kill`."""
        path = self._around.run_store.folder.turns_of(self._writer)
        logs = await asyncio.to_thread(read_left_logs, path)
        remove_logs(path)  # whoever goes on with an episode logs it afresh
        self.left_logs.set_result(logs)

    def add_totals(self, totals: api.Totals) -> None:
        router = self._around.router
        before = self._totals
        if totals.request_seconds < before.request_seconds:  # a notice has overtaken this reply
            return
        self._totals = totals
        router.counts.sampled += totals.sampled - before.sampled
        router.counts.prompt += totals.prompt - before.prompt
        router.counts.prefilled += totals.prefilled - before.prefilled
        router.request_seconds += totals.request_seconds - before.request_seconds
        if totals.policy_usage:
            self._around.models.usage[POLICY].add_change(before.policy_usage or Usage(), totals.policy_usage)

    async def _fail_on_silence(self) -> None:
        """It outlasts supervision, since a run that stops waits for its cancelled episodes."""
        seconds = self._around.spec.recipe.rollout.worker_timeout
        await self.client.wait_for_silence(seconds)
        message = f"The {self.name} gave no sign of life for {seconds:g} s (rollout.worker_timeout)."
        self.client.fail(WorkerDied(message))

    def _on_notice(self, notice: api.Notice) -> None:
        try:
            self._act_on(notice)
        except Exception as error:  # asyncio would only log it, and close the worker's socket
            self._around.on_error(error)

    def _act_on(self, notice: api.Notice) -> None:
        around = self._around
        match notice:
            case api.EngineWanted(group):
                self._run(around.assignments.assign(self.client, group))
            case api.Totals():
                self.add_totals(notice)
            case api.Asked(number, query):
                self._on_query(number, query)
            case api.ToolSlotFreed(role):
                self._answers.free_slot(role)
            case api.Spawned():
                around.on_spawn(notice)
            case api.Restarted(episode):
                around.on_restart(episode)
            case api.NotesUsed(notes):
                around.run_store.ledger.add_notes(notes)
            case api.Printed(name, process, text):
                around.runtime.logs.on_output(name, f"{process} of the {self.name}", text)
            case api.TracebackKept(label, traceback):
                around.runtime.logs.keep_traceback(label, traceback)
            case api.EnvWorkerLost(name, cause):
                around.restarts.count_lost_worker(name, cause)
            case api.Event(kind, message):
                around.run_store.journal.event(kind, message)
            case api.WriteFailed(error):
                around.run_store.folder.release_disk_space()
                around.on_error(error)

    def _on_query(self, number: int, query: Query[Any] | None) -> None:
        if query is not None:
            self._answering[number] = self._run(self._answer(number, query))
            self._answering[number].add_done_callback(lambda _: self._answering.pop(number))
        elif number in self._answering:
            self._answering[number].cancel()

    async def _answer(self, number: int, query: Query[Any]) -> None:
        self.client.tell(RolloutApi.answer, await self._answers.answer(number, query))

    def _run(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        error = None if task.cancelled() else task.exception()
        if error:
            self._around.on_error(error)
