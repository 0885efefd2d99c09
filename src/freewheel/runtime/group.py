"""Workers that are called together and fail together."""

import asyncio
from collections.abc import Sequence
from typing import Generic

from freewheel.runtime.service import Api_co, Method, Params, Result
from freewheel.runtime.worker import Client


class ClientGroup(Generic[Api_co]):
    """The ranks of one collective group. When one dies the rest would wait for ever, so they all fail."""

    def __init__(self, ranks: Sequence[Client[Api_co]]) -> None:
        self.ranks = ranks
        self.death = ranks[0].death
        """Resolves to the error of the first rank that was lost."""
        for rank in ranks:
            rank.death.add_done_callback(lambda death: self.fail(death.result()))

    @property
    def is_dead(self) -> bool:
        return any(rank.is_dead for rank in self.ranks)

    def call(
        self, method: Method[Api_co, Params, Result], /, *args: Params.args, **kwargs: Params.kwargs
    ) -> asyncio.Future[list[Result]]:
        """Resolves to every rank's result."""
        return asyncio.gather(*(rank.call(method, *args, **kwargs) for rank in self.ranks))

    def tell(
        self, method: Method[Api_co, Params, Result], /, *args: Params.args, **kwargs: Params.kwargs
    ) -> None:
        for rank in self.ranks:
            rank.tell(method, *args, **kwargs)

    async def ping(self) -> None:
        await asyncio.gather(*(rank.ping() for rank in self.ranks))

    def fail(self, error: Exception) -> None:
        for rank in self.ranks:
            rank.fail(error)
