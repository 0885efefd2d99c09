"""An environment class whose `setup` has been entered in this process."""

import copy
import inspect
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from freewheel.config.sections.rollout import JudgeSettings, PlaySettings
from freewheel.config.sharing import secrets_of
from freewheel.envs.env import Env
from freewheel.envs.loading import describe_fault
from freewheel.envs.mcp import McpServers
from freewheel.envs.tools import MethodTool, find_tools
from freewheel.errors import InputError
from freewheel.redaction import KNOWN
from freewheel.terminal import printable

if TYPE_CHECKING:
    from freewheel.rewards.judge import Judge


@dataclass(frozen=True)
class PreparedEnv:
    """What all the instances of an environment in one process share."""

    env: type[Env]
    tools: dict[str, MethodTool]
    settings: PlaySettings
    shared: Any
    mcp: McpServers
    judge: "Judge | None"
    audit_judge: "Judge | None"


@asynccontextmanager
async def prepare(env: type[Env], settings: PlaySettings) -> AsyncIterator[PreparedEnv]:
    # `setup` is never told of the run's errors, so it can neither swallow one nor skip its clean-up.
    KNOWN.add(secrets_of({"source": [settings.model_dump()]}))  # a worker has loaded no recipe
    entered = AsyncExitStack()
    try:
        judge = _open_judge(entered, settings.reward.judge)
        audit_judge = _open_judge(entered, settings.reward.audit_judge)
        tools = find_tools(env)
        mcp = McpServers(settings.mcp)
        entered.push_async_callback(mcp.close)
        await mcp.discover(taken=list(tools))
        try:
            shared = await _enter(entered, _setup(env, settings))
        except Exception as error:
            raise InputError(f"{env.__name__}.setup failed: {describe_fault(error)}") from None
        yield PreparedEnv(env, tools, settings, shared, mcp, judge, audit_judge)
    finally:
        try:
            await entered.aclose()
        except Exception as error:
            message = f"{env.__name__}.setup failed on leaving: {describe_fault(error)}"
            logging.getLogger("freewheel").warning(printable(message))


def _setup(env: type[Env], settings: PlaySettings) -> Any:
    if not settings.agent:
        return env.setup(copy.deepcopy(settings.options))
    from freewheel.gateway.server import serve_gateway  # its server is slow to import

    return serve_gateway(settings.gateway_host, settings.gateway_ignores)


def _open_judge(stack: AsyncExitStack, settings: JudgeSettings | None) -> "Judge | None":
    if settings is None:
        return None
    from freewheel.rewards.judge import Judge  # its HTTP client is slow to import

    judge = Judge(settings)
    stack.push_async_callback(judge.close)
    return judge


async def _enter(stack: AsyncExitStack, manager: Any) -> Any:
    """A generator or a context manager, plain or `async`."""
    if inspect.isawaitable(manager):
        manager = await manager
    if inspect.isgenerator(manager):
        return stack.enter_context(contextmanager(lambda: manager)())
    if inspect.isasyncgen(manager):
        return await stack.enter_async_context(asynccontextmanager(lambda: manager)())
    if hasattr(manager, "__aenter__"):
        return await stack.enter_async_context(manager)
    return stack.enter_context(manager)
