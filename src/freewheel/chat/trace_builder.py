"""Builds an episode's traces from its turns, for environments and for outside agents alike.

The turns form a tree. A turn whose context extends an earlier turn's tokens is that turn's child, and one
whose context had to be rendered afresh is a root. Each branch of the tree becomes one trace.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from freewheel.chat.renderer import Renderer
from freewheel.chat.reply import Calls, Schemas, Thinking
from freewheel.records import Message, Trace


class SampledTokens(NamedTuple):
    """What a trace keeps of an engine's completion."""

    tokens: list[int]
    logprobs: list[float]
    versions: list[int]
    supports: Sequence[Sequence[int]] = ()
    routes: bytes = b""


@dataclass(eq=False, slots=True)
class Turn:
    """A node of the tree: the tokens that lead up to one assistant turn, and then what was sampled."""

    parent: "Turn | None"
    new_context: list[int]
    """What follows the parent's last token. For a root, the whole prompt."""
    context_length: int
    thinking: frozenset[Thinking] = frozenset()
    """The kinds of `<think>` block from the root down to here, which a template may drop later."""
    sampled: SampledTokens | None = None

    def set_sampled(self, sampled: SampledTokens, thinking: Thinking) -> None:
        self.sampled = sampled
        self.thinking |= {thinking}

    def context(self) -> list[int]:
        """Every token that the model sees before it samples this turn."""
        tokens, _ = self.inherited()
        return tokens + self.new_context

    def inherited(self) -> tuple[list[int], bytes]:
        """The tokens and the routes of its ancestors."""
        ancestors = []
        turn = self.parent
        while turn:
            ancestors.append(turn)
            turn = turn.parent
        tokens: list[int] = []
        routes = []
        for turn in reversed(ancestors):
            assert turn.sampled is not None
            tokens += turn.new_context
            tokens += turn.sampled.tokens
            routes.append(turn.sampled.routes)
        return tokens, b"".join(routes)

    @property
    def routed_tokens(self) -> int:
        """How many tokens of the context have routes already. The parent's last one was never an input."""
        return max(0, self.context_length - len(self.new_context) - 1)


class TraceBuilder:
    """Renders each turn's context, and writes turns into `traces`, which belongs to the caller."""

    def __init__(self, renderer: Renderer, traces: list[Trace]) -> None:
        self._renderer = renderer
        self._traces = traces
        self._last_written: Turn | None = None

    def next_turn(
        self,
        earlier: Turn | None,
        new_messages: Sequence[Message],
        conversation: Callable[[], Sequence[Message]],
        schemas: Schemas,
        calls: Calls = (),
    ) -> Turn:
        """The turn that follows `earlier` and `new_messages`. Nothing is written yet.

        It is a root, rendered from the whole `conversation`, if there is no earlier turn or if the template
        would now write the earlier turns differently. `calls` are the earlier turn's.
        """
        if earlier and earlier.sampled:
            sampled = earlier.sampled.tokens
            tokens, is_rewritten = self._renderer.bridge(
                sampled[-1], new_messages, earlier.thinking, shows_schemas=bool(schemas), calls=calls
            )
            if not is_rewritten:
                length = earlier.context_length + len(sampled) + len(tokens)
                return Turn(earlier, tokens, length, earlier.thinking)
        tokens = self._renderer.prompt(conversation(), schemas)
        return Turn(None, tokens, len(tokens))

    def write_context(self, turn: Turn) -> None:
        """Extend the last trace if it ends with the turn's parent, and otherwise start a trace.

        A new trace has its ancestors' tokens as context only, so that no token is trained on twice.
        """
        if turn.parent is None or turn.parent is not self._last_written:
            tokens, routes = turn.inherited()
            trace = Trace()
            trace.add_context(tokens)
            trace.own_routes.frombytes(routes)
            self._traces.append(trace)
        self._traces[-1].add_context(turn.new_context)
        self._last_written = turn

    def write_sampled(self, turn: Turn) -> None:
        """Append a turn's sampled tokens. It must be the turn whose context was written last."""
        assert turn is self._last_written and turn.sampled is not None
        self._traces[-1].add_turn(*turn.sampled)


def split_into_branches(turns: Iterable[Turn]) -> list[list[Turn]]:
    """A turn extends its parent's branch, unless a sibling has done so first. Parents must come first."""
    branches = []
    ending_with: dict[Turn | None, list[Turn]] = {}
    for turn in turns:
        branch = ending_with.pop(turn.parent, [])
        if not branch:
            branches.append(branch)
        branch.append(turn)
        ending_with[turn] = branch
    return branches
