"""The controller's side of the gateway: takes an agent's requests from its worker, and sends responses."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any

from freewheel.envs.runtime.session import Session
from freewheel.gateway.request import ChatRequest, ChatResponse, RequestError

MAX_TURNS_EXCEEDED = "max_turns_exceeded"


def max_turns_error(limit: int) -> RequestError:
    return RequestError(f"The episode has had its {limit} turns (max_turns).", MAX_TURNS_EXCEEDED)


async def serve_agent(
    session: Session, respond: Callable[[ChatRequest], Awaitable[ChatResponse]]
) -> set[int]:
    """Serve its requests side by side until it ends. Returns the numbers of those whose responses it got."""

    async def serve(request: ChatRequest) -> None:
        try:
            response: ChatResponse | RequestError = await respond(request)
        except RequestError as error:
            response = error
        await session.send_response(request.number, response)

    latest: dict[int, ChatRequest] = defaultdict(lambda: ChatRequest(0, [], []))
    polling = asyncio.ensure_future(session.poll_agent())
    pending: set[asyncio.Future[Any]] = {polling}
    try:
        while True:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            errors = [task.exception() for task in done]  # all are read, or asyncio would log the others
            for error in filter(None, errors):
                raise error
            if polling not in done:
                continue
            update = polling.result()
            if update.delivered is not None:
                return update.delivered
            for request in update.requests:
                whole = request.with_history(latest[request.conversation])
                latest[request.conversation] = whole
                pending.add(asyncio.ensure_future(serve(whole)))
            polling = asyncio.ensure_future(session.poll_agent())
            pending.add(polling)
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
