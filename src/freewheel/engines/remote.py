"""An engine that runs in a worker process: its calls, and the `Engine` that the router sees."""

import asyncio
import itertools
from array import array
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from typing import Protocol

from freewheel.common_prefix import common_prefix_length
from freewheel.engines.held_prompts import Continuation
from freewheel.engines.protocol import Completion, EngineLost, Request
from freewheel.image import Image
from freewheel.records import Snapshot
from freewheel.runtime.service import Result
from freewheel.runtime.worker import Client, WorkerDied

FORGET_SECONDS = 1.0
"""Ended conversations are reported together, since each call takes a turn of the worker's loop."""
# One count for all, since a worker outlives the `WorkerEngine` of an evaluation or of one colocation.
_CONVERSATION_IDS = itertools.count()


class GenerationApi(Protocol):
    """The calls of any worker that samples: an engine, or a trainer's rank while it is colocated."""

    async def generate(
        self, request_id: int, request: Request, continuation: Continuation | None = None
    ) -> Completion: ...

    async def forget(self, conversations: list[int]) -> None:
        """Drop the prompts that are held for these conversations."""

    async def score(
        self,
        request_id: int,
        tokens: Sequence[int],
        count: int,
        temperature: float,
        images: Sequence[Image] = (),
    ) -> list[float]:
        """The log-probabilities of the last `count` tokens."""

    async def cancel(self, request_id: int) -> None: ...

    async def load(self, snapshot: Snapshot) -> None:
        """Switch weights. Running requests return at once with what they have, as `abort`."""


class WorkerEngine:
    """Makes a worker an `Engine`: it passes cancellations on, and turns its death into `EngineLost`."""

    def __init__(self, worker: Client[GenerationApi]) -> None:
        self.worker = worker
        self._request_ids = itertools.count()
        self._ended_conversations: list[int] = []

    @property
    def is_lost(self) -> bool:
        return self.worker.is_dead

    async def generate(self, request: Request) -> Completion:
        request_id = next(self._request_ids)
        request, continuation = self._without_held_tokens(request)
        try:
            return await _unless_lost(
                self.worker.call(GenerationApi.generate, request_id, request, continuation)
            )
        except asyncio.CancelledError:
            self.worker.tell(GenerationApi.cancel, request_id)
            raise

    async def score(
        self, tokens: Sequence[int], count: int, temperature: float, images: Sequence[Image] = ()
    ) -> list[float]:
        request_id = next(self._request_ids)
        return await _unless_lost(
            self.worker.call(GenerationApi.score, request_id, tokens, count, temperature, images)
        )

    async def load(self, snapshot: Snapshot) -> None:
        await _unless_lost(self.worker.call(GenerationApi.load, snapshot))

    def forget(self, conversation: int) -> None:
        if not self._ended_conversations:
            asyncio.get_running_loop().call_later(FORGET_SECONDS, self._report_ended)
        self._ended_conversations.append(conversation)

    def _report_ended(self) -> None:
        self.worker.tell(GenerationApi.forget, self._ended_conversations)
        self._ended_conversations = []

    def _without_held_tokens(self, request: Request) -> tuple[Request, Continuation | None]:
        """The result must be sent before anything is awaited, since the next request builds on it."""
        conversation = request.conversation
        if conversation is None:
            return request, None
        if conversation.holder is not self:
            conversation.close()
            conversation.holder = self
            conversation.id = next(_CONVERSATION_IDS)
            conversation.images = set()
        prompt = array("i", request.prompt)
        shared = common_prefix_length(conversation.prompt, prompt)
        conversation.prompt = prompt
        new_images = [image for image in request.images if image not in conversation.images]
        conversation.images.update(new_images)
        rest = replace(request, prompt=prompt[shared:], conversation=None, images=new_images)
        return rest, Continuation(conversation.id, shared)


async def _unless_lost(reply: Awaitable[Result]) -> Result:
    try:
        return await reply
    except WorkerDied as death:
        raise EngineLost(str(death)) from None
