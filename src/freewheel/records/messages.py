"""An episode's conversation: its messages, its tool calls, and the edits of its context."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypedDict

Message: TypeAlias = dict[str, Any]
"""A chat message in OpenAI's format."""


def is_trained_turn(message: Message) -> bool:
    """An assistant message with `"weight": 0` is context, as in OpenAI's fine-tuning files."""
    return bool(message["role"] == "assistant" and message.get("weight", 1))


@dataclass
class ToolCall:
    """A call that the model made, and what came of it."""

    name: str
    arguments: dict[str, Any]
    result: str = ""
    valid: bool = True
    """False if the call could not be parsed, named no tool or had the wrong arguments."""
    error: bool = False
    """True if the result is an error message: the call was not valid, or the tool raised `ToolError`."""
    seconds: float = 0.0
    retries: int = 0
    fault: Literal["timeout", "crash"] | None = None
    """Set if the call failed its episode."""


@dataclass(frozen=True)
class AddedTool:
    """A tool that `Env.add_tool` offered in one episode."""

    schema: dict[str, Any]
    turn: int
    """The index of the first assistant turn that could call it."""

    @property
    def name(self) -> str:
        return str(self.schema["function"]["name"])


class ContextPiece(TypedDict, total=False):
    """A run of a context's messages. `context/edits.py` explains the keys."""

    kept: list[int]
    history: list[int]
    message: Message
    around: list[int]


class ContextEdit(TypedDict):
    """A context that did more than grow since the turn before."""

    before: int
    """The index in the episode's messages of the turn that saw it."""
    pieces: list[ContextPiece]
