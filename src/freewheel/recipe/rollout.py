"""The sections that say which episodes are played, and under which limits."""

from typing import Any

from pydantic import Field

from freewheel.recipe.section import Amount, Name, Positive, PositiveAmount, Section


class RolloutSettings(Section):
    group_size: Positive = 8
    temperature: PositiveAmount = 0.7
    max_turns: Positive = 24
    max_turn_tokens: Positive = 4096
    max_episode_tokens: Positive = 32768
    episode_timeout: PositiveAmount = 1800.0


class ToolSettings(Section):
    timeout: PositiveAmount = 30.0


class RewardSettings(Section):
    weights: dict[str, float] = Field(default_factory=dict)


class PlaySettings(Section):
    """What a source and an evaluation share. A key left out is inherited when the recipe is loaded."""

    name: Name
    env: str
    tasks: str | None = None
    split: str
    options: dict[str, Any] = Field(default_factory=dict)
    reward: RewardSettings = RewardSettings()
    tool_schemas: bool = True
    max_turns: Positive
    max_turn_tokens: Positive
    max_episode_tokens: Positive
    episode_timeout: PositiveAmount
    tool_timeout: PositiveAmount


class SourceSettings(PlaySettings):
    split: str = "train"
    weight: PositiveAmount = 1.0


class EvalSettings(PlaySettings):
    source: str | None = None
    split: str = "val"
    every: Positive = 10
    temperature: Amount = 0.0
    samples: Positive = 1
    max_tasks: Positive | None = None
