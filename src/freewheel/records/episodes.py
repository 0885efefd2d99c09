"""An episode, and the words for how it ended and what it earned."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from freewheel.records.briefs import Brief
from freewheel.records.messages import AddedTool, ContextEdit, Message, ToolCall
from freewheel.records.tasks import ProposedTask, Task
from freewheel.records.traces import Trace

Ending: TypeAlias = Literal["answered", "finished", "max_turns", "max_tokens", "timeout"]
Exceeded: TypeAlias = Literal["time", "max_turns", "max_tokens"]
FinalState: TypeAlias = Literal["trained", "stale", "filtered", "failed", "unused"]

PASSING_REWARD = 1.0
FINAL_PART = "reward"
"""The name of the part when `reward` returns a bare number."""
POLICY = "policy"
"""The name of the model in training."""
START = "start"
"""The name of the model that a run started from."""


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


def total_reward(turn_rewards: Sequence[float]) -> float:
    """Rounded, so that 0.1 + 0.2 ties with 0.3 instead of giving a group a gradient made of noise."""
    return float(f"{math.fsum(turn_rewards):.14g}")
