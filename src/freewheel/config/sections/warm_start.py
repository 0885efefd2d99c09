"""The `[warm_start]` section."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from freewheel.config.sections.base import Amount, Count, Positive
from freewheel.config.sections.run import Seed
from freewheel.config.sections.workers import OptimizerSettings

SHARE_WHEN_ALONE = 0.1


class WarmStartSettings(OptimizerSettings):
    """A [warm start](recipes.md#warm-starts): supervised fine-tuning before step 0."""

    source: str | list[str] | None = None
    """The source, or list of sources, whose [demonstrations](environments.md#demonstrations) are trained on.
    Set either this or `data`."""
    data: str | None = None
    """A JSON Lines file whose rows are `{"messages": [...], "tools": [...]}` in OpenAI's format. The loss
    covers the assistant's turns, except those with `"weight": 0`."""
    episodes: Positive | None = None
    """How many conversations to use from each source. The default is all."""
    validation_share: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The share of the conversations that is held out for a
    [validation loss](supervised.md#training-with-a-warm-start). The default is 0.1 if `run.steps` is 0, and
    otherwise 0."""
    validation_data: str | None = None
    """A file like `data`, to compute the validation loss on instead."""
    validation_episodes: Positive = 256
    """The most conversations on which the validation loss is computed."""
    steps: Positive = 100
    """The number of steps on whole conversations."""
    batch_size: Positive = 8
    """The number of conversations per step."""
    excerpt_steps: Count = 0
    """The number of extra steps on short excerpts of the conversations, before the steps on whole
    conversations. A model that is trained from scratch learns to copy from its context much sooner on
    excerpts."""
    excerpt_batch_size: Positive = 32
    """The number of excerpts per step."""
    excerpt_turns: Positive = 2
    """The most turns in an excerpt."""
    lr: Amount = 1e-5
    """AdamW's learning rate."""
    threads: Positive | None = None
    """The number of CPU threads. The default is `trainer.threads`, or else every core."""
    seed: Seed | None = None
    """The warm start's seed. The default is `run.seed`."""
    on_checkpoints: bool = False
    """Run the warm start even if `model.name` is a Freewheel checkpoint or export."""

    @property
    def sources(self) -> list[str]:
        return [self.source] if isinstance(self.source, str) else self.source or []

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if bool(self.sources) == (self.data is not None):
            raise ValueError("set either 'source' (its demonstrations) or 'data' (a chat JSON Lines file)")
        if self.validation_share and self.validation_data is not None:
            raise ValueError("set either 'validation_share' or 'validation_data', not both")
        return self
