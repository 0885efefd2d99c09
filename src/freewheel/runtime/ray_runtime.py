"""Workers on a Ray cluster, each a child of the actor that holds its bundle. None outlives its runtime."""

import asyncio
import os
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from freewheel.errors import InputError, RunError
from freewheel.network import Address
from freewheel.runtime.cluster import Cluster, Reservation
from freewheel.runtime.logs import WorkerLogs
from freewheel.runtime.protocol import ResourceBundle, Setup
from freewheel.runtime.ray_actor import ActorClient, Output, RayActor, code_fingerprint
from freewheel.runtime.service import Api, Result, ServiceSpec
from freewheel.runtime.worker import Client, Worker, WorkerDied

OPENING_SECONDS = 120.0
REPLY_SECONDS = 15.0
SAME_CODE = "Install the same Freewheel, in the Python that runs Ray, on every node."


class _RelayedTransport(asyncio.Transport):
    """A worker's socket, as its actor relays it."""

    def __init__(self, actor: ActorClient, worker: Worker, ray_error: type[Exception]) -> None:
        self._actor = actor
        self._worker = worker
        self._ray_error = ray_error
        self._unsent = bytearray()
        self._has_unsent = asyncio.Event()
        self._tasks = [
            asyncio.create_task(self._run_until_lost(self._send())),
            asyncio.create_task(self._run_until_lost(self._receive())),
        ]

    def write(self, data: Any) -> None:
        self._unsent += data
        self._has_unsent.set()

    def abort(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _run_until_lost(self, relaying: Coroutine[Any, Any, None]) -> None:
        worker = self._worker
        try:
            await relaying
            worker.connection_lost(None)
        except self._ray_error:
            worker.fail(WorkerDied(f"The {worker.name} was lost with its actor or its node, {worker.host}."))
        except Exception as error:
            worker.fail(error)

    async def _send(self) -> None:
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            data = bytes(self._unsent)
            self._unsent.clear()
            # One at a time, since Ray keeps no order among an async actor's calls.
            await self._actor.call(RayActor.write, self._worker.pid, data)

    async def _receive(self) -> None:
        while True:
            data = await self._actor.call(RayActor.read, self._worker.pid)
            if not data:
                return
            self._worker.data_received(data)


class _ActorSlot:
    """Holds one bundle's actor. When that is lost, a new one waits until Ray finds the bundle a node."""

    def __init__(
        self,
        ray: Any,
        bundle: ResourceBundle,
        reservation: Reservation,
        setup: Setup,
        variables: Mapping[str, str],
        logs: WorkerLogs,
    ) -> None:
        self.bundle = bundle
        self.host = ""
        self.clock_offset = 0.0
        self.load = 0
        """The number of its workers, with those that are being started."""
        self._ray = ray
        self._reservation = reservation
        self._setup = setup
        self._variables = dict(variables)
        self._folder = os.getcwd()
        self._logs = logs
        self._create_actor()

    @property
    def is_open(self) -> bool:
        return self.opening.done() and not self.opening.cancelled() and not self.opening.exception()

    def replace(self, actor: ActorClient) -> None:
        """Replace a lost actor, unless another caller has done so."""
        if actor is self.actor:
            self.kill()
            self._create_actor()

    def kill(self) -> None:
        self.opening.cancel()
        self._logging.cancel()
        self._ray.kill(self.actor.handle)

    def log(self, outputs: list[Output]) -> None:
        for name, process, text in outputs:
            self._logs.on_output(name, f"{process} on {self.host}", text)

    def _create_actor(self) -> None:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        strategy = PlacementGroupSchedulingStrategy(self._reservation.group, self._reservation.bundle_index)
        actor_class = self._ray.remote(RayActor).options(
            num_cpus=self.bundle.cpus, num_gpus=self.bundle.gpus, scheduling_strategy=strategy
        )
        self.actor = ActorClient(actor_class.remote())
        self.opening = asyncio.create_task(self._open())
        # Keeps asyncio from logging an error that nobody has asked for yet.
        self.opening.add_done_callback(lambda task: task.cancelled() or task.exception())
        self._logging = asyncio.create_task(self._relay_output())

    async def _relay_output(self) -> None:
        await asyncio.wait([self.opening])
        with suppress(self._ray.exceptions.RayError):  # the workers that were lost with the actor report that
            while self.is_open:
                self.log(await self.actor.call(RayActor.output))

    async def _open(self) -> None:
        self.host, fingerprint = await self.actor.call(
            RayActor.open, self._setup, self._variables, self._folder
        )
        if fingerprint != code_fingerprint():
            raise InputError(f"The node {self.host} has other code than this one. {SAME_CODE}")
        asked_at = time.monotonic()
        node_time = await self.actor.call(RayActor.clock)
        self.clock_offset = node_time - (asked_at + time.monotonic()) / 2


class RayRuntime:
    """The `Runtime` of a Ray cluster. Use it through `open`."""

    def __init__(self, cluster: Cluster, slots: Mapping[str, _ActorSlot], logs: WorkerLogs) -> None:
        self.workers: list[Worker] = []
        self.logs = logs
        self.waiting_for_node = 0
        self._slots = slots
        self._placement_timeout = cluster.placement_timeout
        self._ray_error: type[Exception] = cluster.ray.exceptions.RayError
        self._parents: dict[Worker, tuple[_ActorSlot, ActorClient]] = {}

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        cluster: Cluster,
        variables: Mapping[str, str],
        setup: Setup,
        bundles: Sequence[ResourceBundle],
        logs: WorkerLogs | None = None,
    ) -> AsyncIterator["RayRuntime"]:
        """`variables` go into every worker's environment."""
        logs = logs or WorkerLogs()
        async with cluster.reserve(bundles) as reservations:
            slots = {
                bundle.name: _ActorSlot(
                    cluster.ray, bundle, reservations[bundle.name], setup, variables, logs
                )
                for bundle in bundles
            }
            runtime = cls(cluster, slots, logs)
            try:
                await runtime._wait_for_actors()
                yield runtime
            finally:
                await runtime._close()

    async def start(
        self, name: str, service: ServiceSpec[Api], *, bundle: str = "", wait_forever: bool = False
    ) -> Client[Api]:
        while True:
            slot = await self._open_slot(bundle, wait_forever=wait_forever)
            actor = slot.actor
            slot.load += 1
            try:
                pid = await actor.call(RayActor.fork, name)
                break
            except WorkerDied as error:  # which Ray wraps in one of its own
                raise WorkerDied(f"On {slot.host}: {getattr(error, 'cause', error)}") from None
            except self._ray_error:
                slot.replace(actor)
            finally:
                slot.load -= 1
        client: Client[Api] = Client(name, pid, slot.host, slot.clock_offset)
        client.connection_made(_RelayedTransport(actor, client, self._ray_error))
        slot.load += 1
        self.workers.append(client)
        self._parents[client] = (slot, actor)
        client.start_service(service)
        return client

    async def stop(self, worker: Worker) -> None:
        worker.disconnect()
        if worker not in self._parents:
            return
        slot, actor = self._parents.pop(worker)
        self.workers.remove(worker)
        slot.load -= 1
        try:
            await asyncio.wait_for(actor.call(RayActor.stop, worker.pid), REPLY_SECONDS)
        except (TimeoutError, self._ray_error):
            slot.replace(actor)

    async def stacks(self) -> dict[str, str]:
        replies = await self._call_all(lambda actor: actor.call(RayActor.stacks))
        stacks: dict[str, str] = {}
        for reply in replies.values():
            if isinstance(reply, dict):
                stacks |= reply
        return stacks

    async def free_address(self, bundle: str) -> Address:
        while True:
            slot = await self._open_slot(bundle)
            actor = slot.actor
            try:
                return slot.host, await actor.call(RayActor.free_port, slot.host)
            except self._ray_error:
                slot.replace(actor)

    async def check_shared(self, folder: Path, what: str, *, is_written: bool) -> None:
        with ExitStack() as cleanup:
            if is_written:  # a folder of the same name on each node would pass any test but this
                nearest = next(path for path in (folder, *folder.parents) if path.is_dir())
                files = [Path(cleanup.enter_context(tempfile.NamedTemporaryFile(dir=nearest)).name)]
            else:
                files = [file for file in folder.iterdir() if file.exists()]
            replies = await self._call_all(lambda actor: actor.call(RayActor.sees, files))
        # A mount that hangs gives no reply at all. An actor that is lost is another matter.
        hosts = {slot.host for slot, sees in replies.items() if not sees or isinstance(sees, TimeoutError)}
        if hosts:
            raise InputError(
                f"{what}: {folder} can't be seen from {', '.join(sorted(hosts))}. "
                "Put it on storage that every node mounts at the same path."
            )

    async def _call_all(
        self, call: Callable[[ActorClient], Awaitable[Result]]
    ) -> dict[_ActorSlot, Result | BaseException]:
        slots = [slot for slot in self._slots.values() if slot.is_open]
        calls = [asyncio.wait_for(call(slot.actor), REPLY_SECONDS) for slot in slots]
        replies = await asyncio.gather(*calls, return_exceptions=True)
        return dict(zip(slots, replies, strict=True))

    async def _wait_for_actors(self) -> None:
        try:
            async with asyncio.timeout(OPENING_SECONDS):
                await asyncio.gather(*(slot.opening for slot in self._slots.values()))
        except (TimeoutError, self._ray_error) as error:
            reason = (str(error).strip() or f"none came up in {OPENING_SECONDS:g} s").splitlines()[-1]
            raise InputError(f"An actor could not start on the cluster ({reason}). {SAME_CODE}") from None

    async def _open_slot(self, bundle: str, *, wait_forever: bool = False) -> _ActorSlot:
        """That bundle's slot, once it is open. With no bundle, the open slot that has the fewest workers."""
        slots = [self._slots[bundle]] if bundle else list(self._slots.values())
        if wait_forever:
            return await self._wait_for_any(slots)
        self.waiting_for_node += 1
        try:
            async with asyncio.timeout(self._placement_timeout + REPLY_SECONDS):
                return await self._wait_for_any(slots)
        except TimeoutError:
            raise RunError(
                f"The {slots[0].bundle.name} has lost its node, and the cluster has no room for it. "
                "Add a node and resume the run. cluster.wait says how long a run waits for one."
            ) from None
        finally:
            self.waiting_for_node -= 1

    async def _wait_for_any(self, slots: list[_ActorSlot]) -> _ActorSlot:
        while True:
            open_slots = [slot for slot in slots if slot.is_open]
            if open_slots:
                return min(open_slots, key=lambda slot: slot.load)
            await asyncio.wait([slot.opening for slot in slots], return_when=asyncio.FIRST_COMPLETED)
            for slot in slots:
                error = slot.opening.exception() if slot.opening.done() else None
                if isinstance(error, self._ray_error):
                    slot.replace(slot.actor)
                elif error:
                    raise error

    async def _close(self) -> None:
        try:
            for worker in self.workers:
                worker.disconnect()
            replies = await self._call_all(lambda actor: actor.call(RayActor.close))
            for slot, reply in replies.items():
                if isinstance(reply, list):
                    slot.log(reply)
        finally:
            for slot in self._slots.values():
                slot.kill()
