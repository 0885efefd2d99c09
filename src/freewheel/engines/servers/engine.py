"""An inference server as an Engine. It knows each token's version because no request spans a sync."""

import asyncio
import math
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Literal, TypeVar

from freewheel.engines.cost_model import CostModel
from freewheel.engines.protocol import Completion, Request
from freewheel.engines.servers.api import ServerApi, routed_positions
from freewheel.engines.servers.verification import SyncVerifier
from freewheel.errors import RunError
from freewheel.image import Image
from freewheel.records import BroadcastInit, Snapshot

Result = TypeVar("Result")
ABORT_AGAIN_SECONDS = 0.1
LOGPROB_FLOOR = -9999
"""vLLM sends this in place of a log-probability that JSON can't hold."""


class _Asleep(Exception):
    """SGLang would hold a request until it woke, out of reach of an abort, and so block its own waking."""


class ServerEngine:
    """What is the same for every server: keeping requests and syncs apart, and checking what comes back."""

    def __init__(self, api: ServerApi) -> None:
        self._api = api
        self._verifier = SyncVerifier(api, self._use_adapter)
        self._broadcast_init: BroadcastInit | None = None
        self._version = 0
        self._revision = -1
        self._in_flight: dict[str, asyncio.Future[None]] = {}
        self._change_lock = asyncio.Lock()
        """Held while it syncs, falls asleep or wakes. Requests that come meanwhile wait."""
        self.change_count = 0
        self._is_asleep = False
        self._sampled = 0
        self._sampled_when_asked = 0
        self._request_seconds = 0.0
        self._request_seconds_updated = time.monotonic()
        self.cost_model = CostModel()

    @property
    def is_generating(self) -> bool:
        return bool(self._in_flight)

    @property
    def is_changing(self) -> bool:
        return self._change_lock.locked()

    async def start(self) -> None:
        await self._api.prepare()
        await self._verifier.start()
        await self._api.set_version(str(self._version))

    async def progress(self) -> object:
        """A value that changes while the server computes.

        The server is asked only if no tokens have come, since SGLang's answer holds up a sync for a second.
        """
        if self._sampled == self._sampled_when_asked:
            return await self._api.progress()
        self._sampled_when_asked = self._sampled
        return self._sampled

    async def generate(self, request: Request) -> Completion:
        started = time.monotonic()
        request_seconds_before = self._update_request_seconds()
        try:
            reply, version = await self._send(partial(self._api.sample, request=request))
        except _Asleep:
            return Completion()
        completion, reported_versions = reply
        wrong_versions = reported_versions - {str(version)}
        if wrong_versions:
            raise RunError(f"It sampled with version {min(wrong_versions)}, and should hold {version}.")
        if not all(math.isfinite(logprob) and logprob > LOGPROB_FLOOR for logprob in completion.logprobs):
            raise RunError("It gave a token a log-probability that is not a number.")
        if not self._has_routes_and_supports(request, completion):
            if completion.finish == "abort":  # an abort may leave them out, so the router samples again
                return Completion()
            raise RunError("It left out the routes or the supports of the tokens that it sampled.")
        count = len(completion.tokens)
        if not count and completion.finish != "abort":
            raise RunError(
                f"It sampled nothing after a prompt of {len(request.prompt)} tokens. "
                "If its KV cache is too small for that, raise its memory_share."
            )
        self._sampled += count
        completion.finish = _finish(request, completion.tokens)
        completion.versions = [version] * count
        seconds = time.monotonic() - started
        mean_batch_size = (self._update_request_seconds() - request_seconds_before) / seconds
        self.cost_model.add(count, count * mean_batch_size, 0, seconds)
        return completion

    async def score(
        self, tokens: Sequence[int], count: int, temperature: float, images: Sequence[Image] = ()
    ) -> list[float]:
        """Empty if the server is asleep before all are scored."""

        async def logprob_at(position: int) -> float:
            call = partial(
                self._api.logprob, prompt=tokens[:position], token=tokens[position], temperature=temperature
            )
            while True:
                logprob, _ = await self._send(call)
                if logprob is not None:  # else a sync aborted it
                    return logprob

        first_position, *later_positions = range(len(tokens) - count, len(tokens))
        try:
            first = await logprob_at(first_position)  # alone, to fill the prefix cache for the others
            later = await asyncio.gather(*map(logprob_at, later_positions))
        except _Asleep:
            return []
        return [first, *later]

    async def join_broadcast(self, broadcast_init: BroadcastInit) -> None:
        async with self._change_lock:
            await self._api.join_broadcast(broadcast_init)
            self._broadcast_init = broadcast_init

    async def load(self, snapshot: Snapshot) -> None:
        api = self._api
        async with self._change_lock:
            await self._drain()
            if self._is_asleep:
                await api.wake()
                self._is_asleep = False
            if snapshot.revision != self._revision:
                await self._verifier.before_load(snapshot)
                await self._load_weights(snapshot)
                await self._verifier.after_load(snapshot)
            await api.set_version(str(snapshot.version))
            reported = await api.version()
            if reported != str(snapshot.version):
                raise RunError(f"After a sync it reports version {reported}, not {snapshot.version}.")
            self._version = snapshot.version
            self._revision = snapshot.revision

    async def sleep(self) -> None:
        """Running requests return as in a sync. The next `load` wakes it."""
        async with self._change_lock:
            if not self._is_asleep:
                await self._drain()
                await self._api.sleep()
                self._is_asleep = True

    async def _load_weights(self, snapshot: Snapshot) -> None:
        api = self._api
        if api.requirements.lora:
            await self._use_adapter(snapshot.path)
            return
        await api.pause()
        if snapshot.transport == "broadcast":
            assert self._broadcast_init is not None
            await api.receive_broadcast(self._broadcast_init)
        else:
            await api.load_folder(snapshot.path)
        await api.resume()

    async def _use_adapter(self, folder: str) -> None:
        """The cache is kept by the adapter's name, so a new name needs no pause."""
        api = self._api
        old_adapter = api.adapter
        api.adapter = f"freewheel-{os.urandom(6).hex()}"
        if old_adapter:
            await api.unload_adapter(old_adapter)
        await api.load_adapter(api.adapter, folder)

    async def _send(self, call: Callable[[str], Awaitable[Result]]) -> tuple[Result, int]:
        """Make `call` with a new request id. Returns its result, and the version that the server held."""
        async with self._change_lock:
            if self._is_asleep:
                raise _Asleep
            request_id = f"freewheel-{os.urandom(8).hex()}"
            version = self._version
            self._update_request_seconds()
            finished = asyncio.get_running_loop().create_future()
            self._in_flight[request_id] = finished
        try:
            return await call(request_id), version
        except asyncio.CancelledError:
            await self._api.abort(request_id)
            raise
        finally:
            self._update_request_seconds()
            del self._in_flight[request_id]
            finished.set_result(None)

    async def _drain(self) -> None:
        """Abort requests until none is left.

        A pause would not do: a request still on its way would wait, and then run on the new weights.
        """
        self.change_count += 1
        while self._in_flight:
            pending = list(self._in_flight.values())
            await self._api.abort_all()
            await asyncio.wait(pending, timeout=ABORT_AGAIN_SECONDS)

    def _has_routes_and_supports(self, request: Request, completion: Completion) -> bool:
        """Whether it has all of those that the request asked for."""
        requirements = self._api.requirements
        count = len(completion.tokens)
        if requirements.experts and routed_positions(request, count) and not completion.routes:
            return False
        if requirements.supports and request.top_k:
            return len(completion.supports) == count
        return True

    def _update_request_seconds(self) -> float:
        """The number of running requests, summed over time. A server doesn't report its batch size."""
        now = time.monotonic()
        running = min(len(self._in_flight), self._api.requirements.settings.max_running)
        self._request_seconds += running * (now - self._request_seconds_updated)
        self._request_seconds_updated = now
        return self._request_seconds


def _finish(request: Request, tokens: list[int]) -> Literal["stop", "length", "abort"]:
    """The tokens decide, and after an abort the router goes on. SGLang's own word can't be trusted.

    It decodes an aborted request once more, and reports the abort even if that ended the turn. It also stops
    at tokens that the request doesn't name, and shortens a budget that its cache can't hold.
    """
    if tokens and tokens[-1] in request.stop_tokens:
        return "stop"
    return "length" if len(tokens) >= request.max_tokens else "abort"
