"""The `[warm_start]` section."""

from typing import Self

from pydantic import model_validator

from freewheel.recipe.run import Seed
from freewheel.recipe.section import Amount, Count, Positive
from freewheel.recipe.workers import OptimizerSettings


class WarmStartSettings(OptimizerSettings):
    source: str | list[str] | None = None
    data: str | None = None
    episodes: Positive | None = None
    steps: Positive = 100
    batch_size: Positive = 8
    excerpt_steps: Count = 0
    excerpt_batch_size: Positive = 32
    excerpt_turns: Positive = 2
    lr: Amount = 1e-5
    threads: Positive | None = None
    seed: Seed | None = None

    @property
    def sources(self) -> list[str]:
        return [self.source] if isinstance(self.source, str) else self.source or []

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if bool(self.sources) == (self.data is not None):
            raise ValueError("set either 'source' (its demonstrations) or 'data' (a chat JSON Lines file)")
        return self
