"""Workers on a Ray cluster, each a child of the actor that holds its bundle. None outlives its runtime."""

import asyncio
import itertools
import os
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from freewheel.errors import InputError, RunError
from freewheel.network import LOOPBACK, Address
from freewheel.runtime.concurrency import run_concurrently
from freewheel.runtime.logs import WorkerLogs
from freewheel.runtime.protocol import ResourceBundle, Setup
from freewheel.runtime.ray.actor import BYTES_A_CALL, Output, RayActor, code_fingerprint
from freewheel.runtime.ray.actor_client import ActorClient
from freewheel.runtime.ray.cluster import Cluster, Reservation
from freewheel.runtime.service import Api, Result, ServiceSpec
from freewheel.runtime.worker import Client, NodeLost, Worker

OPENING_SECONDS = 120.0
REPLY_SECONDS = 15.0
POLL_SECONDS = 1.0
SAME_CODE = "Install the same Freewheel, in the Python that runs Ray, on every node."


class _RelayedTransport(asyncio.Transport):
    """A worker's socket, as its actor relays it."""

    def __init__(self, actor: ActorClient, worker: Worker) -> None:
        self._actor = actor
        self._worker = worker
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
            await self._actor.unless_lost(relaying)
            worker.connection_lost(None)
        except NodeLost as lost:
            worker.fail(NodeLost(f"The {worker.name} {lost}."))
        except Exception as error:
            worker.fail(error)

    async def _send(self) -> None:
        offset = 0
        while True:
            await self._has_unsent.wait()
            data = bytes(self._unsent[:BYTES_A_CALL])
            del self._unsent[:BYTES_A_CALL]
            if not self._unsent:
                self._has_unsent.clear()
            # One at a time, since Ray keeps no order among an async actor's calls.
            await self._actor.call_cheaply(RayActor.write, self._worker.pid, offset, data)
            offset += len(data)

    async def _receive(self) -> None:
        offset = 0
        while True:
            data = await self._actor.call_cheaply(RayActor.read, self._worker.pid, offset)
            if not data:
                return
            offset += len(data)
            self._worker.data_received(data)


class _ActorSlot:
    """Holds one bundle's actor. When that is lost, a new one waits until Ray finds the bundle a node."""

    def __init__(
        self,
        cluster: Cluster,
        bundle: ResourceBundle,
        reservation: Reservation,
        setup: Setup,
        variables: Mapping[str, str],
        logs: WorkerLogs,
    ) -> None:
        self.bundle = bundle
        self.clock_offset = 0.0
        self.load = 0
        """The number of its workers, with those that are being started."""
        self._ray = cluster.ray
        self._node_timeout = cluster.node_timeout
        self._connects_directly = cluster.connects_directly
        self._reservation = reservation
        self._setup = setup
        self._variables = dict(variables)
        self._folder = os.getcwd()
        self._logs = logs
        self._create_actor()

    @property
    def is_open(self) -> bool:
        return self.opening.done() and not self.opening.cancelled() and not self.opening.exception()

    @property
    def host(self) -> str:
        return self.actor.host

    def is_placed(self) -> bool:
        """Whether Ray has a node for the bundle, as far as it knows. This blocks."""
        return bool(self._ray.util.placement_group_table(self._reservation.group)["state"] == "CREATED")

    def replace_actor(self) -> None:
        self.kill()
        self._create_actor()

    def kill(self) -> None:
        self.opening.cancel()
        self._logging.cancel()
        self._leasing.cancel()
        self.actor.kill()

    def log(self, outputs: list[Output]) -> None:
        for name, process, text in outputs:
            self._logs.on_output(name, f"{process} on {self.host}", text)

    def _create_actor(self) -> None:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        strategy = PlacementGroupSchedulingStrategy(self._reservation.group, self._reservation.bundle_index)
        actor_class = self._ray.remote(RayActor).options(
            num_cpus=self.bundle.cpus, num_gpus=self.bundle.gpus, scheduling_strategy=strategy
        )
        self.actor = ActorClient(actor_class.remote(), self._ray)
        self.opening = asyncio.create_task(self._open())
        # Keeps asyncio from logging an error that nobody has asked for yet.
        self.opening.add_done_callback(lambda task: task.cancelled() or task.exception())
        self._logging = asyncio.create_task(self._relay_output())
        self._leasing = asyncio.create_task(self._replace_when_lost())

    async def _replace_when_lost(self) -> None:
        await asyncio.wait([self.opening])
        if self.is_open:
            await self.actor.keep_lease(self._node_timeout)
            self.replace_actor()

    async def _relay_output(self) -> None:
        await asyncio.wait([self.opening])
        with suppress(self._ray.exceptions.RayError):  # the workers that were lost with the actor report that
            while self.is_open:
                self.log(await self.actor.call(RayActor.output))

    async def _open(self) -> None:
        self.actor.host, fingerprint = await self.actor.call(
            RayActor.open, self._setup, self._variables, self._folder
        )
        if fingerprint != code_fingerprint():
            raise InputError(f"The node {self.host} has other code than this one. {SAME_CODE}")
        asked_at = time.monotonic()
        node_time = await self.actor.renew_lease()
        self.clock_offset = node_time - (asked_at + time.monotonic()) / 2
        if self._connects_directly:
            await self.actor.use_direct_connection()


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
        self._fork_ids = itertools.count()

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
                bundle.name: _ActorSlot(cluster, bundle, reservations[bundle.name], setup, variables, logs)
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
                pid = await actor.unless_lost(actor.call(RayActor.fork, next(self._fork_ids), name))
                break
            except NodeLost:
                continue
            finally:
                slot.load -= 1
        client: Client[Api] = Client(name, pid, actor.host, slot.clock_offset)
        client.contact = actor.contact
        client.connection_made(_RelayedTransport(actor, client))
        slot.load += 1
        self.workers.append(client)
        self._parents[client] = (slot, actor)
        client.expect_pauses()  # whenever its actor's lease runs out
        client.start_service(service)
        return client

    async def stop(self, worker: Worker) -> None:
        worker.disconnect()
        if worker not in self._parents:
            return
        slot, actor = self._parents.pop(worker)
        self.workers.remove(worker)
        slot.load -= 1
        with suppress(NodeLost):  # it is paused for good, if it still exists
            await actor.unless_lost(actor.call(RayActor.stop, worker.pid))

    async def stacks(self) -> dict[str, str]:
        replies = await self._call_all(lambda actor: actor.call(RayActor.stacks))
        stacks: dict[str, str] = {}
        for reply in replies.values():
            if isinstance(reply, dict):
                stacks |= reply
        return stacks

    async def reserve_address(self, bundle: str, peer: str = LOOPBACK) -> Address:
        """It is on the node's address in the cluster, whatever `peer` is."""
        while True:
            slot = await self._open_slot(bundle)
            actor = slot.actor
            with suppress(NodeLost):
                return actor.host, await actor.unless_lost(actor.call(RayActor.reserve_port, actor.host))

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
                # Only now is a closed port an error. Later it may be a partition, which can heal.
                await run_concurrently(*(slot.actor.check_port() for slot in self._slots.values()))
        except (TimeoutError, self._ray_error) as error:
            reason = (str(error).strip() or f"none came up in {OPENING_SECONDS:g} s").splitlines()[-1]
            raise InputError(f"An actor could not start on the cluster ({reason}). {SAME_CODE}") from None

    async def _open_slot(self, bundle: str, *, wait_forever: bool = False) -> _ActorSlot:
        """That bundle's slot, once it is open. With no bundle, the open slot that has the fewest workers."""
        slots = [self._slots[bundle]] if bundle else list(self._slots.values())
        while not any(slot.is_open for slot in slots):
            await (self._wait_for_any(slots) if wait_forever else self._wait_within_limit(slots))
        # Nothing is awaited from here until the caller has added to the load, so starts at once are spread.
        open_slots = [slot for slot in slots if slot.is_open]
        return min(open_slots, key=lambda slot: (slot.actor.contact.is_late, slot.load))

    async def _wait_within_limit(self, slots: list[_ActorSlot]) -> None:
        self.waiting_for_node += 1
        try:
            await run_concurrently(self._wait_for_any(slots), beside=[self._raise_unless_placed(slots)])
        finally:
            self.waiting_for_node -= 1

    async def _raise_unless_placed(self, slots: list[_ActorSlot]) -> None:
        # Ray may take longer than `cluster.timeout` to give up a node, and only then looks for another.
        with suppress(TimeoutError):
            async with asyncio.timeout(OPENING_SECONDS):
                while await asyncio.to_thread(any, (slot.is_placed() for slot in slots)):
                    await asyncio.sleep(POLL_SECONDS)
        await asyncio.sleep(self._placement_timeout + REPLY_SECONDS)
        raise RunError(
            f"The {slots[0].bundle.name} has lost its node, and the cluster has no room for it. "
            "Add a node and resume the run. cluster.wait says how long a run waits for one."
        )

    async def _wait_for_any(self, slots: list[_ActorSlot]) -> None:
        while not any(slot.is_open for slot in slots):
            await asyncio.wait([slot.opening for slot in slots], return_when=asyncio.FIRST_COMPLETED)
            for slot in slots:
                error = slot.opening.exception() if slot.opening.done() else None
                if isinstance(error, self._ray_error):
                    slot.replace_actor()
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
            self._parents.clear()
            for slot in self._slots.values():
                slot.kill()
