"""Whether a recipe's model and engines can take images."""

from pathlib import Path

from freewheel.config.recipe import Recipe
from freewheel.config.sections.vision import DEFAULT_VISION
from freewheel.errors import InputError
from freewheel.model.folder import read_config
from freewheel.vision.processor import ImageProcessor, find_processor


def image_processor(folder: Path, recipe: Recipe) -> ImageProcessor | str:
    """The model's, or why it can't be given images. A recipe that sets `[vision]` is checked at once."""
    processor = find_processor(folder, read_config(folder), recipe.vision)
    if isinstance(processor, ImageProcessor):
        processor = _why_engines_refuse(recipe) or processor
    if recipe.vision != DEFAULT_VISION:
        if isinstance(processor, str):
            raise InputError(f"The recipe has a [vision] section, but {processor}.")
        processor.load()
    return processor


def _why_engines_refuse(recipe: Recipe) -> str | None:
    for section, settings in (("engine", recipe.engine), ("evaluator", recipe.evaluator)):
        if settings.is_server:
            return f'{section}.kind = "{settings.kind}" takes only text. Set it to "embedded"'
    return None
