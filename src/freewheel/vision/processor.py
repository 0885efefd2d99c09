"""A model's image processor: how many tokens an image takes, and the pixels that its tower reads."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from numpy.typing import NDArray

from freewheel.config.sections.vision import VisionSettings
from freewheel.errors import InputError, suggest
from freewheel.extras import check_extra
from freewheel.image import Image
from freewheel.vision.families import FAMILIES, Family
from freewheel.vision.intake import open_picture

NO_TOWER = "the model has no vision tower"


def why_no_images(config: dict[str, Any]) -> str | None:
    """None if a model with this config.json can be given images. Otherwise the end of a sentence."""
    if "vision_config" not in config:
        return NO_TOWER
    if config.get("model_type") not in FAMILIES:
        return (
            f"a model of type '{config.get('model_type')}' trains on text alone. "
            f"The types that take images are {', '.join(FAMILIES)}"
        )
    return None


def find_processor(folder: Path, config: dict[str, Any], settings: VisionSettings) -> "ImageProcessor | str":
    """A model's, or else why it can't be given images."""
    return why_no_images(config) or ImageProcessor(folder, config, settings)


class ImageProcessor:
    """The controller and the workers each have one, so they agree on an image's tokens without asking.

    transformers' own processor is loaded for the first image, so a run on text alone never needs it.
    """

    def __init__(self, folder: Path, config: dict[str, Any], settings: VisionSettings) -> None:
        self.family: Family = FAMILIES[config["model_type"]](config)
        self._folder = folder
        self._settings = settings
        self._loaded: Any = None

    def load(self) -> Any:
        """transformers' processor. Raises InputError if the recipe's settings for it are wrong."""
        if self._loaded is None:
            self._loaded = self._read()
        return self._loaded

    def _read(self) -> Any:
        check_extra("PIL", "vision", "An image")
        kind = getattr(transformers, self.family.image_processor)
        options = self._settings.processor
        known = kind.valid_kwargs.__annotations__
        for name in options:
            if name not in known:
                raise InputError(f"vision.processor: there is no setting '{name}'. {suggest(name, known)}")
        try:
            published, _ = kind.get_image_processor_dict(str(self._folder))
        except OSError:
            raise InputError(
                f"{self._folder} has no preprocessor_config.json. Save the model's processor beside it."
            ) from None
        try:
            processor = kind.from_dict(published | options)
            self.family.check(processor)
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"vision.processor: {error}.") from None
        return processor

    def markup(self, image: Image) -> str:
        """The text of the tokens that transformers would give the model for it."""
        return self.family.markup(self.load(), *self._size(open_picture(image)))

    def grid_positions(self, image: Image) -> NDArray[np.int64] | None:
        return self.family.grid_positions(self.load(), *self._size(open_picture(image)))

    def tower_inputs(self, image: Image) -> dict[str, Any]:
        """Tensors, as the keywords of the model's `get_image_features`."""
        picture = open_picture(image).convert("RGB")
        picture = picture.resize(self._size(picture))
        processed = self.load()([picture], return_tensors="pt")
        return {name: processed[name] for name in self.family.tower_inputs}

    def _size(self, picture: Any) -> tuple[int, int]:
        width, height = picture.size
        scale = min(1.0, math.sqrt(self._settings.max_pixels / (width * height)))
        return int(width * scale), int(height * scale)
