"""The tokens of an episode, as the sampler saw them and the trainer needs them."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise

from freewheel.image import Image

LEAST_TAIL = 1e-6
"""Below this, what is left of a sum of probabilities in fp32 is rounding."""
NOT_SAMPLED = -1
"""The version of a token that came from a prompt or an observation."""


@dataclass(slots=True)
class Trace:
    """One context exactly as the sampler saw it, with the turns that were sampled in it. It only grows.

    An episode's traces form a tree. A trace stores only what follows the tokens that it inherits, in four
    arrays of one length. `tokens` and the like give the whole sequence, at the cost of its length. Positions
    count from the start of the whole sequence.
    """

    parent: "Trace | None" = field(default=None, repr=False, compare=False)
    """An earlier trace of the same episode, if this one inherits any tokens."""
    inherited: int = 0
    """How many of the parent's first tokens it begins with. Here they are context, even if sampled there.
    They end before the parent's last action."""
    own_tokens: "array[int]" = field(default_factory=lambda: array("i"))
    own_mask: "array[int]" = field(default_factory=lambda: array("b"))
    own_logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    own_versions: "array[int]" = field(default_factory=lambda: array("i"))
    turn_ends: list[int] = field(default_factory=list)
    """For each assistant turn, the position just past its last token."""
    support_sizes: "array[int]" = field(default_factory=lambda: array("i"))
    supports: "array[int]" = field(default_factory=lambda: array("i"))
    """The tokens that each action was drawn from, one set after another. Without top-p or top-k it is empty,
    unless the loss needs candidates. Then each set has the likeliest tokens, and `TAIL` for the others."""
    own_routes: "array[int]" = field(default_factory=lambda: array("B"))
    """Under routing replay, the ids of the experts chosen for each token before the last action, as bytes."""
    images: Sequence[Image] = field(default=(), compare=False)
    """Its episode's images, among them all that its tokens stand for. They are stored with the messages."""
    agent: str = ""
    """The sub-agent whose context it is. Empty for the source's own."""
    teacher_logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    """If a teacher has scored it, the teacher's log-probability of each of its own actions."""
    teacher_support_logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    """The same for each token of `supports`, if the loss covers those."""
    support_logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    """If the objective needs it, the sampler's log-probability of each token of `supports`."""

    def add_context(self, tokens: Sequence[int]) -> None:
        self.own_tokens += array("i", tokens)
        self.own_mask += array("b", [0]) * len(tokens)
        self.own_logprobs += array("f", [0]) * len(tokens)
        self.own_versions += array("i", [NOT_SAMPLED]) * len(tokens)

    def add_turn(
        self,
        tokens: list[int],
        logprobs: list[float],
        versions: list[int],
        supports: Sequence[Sequence[int]] = (),
        routes: bytes = b"",
        support_logprobs: Sequence[Sequence[float]] = (),
    ) -> None:
        self.support_logprobs.extend(chain.from_iterable(support_logprobs))
        for support in supports:
            self.support_sizes.append(len(support))
            self.supports.extend(support)
        self.own_routes.frombytes(routes)
        self.own_tokens.fromlist(tokens)
        self.own_mask += array("b", [1]) * len(tokens)
        self.own_logprobs.fromlist(logprobs)
        self.own_versions.fromlist(versions)
        self.turn_ends.append(len(self))

    def pieces(self, start: int, end: int) -> "list[tuple[Trace, slice]]":
        """Where a range of its positions is stored, in order: in which traces, and where in their arrays."""
        pieces = []
        trace: Trace | None = self
        while start < end:
            assert trace is not None
            if trace.inherited < end:
                pieces.append((trace, slice(max(0, start - trace.inherited), end - trace.inherited)))
                end = trace.inherited
            trace = trace.parent
        return pieces[::-1]

    def tokens_between(self, start: int, end: int) -> "array[int]":
        tokens = array("i")
        for trace, part in self.pieces(start, end):
            tokens += trace.own_tokens[part]
        return tokens

    def routes_between(self, start: int, end: int) -> "array[int]":
        routes = array("B")
        width = self.route_width
        for trace, part in self.pieces(start, end):
            routes += trace.own_routes[part.start * width : part.stop * width]
        return routes

    @property
    def tokens(self) -> "array[int]":
        return self.tokens_between(0, len(self)) if self.inherited else self.own_tokens

    @property
    def action_mask(self) -> "array[int]":
        return array("b", [0]) * self.inherited + self.own_mask if self.inherited else self.own_mask

    @property
    def logprobs(self) -> "array[float]":
        return array("f", [0]) * self.inherited + self.own_logprobs if self.inherited else self.own_logprobs

    @property
    def versions(self) -> "array[int]":
        if not self.inherited:
            return self.own_versions
        return array("i", [NOT_SAMPLED]) * self.inherited + self.own_versions

    @property
    def routes(self) -> "array[int]":
        return self.routes_between(0, self.routed_tokens) if self.inherited else self.own_routes

    @property
    def routed_tokens(self) -> int:
        """How many tokens have routes, if they are recorded at all."""
        return self.turn_ends[-1] - 1 if self.turn_ends else 0

    @property
    def route_width(self) -> int:
        """The bytes of one token's routes, or 0 if none are recorded."""
        if not (self.own_routes and self.turn_ends):
            return 0
        return len(self.own_routes) // (self.routed_tokens - self.inherited)

    @property
    def first_version(self) -> int:
        """The version that sampled its first action."""
        return self.own_versions[self.own_mask.tobytes().index(1)]

    @property
    def last_version(self) -> int:
        """The version that sampled its last action."""
        return self.own_versions[self.turn_ends[-1] - 1 - self.inherited]

    @property
    def routes_version(self) -> int:
        """The oldest version that chose any of its routes, which is that of its first token's."""
        root, _ = self.pieces(0, 1)[0]
        return root.first_version

    @property
    def action_tokens(self) -> int:
        return self.own_mask.tobytes().count(1)

    @property
    def turn_sizes(self) -> list[int]:
        """The number of action tokens in each turn."""
        mask = self.own_mask.tobytes()
        ends = [end - self.inherited for end in self.turn_ends]
        return [mask.count(1, start, end) for start, end in pairwise([0, *ends])]

    def __len__(self) -> int:
        return self.inherited + len(self.own_tokens)


@dataclass
class TraceOutline:
    """Where a trace's actions are. Advantages and loss weights need no more of another rank's traces."""

    turn_ends: list[int]
    turn_sizes: list[int]

    @classmethod
    def of(cls, trace: Trace) -> "TraceOutline":
        return cls(trace.turn_ends, trace.turn_sizes)

    @property
    def action_tokens(self) -> int:
        return sum(self.turn_sizes)

    @property
    def action_mask(self) -> "array[int]":
        """The trace's, up to the end of its last turn."""
        mask = array("b")
        for end, size in zip(self.turn_ends, self.turn_sizes, strict=True):
            mask += array("b", [0]) * (end - size - len(mask))
            mask += array("b", [1]) * size
        return mask


@dataclass
class TeacherScores:
    """A teacher's answer for one trace. Its log-probabilities are over the whole vocabulary."""

    logprobs: list[float]
    support_logprobs: list[float]
