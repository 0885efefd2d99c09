"""What the controller holds of an episode whose text and tokens are in a rollout worker's file."""

from array import array
from typing import Any, NamedTuple

from freewheel.records.traces import NOT_SAMPLED, Trace


class PrefixPlace(NamedTuple):
    """What a trace shares with others, as far as that can be told without its tokens."""

    position: int
    """Among its episode's traces, in prefix order."""
    shared: int
    """How many tokens it shares with the trace before it in that order."""
    marks: tuple[int, ...]
    """Checksums of the first tokens that all traces of its episode have. See `trainer/prefixes.py`."""


class TraceSummary(Trace):
    """Stands for a trace in a `Brief` episode. It has no tokens, and asking for them raises."""

    __slots__ = ("__dict__", "first_version", "last_version", "route_width", "routes_version", "turn_sizes")
    turn_sizes: list[int]
    first_version: int
    last_version: int
    routes_version: int
    route_width: int

    def __init__(
        self,
        length: int,
        turn_ends: list[int],
        turn_sizes: list[int],
        versions: tuple[int, int, int],
        route_width: int,
        place: PrefixPlace | None,
    ) -> None:
        """A trace with no turn has no `place`."""
        self.length = length
        self.turn_ends = turn_ends
        self.turn_sizes = turn_sizes
        self.first_version, self.last_version, self.routes_version = versions
        self.route_width = route_width
        self.place = place
        self.teacher_logprobs = array("f")

    @classmethod
    def of(cls, trace: Trace, place: PrefixPlace | None) -> "TraceSummary":
        versions = (NOT_SAMPLED, NOT_SAMPLED, NOT_SAMPLED)
        if trace.turn_ends:
            routes_version = trace.routes_version if trace.route_width else NOT_SAMPLED
            versions = (trace.first_version, trace.last_version, routes_version)
        return cls(len(trace), trace.turn_ends, trace.turn_sizes, versions, trace.route_width, place)

    @property
    def action_tokens(self) -> int:
        return sum(self.turn_sizes)

    def __len__(self) -> int:
        return self.length

    def __repr__(self) -> str:
        return f"TraceSummary(length={self.length}, turn_ends={self.turn_ends})"

    def __reduce__(self) -> tuple[Any, ...]:
        versions = (self.first_version, self.last_version, self.routes_version)
        sizes = (self.length, self.turn_ends, self.turn_sizes)
        return TraceSummary, (*sizes, versions, self.route_width, self.place)


class FileLocation(NamedTuple):
    """Where a rollout worker has written an episode. See `store/episode_files/`."""

    block: int
    writer: int
    offset: int
    text_bytes: int
    traces_bytes: int
    traces_checksum: int


class Brief(NamedTuple):
    """What an episode has in place of its text and its tokens, while those are in a rollout worker's file."""

    location: FileLocation
    """Of its whole tree."""
    secrets: list[str]
    """Those that its tree quotes."""
    answer_hash: str | None
    observations: list[bytes | None]
    """If the advantage needs them: for each turn, a hash of the messages that it answered."""
