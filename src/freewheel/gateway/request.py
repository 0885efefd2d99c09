"""The one request, response and error that every wire protocol is translated to and from."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from freewheel.records import Message

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"


@dataclass(frozen=True)
class Sampling:
    """How a request wants its tokens drawn. None leaves a setting to the server."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    """0 is no limit."""
    seed: int | None = None


@dataclass(frozen=True)
class ChatRequest:
    """An agent's request for one assistant turn. Two are equal if they ask for the same thing."""

    number: int = field(compare=False)
    """Counts the episode's requests, in the order in which they came."""
    messages: list[Message]
    tools: list[dict[str, Any]]
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    seed: str = ""
    """The seed changes no sample, but tells a request for a second sample from a retry."""
    shared_messages: int = field(default=0, compare=False)
    """How many first messages it shares with its conversation's previous request. It travels without them."""
    max_tool_calls: int | None = None
    conversation: int = field(default=0, compare=False)
    """A small number that it has in common with the earlier request that it is most like."""
    repeats_tools: bool = field(default=False, compare=False)
    """Whether its tools are those of that request, in which case it travels without them."""
    sampling: Sampling | None = None
    """None in training, where the recipe decides."""

    def with_history(self, previous: "ChatRequest") -> "ChatRequest":
        """The request with what it shares with its conversation's previous request put back."""
        messages = previous.messages[: self.shared_messages] + self.messages
        return replace(self, messages=messages, tools=previous.tools if self.repeats_tools else self.tools)

    def limited_to(self, max_tokens: int) -> "ChatRequest":
        return replace(self, max_tokens=min(max_tokens, self.max_tokens or max_tokens))


@dataclass(frozen=True)
class ChatResponse:
    """The policy's turn, as the agent gets it."""

    message: Message
    is_truncated: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int | None = None
    """How many of the prompt's tokens did not have to be computed, if that is known."""
    prompt_ids: Sequence[int] = ()
    sampled_ids: Sequence[int] = ()


@dataclass(eq=False)
class RequestError(Exception):
    """The request is refused. The agent is told why, and its episode goes on."""

    message: str
    code: str = "invalid_request"
    status: int = 400
    param: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RequestError, (self.message, self.code, self.status, self.param)

    def copy(self) -> "RequestError":
        """Raise a copy of a shared error, since one that is raised over and over gathers every frame."""
        return replace(self)
