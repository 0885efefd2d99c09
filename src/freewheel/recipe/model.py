"""The `[model]` section."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from freewheel.recipe.section import Positive, Section

TINY = "tiny"


class TinySettings(Section):
    """The shape of `model.name = "tiny"`."""

    layers: Positive = 3
    width: Positive = 64
    heads: Positive = 2
    mlp_width: Positive = 128
    vocabulary: Annotated[int, Field(ge=259)] = 512
    context: Positive = 8192

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"width ({self.width}) must be a multiple of twice heads ({self.heads})")
        return self


class ModelSettings(Section):
    name: Annotated[str, Field(min_length=1)]
    template_options: dict[str, Any] = Field(default_factory=dict)
    tiny: TinySettings = TinySettings()
