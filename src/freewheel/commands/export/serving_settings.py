"""The part of a recipe that `freewheel serve` needs. An export has no recipe, so it keeps this in a file."""

from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from freewheel.config.recipe import Recipe
from freewheel.config.sections.base import Positive, Section
from freewheel.config.sections.model import CallFormatName, LoraSettings
from freewheel.config.sections.rollout import RolloutSettings, SamplingSettings
from freewheel.config.sections.vision import DEFAULT_VISION, VisionSettings
from freewheel.errors import InputError
from freewheel.model.folder import read_json
from freewheel.store.files import write_json

SERVING_FILE = "freewheel.json"
FORMAT = 1


class SourceFormat(Section):
    """How one source's requests were turned into prompts, and how long its turns could be."""

    tool_schemas: bool = True
    keep_tool_results: Positive | None = None
    max_turn_tokens: Positive = RolloutSettings().max_turn_tokens
    gateway_ignores: list[str] = Field(default_factory=list)


class ServingSettings(Section):
    """The defaults are for a model that Freewheel did not train."""

    dtype: Literal["float32", "bfloat16"] = "bfloat16"
    tool_format: Literal["auto", CallFormatName, "built-in"] = "auto"
    lora: LoraSettings | None = None
    vision: VisionSettings = DEFAULT_VISION
    sampling: SamplingSettings = SamplingSettings(temperature=1.0)
    context: Positive = RolloutSettings().max_episode_tokens
    sources: dict[str, SourceFormat] = Field(default={"default": SourceFormat()}, min_length=1)

    @classmethod
    def of_recipe(cls, recipe: Recipe, dtype: str) -> "ServingSettings":
        values = {
            "dtype": dtype,
            "tool_format": recipe.model.tool_format,
            "lora": recipe.lora,
            "vision": recipe.vision.frozen,
            "sampling": recipe.rollout.model_dump(include=set(SamplingSettings.model_fields)),
            "context": max(settings.max_episode_tokens for settings in (*recipe.source, *recipe.eval)),
            "sources": {
                source.name: source.model_dump(include=set(SourceFormat.model_fields))
                for source in recipe.source
            },
        }
        return cls.model_validate(values)

    @classmethod
    def read(cls, export: Path) -> "ServingSettings":
        file = export / SERVING_FILE
        values = read_json(file)
        if values.pop("format", None) != FORMAT:
            raise InputError(f"{file} is damaged, or from a newer Freewheel. Upgrade, or export again.")
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            raise InputError(f"{file} is damaged: {key}: {first['msg']}. Export the run again.") from None

    def write(self, export: Path) -> None:
        write_json(export / SERVING_FILE, {"format": FORMAT} | self.model_dump())
