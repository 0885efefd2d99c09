"""The `[warm_start]` section."""

from typing import Self

from pydantic import model_validator

from freewheel.config.sections.base import Amount, Count, Positive
from freewheel.config.sections.run import Seed
from freewheel.config.sections.workers import OptimizerSettings


class WarmStartSettings(OptimizerSettings):
    source: str | list[str] | None = None
    """Before step 0, train on the [demonstrations](environments.md#demonstrations) of this source or these
    sources. Set either this or `data`."""
    data: str | None = None
    """JSON Lines of `{"messages": [...], "tools": [...]}` in OpenAI's format. The loss is on assistant turns,
    and `"weight": 0` keeps one out of it."""
    episodes: Positive | None = None
    """How many conversations to use, from each source. Without it, all."""
    steps: Positive = 100
    """On whole conversations."""
    batch_size: Positive = 8
    """Conversations a step."""
    excerpt_steps: Count = 0
    """A first phase on short windows. A model trained from scratch learns to copy from these far sooner."""
    excerpt_batch_size: Positive = 32
    """Windows a step."""
    excerpt_turns: Positive = 2
    """The most turns in a window."""
    lr: Amount = 1e-5
    """AdamW's learning rate."""
    threads: Positive | None = None
    """Without it, `trainer.threads` or every core."""
    seed: Seed | None = None
    """Without it, `run.seed`."""
    on_checkpoints: bool = False
    """Whether a `model.name` that is a run's checkpoint or export gets the warm start too."""

    @property
    def sources(self) -> list[str]:
        return [self.source] if isinstance(self.source, str) else self.source or []

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if bool(self.sources) == (self.data is not None):
            raise ValueError("set either 'source' (its demonstrations) or 'data' (a chat JSON Lines file)")
        return self
