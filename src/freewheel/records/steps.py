"""What goes into a training step, and what comes out."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from freewheel.records.episodes import total_reward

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
