"""Workers on a Ray cluster, each in the actor that holds its seat. None outlives its runtime."""

import asyncio
import os
import tempfile
import time
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from freewheel.errors import InputError, RunError
from freewheel.network import Address
from freewheel.runtime.cluster import Cluster
from freewheel.runtime.protocol import ResourceBundle, Setup
from freewheel.runtime.ray_actor import RayActor, code_fingerprint
from freewheel.runtime.serving import START
from freewheel.runtime.worker import Worker, WorkerDied

OPENING_SECONDS, ANSWER_SECONDS = 120.0, 15.0
SAME_CODE = "Install the same Freewheel, in the Python that runs Ray, on every node."


class _Pipe(asyncio.Transport):
    """A worker's socket, as its station relays it."""

    def __init__(self, station: Any, worker: Worker, lost: type[Exception]) -> None:
        self._station, self._worker, self._lost = station, worker, lost
        self._unsent, self._has_unsent = bytearray(), asyncio.Event()
        self._pumps = [asyncio.create_task(self._pump(each)) for each in (self._send(), self._receive())]

    def write(self, data: Any) -> None:
        self._unsent += data
        self._has_unsent.set()

    def abort(self) -> None:
        for pump in self._pumps:
            pump.cancel()

    async def _pump(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
            self._worker.connection_lost(None)
        except self._lost:
            self._worker.give_up(
                WorkerDied(
                    f"The {self._worker.name} was lost with its actor or its node, {self._worker.host}."
                )
            )
        except Exception as error:
            self._worker.give_up(error)

    async def _send(self) -> None:
        while await self._has_unsent.wait():
            self._has_unsent.clear()
            data, self._unsent = bytes(self._unsent), bytearray()
            # One at a time, since Ray keeps no order among an async actor's calls.
            await self._station.write.remote(self._worker.pid, data)

    async def _receive(self) -> None:
        while data := await self._station.read.remote(self._worker.pid):
            self._worker.data_received(data)


class _Post:
    """One seat's actor. When it is lost, a new one waits until Ray has found the seat another node."""

    def __init__(
        self, ray: Any, bundle: ResourceBundle, place: tuple[Any, int], arguments: tuple[Any, ...]
    ) -> None:
        self._ray, self.bundle, self._place, self._arguments = ray, bundle, place, arguments
        self.host, self.clock_lead = "", 0.0
        self.crowd = 0
        """Its workers, and those that are being started."""
        self._hire()

    @property
    def is_open(self) -> bool:
        return self.opening.done() and not self.opening.cancelled() and not self.opening.exception()

    def renew(self, station: Any) -> None:
        if station is self.station:
            self.dismiss()
            self._hire()

    def dismiss(self) -> None:
        self.opening.cancel()
        self._ray.kill(self.station)

    def _hire(self) -> None:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        options = {"num_cpus": self.bundle.cpus, "num_gpus": self.bundle.gpus}
        strategy = PlacementGroupSchedulingStrategy(*self._place)
        self.station = self._ray.remote(RayActor).options(**options, scheduling_strategy=strategy).remote()
        self.opening = asyncio.create_task(self._open())
        self.opening.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _open(self) -> None:
        self.host, code = await self.station.open.remote(*self._arguments)
        if code != code_fingerprint():
            raise InputError(f"The node {self.host} has other code than this one. {SAME_CODE}")
        before, theirs = time.monotonic(), await self.station.clock.remote()
        self.clock_lead = theirs - (before + time.monotonic()) / 2


class RayRuntime:
    def __init__(self, cluster: Cluster, posts: Mapping[str, _Post]) -> None:
        self._posts, self._patience = posts, cluster.patience
        self._lost: type[Exception] = cluster.ray.exceptions.RayError
        self._homes: dict[Worker, tuple[_Post, Any]] = {}
        self.workers: list[Worker] = []
        self.waiting_for_room = 0

    @classmethod
    @asynccontextmanager
    async def open(
        cls, cluster: Cluster, variables: Mapping[str, str], setup: Setup, bundles: Sequence[ResourceBundle]
    ) -> AsyncIterator["RayRuntime"]:
        """`variables` go into every worker's environment."""
        async with cluster.reserve(bundles) as places:
            arguments = (setup, dict(variables), os.getcwd())
            posts = {
                bundle.name: _Post(cluster.ray, bundle, places[bundle.name], arguments) for bundle in bundles
            }
            runtime = cls(cluster, posts)
            try:
                await runtime._greet()
                yield runtime
            finally:
                await runtime._close()

    async def start(
        self, name: str, service: str, *args: Any, bundle: str = "", patient: bool = False
    ) -> Worker:
        while True:
            post = await self._ready(bundle, patient=patient)
            station, post.crowd = post.station, post.crowd + 1
            try:
                worker = Worker(name, await station.fork.remote(name), post.host, post.clock_lead)
                post.crowd += 1
                break
            except WorkerDied as error:  # which Ray wraps in one of its own
                raise WorkerDied(f"On {post.host}: {getattr(error, 'cause', error)}") from None
            except self._lost:
                post.renew(station)
            finally:
                post.crowd -= 1
        worker.connection_made(_Pipe(station, worker, self._lost))
        self.workers.append(worker)
        self._homes[worker] = post, station
        worker.tell(START, service, *args)
        return worker

    async def stop(self, worker: Worker) -> None:
        worker.give_up(WorkerDied(f"The {worker.name} was shut down."))
        if worker in self._homes:
            post, station = self._homes.pop(worker)
            self.workers.remove(worker)
            post.crowd -= 1
            try:
                await asyncio.wait_for(station.stop.remote(worker.pid), ANSWER_SECONDS)
            except (TimeoutError, self._lost):
                post.renew(station)

    async def stacks(self) -> dict[str, str]:
        answers = await self._ask_all("stacks")
        return {
            name: text for each in answers.values() if isinstance(each, dict) for name, text in each.items()
        }

    async def free_address(self, bundle: str) -> Address:
        while True:
            post = await self._ready(bundle)
            try:
                return post.host, await (station := post.station).free_port.remote(post.host)
            except self._lost:
                post.renew(station)

    async def check_shared(self, folder: Path, what: str, *, is_written: bool) -> None:
        with ExitStack() as cleanup:
            if is_written:  # a folder of the same name on each node would pass any test but this
                nearest = next(each for each in (folder, *folder.parents) if each.is_dir())
                files = [Path(cleanup.enter_context(tempfile.NamedTemporaryFile(dir=nearest)).name)]
            else:
                files = [file for file in folder.iterdir() if file.exists()]
            answers = await self._ask_all("sees", files)
        # A mount that hangs gives no answer at all. An actor that is lost is another matter.
        if blind := sorted(
            {post.host for post, sees in answers.items() if not sees or isinstance(sees, TimeoutError)}
        ):
            raise InputError(
                f"{what}: {folder} can't be seen from {', '.join(blind)}. "
                "Put it on storage that every node mounts at the same path."
            )

    async def _ask_all(self, method: str, *args: Any) -> dict[_Post, Any]:
        calls = {
            post: getattr(post.station, method).remote(*args) for post in self._posts.values() if post.is_open
        }
        limited = (asyncio.wait_for(each, ANSWER_SECONDS) for each in calls.values())
        return dict(zip(calls, await asyncio.gather(*limited, return_exceptions=True), strict=True))

    async def _greet(self) -> None:
        try:
            async with asyncio.timeout(OPENING_SECONDS):
                await asyncio.gather(*(post.opening for post in self._posts.values()))
        except (TimeoutError, self._lost) as error:
            reason = (str(error).strip() or f"none came up in {OPENING_SECONDS:g} s").splitlines()[-1]
            raise InputError(f"An actor could not start on the cluster ({reason}). {SAME_CODE}") from None

    async def _ready(self, bundle: str, *, patient: bool = False) -> _Post:
        """That seat's post, or of all that are open the one with the fewest workers."""
        posts = [self._posts[bundle]] if bundle else list(self._posts.values())
        self.waiting_for_room += not patient
        try:
            async with asyncio.timeout(None if patient else self._patience + ANSWER_SECONDS):
                while not (ready := [post for post in posts if post.is_open]):
                    await asyncio.wait([post.opening for post in posts], return_when=asyncio.FIRST_COMPLETED)
                    for post in posts:
                        if post.opening.done() and (error := post.opening.exception()):
                            if not isinstance(error, self._lost):
                                raise error
                            post.renew(post.station)
                return min(ready, key=lambda post: post.crowd)
        except TimeoutError:
            raise RunError(
                f"The {posts[0].bundle.name} has lost its node, and the cluster has no room for it. "
                "Add a node and resume the run. cluster.wait says how long a run waits for one."
            ) from None
        finally:
            self.waiting_for_room -= not patient

    async def _close(self) -> None:
        try:
            for worker in self.workers:
                worker.give_up(WorkerDied(f"The {worker.name} was shut down."))
            await self._ask_all("close")
        finally:
            for post in self._posts.values():
                post.dismiss()
