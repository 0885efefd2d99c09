"""How each family of models writes an image among its tokens.

A family is listed only if its language model reads an image as embeddings at its input and nowhere else.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray


class Family(ABC):
    """What transformers' processor for a family does to text. Its image processor is used as it is."""

    image_processor: ClassVar[str]
    """The name of its class in transformers."""
    image_token: ClassVar[str]
    """The token whose embedding is replaced by a piece of the image."""
    placeholder: ClassVar[str]
    """What its chat template writes for an image."""
    tower_inputs: ClassVar[tuple[str, ...]] = ("pixel_values",)
    """What the model's `get_image_features` takes from the image processor."""
    padding: ClassVar[str] = ""
    """Ordinary text that the processor puts on both sides of an image."""
    is_bidirectional: ClassVar[bool] = False
    """Whether an image's tokens attend to each other in both directions."""
    has_grid_positions: ClassVar[bool] = False
    """Whether an image's tokens have a row and a column as their rotary positions."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config

    @abstractmethod
    def markup(self, processor: Any, width: int, height: int) -> str:
        """The text of an image's tokens. It begins and ends with a marker, which stands for no pixels."""

    def check(self, processor: Any) -> None:
        """Raises ValueError for settings under which `markup` would be wrong."""
        if not processor.do_resize:
            raise ValueError("do_resize can't be false")

    def grid_positions(self, processor: Any, width: int, height: int) -> NDArray[np.int64] | None:
        """With `has_grid_positions`, the three positions of each token, counted from the image's first."""
        return None

    def text_settings(self, processor: Any) -> dict[str, Any]:
        """The settings of the processor's text side that follow from those of its image side."""
        return {}


class Idefics3(Family):
    """SmolVLM. An image is cut into square tiles, which a small copy of the whole follows."""

    image_processor = "Idefics3ImageProcessorPil"
    image_token = "<image>"
    placeholder = "<image>"

    def markup(self, processor: Any, width: int, height: int) -> str:
        tile = self.image_token * self._tokens_per_tile(processor)
        marker = "<fake_token_around_image>"
        _, rows, columns = processor.get_number_of_image_patches(height, width)
        text = ""
        for row in range(1, rows + 1):
            text += "".join(f"{marker}<row_{row}_col_{column + 1}>{tile}" for column in range(columns))
            text += "\n\n" if row == rows else "\n"
        return f"{text}{marker}<global-img>{tile}{marker}"

    def check(self, processor: Any) -> None:
        super().check(processor)
        if processor.max_image_size["longest_edge"] % self._token_side:
            raise ValueError(f"the longest_edge of max_image_size must be a multiple of {self._token_side}")

    def text_settings(self, processor: Any) -> dict[str, Any]:
        return {"image_seq_len": self._tokens_per_tile(processor)}

    def _tokens_per_tile(self, processor: Any) -> int:
        return int(processor.max_image_size["longest_edge"] // self._token_side) ** 2

    @property
    def _token_side(self) -> int:
        """In pixels."""
        return int(self._config["vision_config"]["patch_size"] * self._config["scale_factor"])


class Qwen(Family):
    """Qwen3.5. An image keeps its shape, and has a token for each square of patches."""

    image_processor = "Qwen2VLImageProcessorPil"
    image_token = "<|image_pad|>"
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    tower_inputs = ("pixel_values", "image_grid_thw")
    has_grid_positions = True

    def markup(self, processor: Any, width: int, height: int) -> str:
        count = processor.get_number_of_image_patches(height, width) // processor.merge_size**2
        return self.placeholder.replace(self.image_token, self.image_token * count)

    def grid_positions(self, processor: Any, width: int, height: int) -> NDArray[np.int64]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize  # needs Pillow

        side = processor.patch_size * processor.merge_size
        height, width = smart_resize(
            height, width, side, processor.size.shortest_edge, processor.size.longest_edge
        )
        grid = 1 + np.indices((1, height // side, width // side)).reshape(3, -1)
        opening = np.zeros((3, 1), dtype=np.int64)
        closing = opening + grid.max() + 1
        return np.hstack([opening, grid, closing])


class Gemma3(Family):
    """Every image is scaled to one square."""

    image_processor = "Gemma3ImageProcessorPil"
    image_token = "<image_soft_token>"
    placeholder = "<start_of_image>"
    padding = "\n\n"
    is_bidirectional = True

    def markup(self, processor: Any, width: int, height: int) -> str:
        count = self._config.get("mm_tokens_per_image", 256)
        return f"{self.placeholder}{self.image_token * count}<end_of_image>"

    def check(self, processor: Any) -> None:
        super().check(processor)
        if processor.do_pan_and_scan:
            raise ValueError("do_pan_and_scan is not supported")


FAMILIES: dict[str, type[Family]] = {
    "idefics3": Idefics3,
    "qwen3_5": Qwen,
    "qwen3_5_moe": Qwen,
    "gemma3": Gemma3,
}
"""By the `model_type` of a checkpoint's config.json."""
