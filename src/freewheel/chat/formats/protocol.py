"""What `parse_reply` asks of a format for tool calls."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from freewheel.chat.formats.reasoning import THINK, ReasoningFormat
from freewheel.common_prefix import unfinished_start

Schemas: TypeAlias = Sequence[dict[str, Any]]
"""The JSON schemas of the tools on offer."""
Call: TypeAlias = tuple[str, dict[str, Any]]
"""A tool's name, and its arguments."""


class CallFormat(Protocol):
    """Reads one family's tool calls from a turn's text. Writing them is left to the chat template.

    A format that subclasses this sets the first four attributes and defines `read`. The other methods
    suit any format whose calls begin with a fixed tag.
    """

    example: str
    """Shown to a model whose call could not be read."""
    vllm_parser: str
    """vLLM's name for its parser of this format, which an export's model card gives."""
    opening: str
    closing: str
    """Empty if no tag ends a call."""
    end_of_calls: str = ""
    """The token that ends a turn of calls, if the family has one for that alone."""
    reasoning: ReasoningFormat = THINK
    steps: str = ""
    """Jinja that goes before the family's template, if that can't take messages as OpenAI's API has them."""

    @abstractmethod
    def read(self, text: str, start: int, schemas: Schemas) -> tuple[list[Call], int]:
        """The calls in the body that begins at `start`, and the position after their markup.

        Raises ValueError with a reason that the model is shown.
        """

    def find(self, text: str, position: int, schemas: Schemas) -> tuple[int, int] | None:
        """From `position` on, where the next call's markup begins, and where its body does."""
        start = text.find(self.opening, position)
        if start < 0:
            return None
        return start, start + len(self.opening)

    def undecided_from(self, text: str) -> int:
        """In an unfinished turn, where a call may begin that `find` can't yet tell from text."""
        return unfinished_start(text, self.opening)

    def skip(self, text: str, start: int) -> int:
        """The end of a call that can't be read: its closing tag or the next call, whichever comes first."""
        ends = [len(text)]
        closing_start = text.find(self.closing, start)
        if self.closing and closing_start >= 0:
            ends.append(closing_start + len(self.closing))
        next_call = text.find(self.opening, start)
        if next_call >= 0:
            ends.append(next_call)
        return min(ends)
