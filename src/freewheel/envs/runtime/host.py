"""Where an environment's episodes run, in workers or in this process, and how one survives a lost worker."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from freewheel.config.sections.rollout import PlaySettings
from freewheel.envs.continuation import rebuilding_of
from freewheel.envs.env import Env
from freewheel.envs.loading import overrides
from freewheel.envs.queries import OnQuery, Query, QueryResult
from freewheel.envs.runtime.agent_instance import make_instance
from freewheel.envs.runtime.clocks import EpisodeClock
from freewheel.envs.runtime.faults import EnvFault
from freewheel.envs.runtime.handler import RequestHandler
from freewheel.envs.runtime.instance import EnvInstance
from freewheel.envs.runtime.pool import SETUP, WorkerPool
from freewheel.envs.runtime.prepared import PreparedEnv, prepare
from freewheel.envs.runtime.protocol import EnvResult, Interruption, Link, Params, Request, Value
from freewheel.envs.runtime.session import Session
from freewheel.envs.runtime.throttle import Throttle
from freewheel.envs.runtime.worker_link import ISOLATING_SUSPICION, WorkerLost
from freewheel.envs.source_files import find_sources
from freewheel.envs.tools import Tool, find_tools
from freewheel.runtime.local import on_this_machine
from freewheel.runtime.logs import WorkerLogs
from freewheel.runtime.protocol import OpenRuntime, ResourceBundle

Result = TypeVar("Result")


class EnvHost:
    """Owns an environment's workers, tools and limits, which all its episodes share.

    Making one starts nothing. Episodes can be played inside `async with host.running()`.
    """

    def __init__(self, env: type[Env], settings: PlaySettings) -> None:
        self.env = env
        self.settings = settings
        self.tools: dict[str, Tool] = {**find_tools(env)}
        """The environment's tools. Those of MCP servers are added once the host is running."""
        self.agent_tools: dict[str, None] = {}
        """The names of those that an agent has offered the model so far."""
        self.rebuilding = None if settings.agent else rebuilding_of(env)
        """How an episode can go on in a new instance. The check before training unsets one that fails."""
        self.sources = find_sources(env)
        self.pool: WorkerPool | _InProcess
        self.new_session: Callable[..., Session] = Session
        """`play` replaces it with a subclass that shows the episode."""
        self.logs: WorkerLogs | None = None
        """Where a run keeps its episodes' tracebacks."""
        self.on_session: list[Callable[[Session], None]] = []
        """Each is given every new session, to register handlers for its queries."""
        self.throttle = Throttle(settings.tool_concurrency, settings.tool_rate)
        self._loss_listeners: list[Callable[[str], None]] = []

    @property
    def tool_names(self) -> Collection[str]:
        """An agent's tools are learned from its requests, so for an agent this grows during a run."""
        return self.agent_tools if self.settings.agent else self.tools

    @asynccontextmanager
    async def running(self, open_runtime: OpenRuntime = on_this_machine) -> AsyncIterator["EnvHost"]:
        if not self.settings.tool_workers:
            async with prepare(self.env, self.settings) as prepared:
                self.pool = _InProcess(prepared)
                self.tools |= prepared.mcp.tools
                yield self
            return
        bundles = [
            ResourceBundle(f"worker {index} of {self.settings.name}")
            for index in range(self.settings.tool_workers)
        ]
        has_own_servers = not all(server.shared for server in self.settings.mcp)
        awaits_close = overrides(self.env, "close") or has_own_servers
        async with (
            open_runtime(SETUP, bundles) as runtime,
            WorkerPool(
                runtime,
                self.settings,
                self.sources,
                self._report_lost_worker,
                awaits_close=awaits_close,
            ) as pool,
        ):
            self.pool = pool
            self.tools |= await pool.mcp_tools()
            yield self

    def add_loss_listener(self, listener: Callable[[str], None]) -> None:
        """`listener` is given the cause whenever a worker is lost. A host starts before the run has a log."""
        self._loss_listeners.append(listener)

    def _report_lost_worker(self, cause: str) -> None:
        for listener in self._loss_listeners:
            listener(cause)

    async def stacks(self) -> dict[str, str]:
        return await self.pool.runtime.stacks() if isinstance(self.pool, WorkerPool) else {}

    async def play(self, work: Callable[[Session], Awaitable[Result]], seconds: float) -> Result:
        """Run `work` on a new instance, and on another whenever some other episode costs it its worker."""
        suspicion = 0
        try:
            async with asyncio.timeout(seconds) as timeout:
                clock = EpisodeClock(timeout, seconds)
                while True:
                    link = await self.pool.link(isolated=suspicion >= ISOLATING_SUSPICION)
                    session = self.new_session(
                        link, self.env, self.tools, self.settings, self.throttle, clock
                    )
                    for listener in self.on_session:
                        listener(session)
                    try:
                        async with session:
                            return await work(session)
                    except WorkerLost as lost:
                        suspicion += lost.suspicion
        except TimeoutError:
            if not timeout.expired():
                raise
            raise EnvFault(f"the episode took over {seconds:g} s (episode_timeout)", "time") from None


class _InProcess:
    """Stands in for the pool when `tools.workers` is 0."""

    def __init__(self, prepared: PreparedEnv) -> None:
        self._prepared = prepared

    async def link(self, *, isolated: bool) -> Link:
        return _InProcessLink(self._prepared)


class _InProcessLink(RequestHandler, Link):
    """The way to an instance in the controller's own process."""

    def __init__(self, prepared: PreparedEnv) -> None:
        self._own_instance = make_instance(prepared, lambda is_busy: None, self._pass_on_query)
        self._loop = asyncio.get_running_loop()
        self._on_query: OnQuery

    def _pass_on_query(self, number: int, query: Query[Any] | None) -> None:
        self._loop.call_soon_threadsafe(self._on_query, number, query)

    def listen(self, on_query: OnQuery) -> None:
        self._on_query = on_query

    def answer(self, result: QueryResult) -> None:
        self._own_instance.queries.receive(result)

    def _instance(self, episode_id: int) -> EnvInstance:
        return self._own_instance

    def call(
        self, method: Request[Params, Value], /, *args: Params.args, **kwargs: Params.kwargs
    ) -> Awaitable[EnvResult[Value]]:
        # As a worker's server does, since `method` is the protocol's declaration and has no body.
        handle = getattr(self, method.__name__)
        pending: Awaitable[EnvResult[Value]] = handle(0, *args, **kwargs)
        return pending

    async def interrupt(self) -> Interruption:
        self._own_instance.queries.cancel_all()
        caller = self._own_instance.caller
        # A thread can't be stopped, only left behind.
        return Interruption(await caller.wait_until_idle(0), caller.interrupted_stack)

    async def close(self, seconds: float) -> EnvResult[None]:
        return await self._own_instance.close()
