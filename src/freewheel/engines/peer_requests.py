"""An engine's end of its connection from one rollout worker."""

import itertools

from freewheel.engines.held_prompts import Continuation
from freewheel.engines.protocol import Completion, Request
from freewheel.engines.remote import GenerationApi

_PEER_NUMBERS = itertools.count(1)
_ID_BITS = 48


class PeerRequests:
    """Keeps the worker's ids apart from those of others, and frees what it leaves behind when it goes."""

    def __init__(self, engine: GenerationApi) -> None:
        self._engine = engine
        self._first_id = next(_PEER_NUMBERS) << _ID_BITS
        self._running: set[int] = set()
        self._conversations: set[int] = set()

    async def generate(
        self, request_id: int, request: Request, continuation: Continuation | None = None
    ) -> Completion:
        if continuation:
            self._conversations.add(continuation.conversation)
            continuation = Continuation(self._first_id + continuation.conversation, continuation.shared)
        self._running.add(request_id)
        try:
            return await self._engine.generate(self._first_id + request_id, request, continuation)
        finally:
            self._running.remove(request_id)

    async def forget(self, conversations: list[int]) -> None:
        self._conversations.difference_update(conversations)
        await self._engine.forget([self._first_id + conversation for conversation in conversations])

    async def cancel(self, request_id: int) -> None:
        await self._engine.cancel(self._first_id + request_id)

    async def close(self) -> None:
        for request_id in list(self._running):
            await self.cancel(request_id)
        await self.forget(list(self._conversations))
