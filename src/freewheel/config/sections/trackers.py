"""The `[trackers]` section."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from freewheel.config.sections.base import Section


class WandbSettings(Section):
    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")] = "freewheel"
    """Any key of this table turns Weights & Biases on, as does `trackers.wandb = true`."""
    entity: str | None = None
    """The team or user. Without it, your account's default."""
    name: str | None = None
    """Without it, the run folder's name."""
    group: str | None = None
    """Runs of one group are shown together."""
    tags: list[str] = Field(default_factory=list)
    """Labels for the run."""
    mode: Literal["online", "offline"] | None = None
    """`"offline"` only writes files, for `wandb sync`. Without it, `WANDB_MODE` decides."""


class TrackerSettings(Section):
    tensorboard: bool = False
    """Write [TensorBoard's event files](dashboard.md#trackers)."""
    wandb: WandbSettings | None = None

    @field_validator("wandb", mode="before")
    @classmethod
    def _takes_a_switch(cls, given: Any) -> Any:
        return ({} if given else None) if isinstance(given, bool) else given
