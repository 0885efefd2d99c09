"""The `[vision]` section."""

from typing import Annotated, Any

from pydantic import Field

from freewheel.config.sections.base import Amount, Section


class VisionSettings(Section):
    """How a model with a vision tower takes [images](vision.md)."""

    max_pixels: Annotated[int, Field(ge=1024)] = 2**21
    """A larger image is scaled down to this many pixels before the model's image processor gets it."""
    processor: dict[str, Any] = Field(default_factory=dict)
    """Settings of the model's image processor, such as `{ do_image_splitting = false }`."""
    train_tower: bool = False
    """Whether the vision tower and its projector are trained too."""
    cache_gb: Amount = 1.0
    """The host memory in which each worker keeps the frozen tower's outputs for its latest images."""

    @property
    def frozen(self) -> "VisionSettings":
        return self.model_copy(update={"train_tower": False})


DEFAULT_VISION = VisionSettings()
