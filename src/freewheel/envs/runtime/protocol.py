"""What a `Session` can ask of one episode's environment, and what comes back. It is all plain data."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Concatenate, Generic, Literal, ParamSpec, Protocol, TypeAlias, TypeVar

from freewheel.envs.runtime.faults import EnvFault
from freewheel.envs.tools import Tool
from freewheel.gateway.request import ChatRequest, ChatResponse, RequestError
from freewheel.records import Episode, Message, ProposedTask, Task

Params = ParamSpec("Params")
Value = TypeVar("Value")
RewardParts: TypeAlias = list[tuple[str, float]]
ToolResult: TypeAlias = tuple[str, Literal["ok", "tool_error", "invalid"]]
"""The text for the model, and whether the tool returned, raised `ToolError` or got wrong arguments."""


@dataclass
class EnvResult(Generic[Value]):
    """A request's value or its fault, with what the environment noted meanwhile, which counts either way."""

    value: Value | None = None
    fault: EnvFault | None = None
    finished: bool = False
    finishes_after_turn: bool = False
    new_tools: list[Tool] = field(default_factory=list)
    credits: RewardParts = field(default_factory=list)
    touched: list[str] = field(default_factory=list)
    proposed_tasks: list[ProposedTask] = field(default_factory=list)
    info: dict[str, Any] | None = None
    """Sent only when the episode may be over, since it can be large."""


@dataclass
class AgentUpdate:
    """What an agent has done since it was last polled: it has made requests, or it has ended."""

    requests: list[ChatRequest]
    delivered: set[int] | None = None
    """Once it has ended, the numbers of the requests whose responses it got."""


class Instance(Protocol):
    """One episode's environment. `EnvInstance` implements it, in whichever process that lives."""

    async def reset(self, task: Task) -> EnvResult[list[Message]]: ...

    async def restore(self, info: dict[str, Any], touched: list[str]) -> EnvResult[None]:
        """In place of `reset`, for an episode that is only scored again."""

    async def respond(self, text: str) -> EnvResult[list[Message]]: ...

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> EnvResult[ToolResult]: ...

    async def demonstrate(self, task: Task, last_result: Any) -> EnvResult[str | None]:
        """The text of the next scripted turn, or None after the last."""

    async def set_attempts(self, attempts: list[dict[str, Any]]) -> EnvResult[None]: ...

    async def reward(self, episode: Episode) -> EnvResult[RewardParts]: ...

    async def audit(self, episode: Episode) -> EnvResult[float]: ...


class RunningAgent(Instance, Protocol):
    """The instance of an outside agent, which also passes on the agent's requests to the model."""

    async def poll_agent(self) -> EnvResult[AgentUpdate]:
        """Waits until the agent makes a request or ends."""

    async def send_response(self, number: int, response: ChatResponse | RequestError) -> EnvResult[None]: ...


Request: TypeAlias = Callable[Concatenate[RunningAgent, Params], Awaitable[EnvResult[Value]]]
"""A method of the two protocols above, such as `Instance.reset`."""


class Link(Protocol):
    """The way to one instance, so that a `Session` need not know whether it is here or in a worker."""

    def call(
        self, method: Request[Params, Value], /, *args: Params.args, **kwargs: Params.kwargs
    ) -> Awaitable[EnvResult[Value]]: ...

    async def interrupt(self) -> bool:
        """End the request that has just timed out. Returns whether it stopped."""

    async def close(self, seconds: float) -> EnvResult[None]:
        """A request that is still running has `seconds` left before it counts as stuck."""
