"""An inference server as an Engine. It knows each token's version because no request spans a sync."""

import asyncio
import math
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from freewheel.engines.cost_model import CostModel
from freewheel.engines.protocol import Completion, Request
from freewheel.engines.servers.api import ServerApi
from freewheel.errors import RunError
from freewheel.records import BroadcastInit, Snapshot

Answer = TypeVar("Answer")
ABORT_AGAIN_SECONDS = 0.1


class ServerEngine:
    def __init__(self, api: ServerApi) -> None:
        self._api = api
        self._broadcast_init: BroadcastInit | None = None
        self._version, self._revision = 0, -1
        self._open: dict[str, asyncio.Future[object]] = {}
        self.changing = asyncio.Lock()
        """Held while it syncs, falls asleep or wakes. Requests that come meanwhile wait."""
        self.change_count = 0
        self._is_asleep = False
        self._crowd_seconds, self._crowd_at = 0.0, time.monotonic()
        self.cost_model = CostModel()

    @property
    def is_generating(self) -> bool:
        return bool(self._open)

    @property
    def is_changing(self) -> bool:
        return self.changing.locked()

    async def start(self) -> None:
        await self._api.begin()
        await self._api.set_version(str(self._version))

    async def generate(self, request: Request) -> Completion:
        started, crowd = time.monotonic(), self._crowd()
        (completion, used), version = await self._ask(partial(self._api.sample, request=request))
        if used - {str(version)}:
            raise RunError(
                f"It sampled with version {min(used - {str(version)})}, and should hold {version}."
            )
        if not all(map(math.isfinite, completion.logprobs)) or min(completion.logprobs, default=0) <= -9999:
            raise RunError("It gave a token a log-probability that is not a number.")
        if not self._is_whole(request, completion):
            if completion.finish == "abort":  # an abort may leave the extras out, and then it is done again
                return Completion()
            raise RunError("It left out the routes or the supports of the tokens that it sampled.")
        completion.versions = [version] * (count := len(completion.tokens))
        seconds = time.monotonic() - started
        self.cost_model.add(count, count * (self._crowd() - crowd) / seconds, 0, seconds)
        return completion

    async def score(self, tokens: Sequence[int], count: int, temperature: float) -> list[float]:
        async def logprob(place: int) -> float:
            ask = partial(
                self._api.logprob, prompt=tokens[:place], token=tokens[place], temperature=temperature
            )
            while (found := (await self._ask(ask))[0]) is None:
                pass
            return found

        first, *rest = range(len(tokens) - count, len(tokens))
        return [await logprob(first), *await asyncio.gather(*map(logprob, rest))]  # the first fills the cache

    async def join_broadcast(self, broadcast_init: BroadcastInit) -> None:
        async with self.changing:
            await self._api.join(broadcast_init)
            self._broadcast_init = broadcast_init

    async def load(self, snapshot: Snapshot) -> None:
        api = self._api
        async with self.changing:
            await self._drain()
            if self._is_asleep:
                await api.wake()
                self._is_asleep = False
            if snapshot.revision != self._revision:
                await self._take_weights(snapshot)
            await api.set_version(str(snapshot.version))
            if (found := await api.version()) != str(snapshot.version):
                raise RunError(f"After a sync it reports version {found}, not {snapshot.version}.")
            self._version, self._revision = snapshot.version, snapshot.revision

    async def sleep(self) -> None:
        """Running requests return as in a sync. The next `load` wakes it."""
        async with self.changing:
            if not self._is_asleep:
                await self._drain()
                await self._api.sleep()
                self._is_asleep = True

    async def _take_weights(self, snapshot: Snapshot) -> None:
        api = self._api
        if api.requirements.lora:
            # The cache is kept by the adapter's name, so a new name needs no pause.
            old, api.adapter = api.adapter, f"freewheel-{os.urandom(6).hex()}"
            if old:
                await api.unload_adapter(old)
            await api.load_adapter(api.adapter, snapshot.path)
            return
        await api.pause()
        if snapshot.transport == "broadcast":
            assert self._broadcast_init is not None
            await api.receive(self._broadcast_init)
        else:
            await api.load_folder(snapshot.path)
        await api.resume()

    async def _ask(self, send: Callable[[str], Awaitable[Answer]]) -> tuple[Answer, int]:
        """The answer, and the version that it was asked of."""
        async with self.changing:
            id, version = f"freewheel-{os.urandom(8).hex()}", self._version
            self._crowd()
            self._open[id] = over = asyncio.get_running_loop().create_future()
        try:
            return await send(id), version
        except asyncio.CancelledError:
            await self._api.abort(id)
            raise
        finally:
            self._crowd()
            del self._open[id]
            over.set_result(None)

    async def _drain(self) -> None:
        """A pause would not do: a request still on its way would wait, and then run on the new weights."""
        self.change_count += 1
        while self._open:
            answers = list(self._open.values())
            await self._api.abort_all()
            await asyncio.wait(answers, timeout=ABORT_AGAIN_SECONDS)

    def _is_whole(self, request: Request, completion: Completion) -> bool:
        requirements, count = self._api.requirements, len(completion.tokens)
        if count and requirements.experts and request.routes_from is not None:
            positions = len(request.prompt) + count - 1 - request.routes_from
            if len(completion.routes) != positions * requirements.experts.row_bytes:
                return False
        return not (requirements.supports and request.top_k) or len(completion.supports) == count

    def _crowd(self) -> float:
        """The number of running requests, summed over time."""
        before, self._crowd_at = self._crowd_at, time.monotonic()
        running = min(len(self._open), self._api.requirements.settings.max_running)
        self._crowd_seconds += running * (self._crowd_at - before)
        return self._crowd_seconds
