"""The `[trackers]` section."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from freewheel.config.sections.base import Section


class WandbSettings(Section):
    """Logs to Weights & Biases. Setting any of these keys turns it on, as does `trackers.wandb = true`."""

    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")] = "freewheel"
    """The project to log to."""
    entity: str | None = None
    """The team or user. The default is your account's default entity."""
    name: str | None = None
    """The run's name. The default is the name of the run folder."""
    group: str | None = None
    """Runs with the same group are shown together."""
    tags: list[str] = Field(default_factory=list)
    """Tags for the run."""
    mode: Literal["online", "offline"] | None = None
    """`"offline"` only writes local files, which `wandb sync` can upload later. By default `WANDB_MODE`
    decides."""


class TrackerSettings(Section):
    """Sends metrics, events and settings to [experiment trackers](dashboard.md#trackers)."""

    tensorboard: bool = False
    """Write TensorBoard's event files into the run folder."""
    wandb: WandbSettings | None = None

    @field_validator("wandb", mode="before")
    @classmethod
    def _takes_a_switch(cls, given: Any) -> Any:
        return ({} if given else None) if isinstance(given, bool) else given
