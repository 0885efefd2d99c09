"""The plain data that passes between the parts of a run."""

import hashlib
import json
import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict

from freewheel.image import Image

Message: TypeAlias = dict[str, Any]
"""A chat message in OpenAI's format."""

Ending: TypeAlias = Literal["answered", "finished", "max_turns", "max_tokens", "timeout"]
Exceeded: TypeAlias = Literal["time", "max_turns", "max_tokens"]
FinalState: TypeAlias = Literal["trained", "stale", "filtered", "failed", "unused"]
Transport: TypeAlias = Literal["memory", "disk", "broadcast"]

PASSING_REWARD = 1.0
LEAST_TAIL = 1e-6
"""Below this, what is left of a sum of probabilities in fp32 is rounding."""
FINAL_PART = "reward"
"""The name of the part when `reward` returns a bare number."""
POLICY = "policy"
"""The name of the model in training."""
START = "start"
"""The name of the model that a run started from."""
NOT_SAMPLED = -1
"""The version of a token that came from a prompt or an observation."""


class Task(Mapping[str, Any]):
    """One problem to solve. It reads like the row it came from."""

    def __init__(self, row: Mapping[str, Any], id: str | None = None) -> None:
        self._row = dict(row)
        if id is not None:
            self.id = id

    @cached_property
    def id(self) -> str:
        """The row's `id`, else a hash of its content. Rows that share an `id` get both."""
        if self._row.get("id") not in (None, ""):
            return str(self._row["id"])
        return self.content_hash()

    def content_hash(self) -> str:
        return hashlib.sha256(json.dumps(self._row, sort_keys=True).encode()).hexdigest()[:16]

    def __getitem__(self, key: str) -> Any:
        return self._row[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._row)

    def __len__(self) -> int:
        return len(self._row)

    def __repr__(self) -> str:
        return f"Task({self._row!r})"


def as_task(row: Mapping[str, Any]) -> Task:
    """A copy of a row that an environment's code has made. It must be JSON, since it is stored."""
    if not isinstance(row, Mapping):
        raise TypeError(f'a task is a dict, such as {{"question": ...}}, and not {row!r:.60}')
    return Task(json.loads(json.dumps(dict(row), allow_nan=False)))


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


@dataclass
class TeacherScores:
    """A teacher's answer for one trace. Its log-probabilities are over the whole vocabulary."""

    logprobs: list[float]
    support_logprobs: list[float]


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


@dataclass(frozen=True)
class ProposedTask:
    """An episode's task for another source: to be attempted so many times, or with 0 to be trained on."""

    source: str
    task: Task
    samples: int

    @classmethod
    def of(cls, source: str, row: Mapping[str, Any], samples: int) -> "ProposedTask":
        return cls(source, as_task(row), samples)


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


@dataclass
class Episode:
    """One attempt at a task."""

    task: Task
    id: int = 0
    source: str = ""
    group: int = 0
    messages: list[Message] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    traces: list[Trace] = field(default_factory=list)
    info: dict[str, Any] = field(default_factory=dict)
    touched: list[str] = field(default_factory=list)
    """The names of the files or documents that it used."""
    final_text: str = ""
    """The last assistant text, without reasoning."""
    ending: Ending | None = None
    reward: float | None = None
    """The weighted total. None if the episode failed or was cut short."""
    reward_parts: dict[str, float] = field(default_factory=dict)
    group_parts: dict[str, float] = field(default_factory=dict)
    """The parts that it got when its group was scored together, weighted. They count for its last turn."""
    turn_rewards: list[float] = field(default_factory=list)
    """The weighted reward of each assistant turn."""
    credits: list[tuple[int, str, float]] = field(default_factory=list)
    """The intermediate rewards from `add_reward`: the turn's index, the part's name and its value."""
    reward_version: str | None = None
    audit: float | None = None
    """A trusted score, which only a sample of episodes gets and nothing is trained on."""
    audit_error: str | None = None
    restarts: int = 0
    """How often it started again because its worker was lost."""
    continued: list[int] = field(default_factory=list)
    """For each time that it went on after a lost worker or a resume, how many turns it had taken."""
    error: str | None = None
    traceback: str | None = None
    """The whole traceback behind `error` or `audit_error`, if the user's code raised or hung."""
    exceeded: Exceeded | None = None
    """Set with `error` if a limit caused it. It is not stored."""
    second_model_failed: bool = False
    """Set with `error` if a model of `self.ask` caused it."""
    seconds: float = 0.0
    proposed_tasks: list[ProposedTask] = field(default_factory=list)
    """Tasks that it made for other sources. They are not stored."""
    added_tools: list[AddedTool] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None
    """The schemas that its prompt listed, without `added_tools`. None if the source shows no schemas."""
    branches: list[tuple[int, int | None]] = field(default_factory=list)
    """An agent's messages form a tree. This has the index of each that doesn't follow the one listed before
    it, with the index of the one that it does follow, or None if it begins a conversation."""
    context_edits: list[ContextEdit] = field(default_factory=list)
    """Where what the model saw differs from `messages`, which has everything."""
    sub_episodes: "list[Episode]" = field(default_factory=list)
    """Those that it spawned, in that order. They share the `id`, `source` and `group` of the root."""
    agent: str = ""
    """For a sub-episode, the name of its sub-agent. Empty for a root, which no episode spawned."""
    spawned_at: int = 0
    """How many turns its parent had taken by then."""
    model: str = POLICY
    """The name of the model that played it."""
    is_trained: bool = True
    """False for a sub-episode that is left out of training whatever becomes of its root."""
    brief: Brief | None = None
    """Set in a controller that has rollout workers. The episode then has only what metrics and steps need."""

    @property
    def role(self) -> str:
        return f"{self.source}/{self.agent}" if self.agent else self.source

    def blank(self) -> "Episode":
        """The same episode before it was played."""
        place = ("id", "source", "group", "agent", "spawned_at", "model", "is_trained")
        return Episode(self.task, **{name: getattr(self, name) for name in place})

    def tree(self) -> "Iterator[Episode]":
        """Itself and all that it spawned, each before its own sub-episodes."""
        yield self
        for sub_episode in self.sub_episodes:
            yield from sub_episode.tree()

    @property
    def policy_traces(self) -> list[Trace]:
        """The traces of its whole tree that the policy sampled."""
        return [trace for episode in self.tree() if episode.model == POLICY for trace in episode.traces]

    @property
    def has_teacher_scores(self) -> bool:
        """Whether any trace of its tree has."""
        return any(trace.teacher_logprobs for trace in self.policy_traces)

    @property
    def turns(self) -> int:
        """The number of assistant turns taken."""
        return len(self.turn_rewards)

    @property
    def action_tokens(self) -> int:
        return sum(trace.action_tokens for trace in self.traces)

    @property
    def oldest_version(self) -> int:
        """The oldest version that sampled a token of its tree. Versions never decrease within a trace."""
        return min(trace.first_version for trace in self.policy_traces if trace.turn_ends)

    @property
    def has_failed(self) -> bool:
        """An agent that raises at a limit on turns or tokens has an `error` too, but only ended badly."""
        return self.error is not None and self.exceeded in (None, "time")

    def penalize(self, reward: float) -> None:
        """Score an episode that exceeded a limit before it got a reward. It keeps its `error`."""
        assert self.exceeded is not None
        self.ending = "timeout" if self.exceeded == "time" else self.exceeded
        self.traces = [trace for trace in self.traces if trace.turn_ends]
        self.turn_rewards = [0.0] * (self.turns - 1) + [reward]
        self.reward_parts = {}
        self.reward = reward


@dataclass(frozen=True)
class WeightChecksums:
    """A checksum of each of the trainer's trainable tensors, by which engines verify a sync."""

    sent: dict[str, int]
    """In the dtype that they are sent in."""
    rounded: dict[str, int]
    """In bf16. A tensor that has changed here has changed for every engine."""
    at_start: dict[str, int]
    """As `rounded`, for the folder that the trainer and the engines were started from."""


@dataclass(frozen=True)
class Snapshot:
    """Where engines find one version of the policy's weights."""

    version: int
    path: str
    revision: int
    """The last version at which the weights changed. It is behind `version` after a step with no update, and
    tells an engine that it has nothing to load."""
    keeps_cache: bool = False
    """Whether engines go on from keys and values that older weights computed."""
    transport: Transport = "memory"
    checksums: WeightChecksums | None = field(default=None, compare=False, repr=False)
    """None for weights that come from no trainer."""


@dataclass(frozen=True)
class BroadcastInit:
    """All that an engine needs to join a trainer's broadcast."""

    size: int
    """The size of the process group: the sender, which is rank 0, and the engine's own ranks."""
    backend: Literal["gloo", "nccl"]
    dtype: str
    buckets: list[list[tuple[str, tuple[int, ...]]]]
    """The names and shapes of the tensors that lie end to end in each bucket."""
    name: str = ""
    address: tuple[str, int] = ("", 0)
    nccl_id: bytes = b""
    """vLLM joins the group by this id, and other engines at `address`."""


@dataclass
class Span:
    """A period that a worker spent on one activity. Short gaps inside it are left out of `busy`."""

    activity: str
    start: float
    end: float
    busy: float


SequenceId: TypeAlias = tuple[int, int]
"""An episode's index in its batch, and a trace's index in that episode."""


@dataclass
class StepRecord:
    """Every input of one training step except the tokens: an entry of the redo log."""

    step: int
    """Step n turns version n - 1 into version n."""
    episodes: list[int]
    """The ids of the roots. In the other fields, their trained sub-episodes follow them as more episodes."""
    groups: list[int]
    rewards: list[list[float]]
    """For each episode, the reward of each turn."""
    updates: list[list[list[SequenceId]]]
    """For each optimiser update, its micro-batches, which go to the ranks in turn, however many there are."""
    minibatches: list[list[int]]
    """For each update, the episodes it averages over, including those that have no gradient."""
    lr_scale: float
    lr: float
    temperature: float
    seed: int
    threads: int
    probe: SequenceId | None = None
    """The sequence on which to measure the mismatch between the trainer's and an engine's log-
    probabilities."""
    settings: dict[str, Any] | None = None
    """The recipe's `trainer` and `algorithm` sections, which a resume may change."""
    restores: int | None = None
    """Set for a rollback, which trains on nothing: the version whose weights it puts back."""
    observations: list[int] | None = None
    """If the advantage needs it: for each turn, a number that it shares with the turns of its group that
    answered the same messages."""
    roles: list[int] | None = None
    """If there are sub-episodes: for each episode, a number for its sub-agent, or 0 for a root."""

    def episodes_by_role(self) -> list[list[int]]:
        """The roots come first."""
        roles = self.roles or [0] * len(self.groups)
        return [[index for index, own in enumerate(roles) if own == role] for role in dict.fromkeys(roles)]

    def total_reward(self, episode: int) -> float:
        return total_reward(self.rewards[episode])


@dataclass
class StepResult:
    """What the trainer reports of one step."""

    metrics: dict[str, float] = field(default_factory=dict)
    applied_updates: int = 0
    non_finite_updates: int = 0
    weights_are_finite: bool = True
    packed_tokens: int = 0
    probe_logprobs: list[float] = field(default_factory=list)


def is_trained_turn(message: Message) -> bool:
    """An assistant message with `"weight": 0` is context, as in OpenAI's fine-tuning files."""
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def median_and_p99(seconds: Sequence[float]) -> tuple[float, float]:
    """The median and the 99th percentile, each a value that was seen."""
    ordered = sorted(seconds)
    return ordered[len(ordered) // 2], ordered[len(ordered) * 99 // 100]


def total_reward(turn_rewards: Sequence[float]) -> float:
    """Rounded, so that 0.1 + 0.2 ties with 0.3 instead of giving a group a gradient made of noise."""
    return float(f"{math.fsum(turn_rewards):.14g}")
