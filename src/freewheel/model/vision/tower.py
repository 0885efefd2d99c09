"""Runs a model's vision tower, and gives its text model the embeddings and positions of a pass with images.

Tensor names end in their shape: T packed tokens, N the tokens of one image that stand for pixels, W width.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor

from freewheel.config.sections.vision import VisionSettings
from freewheel.errors import RunError
from freewheel.image import Image
from freewheel.model.attention.interface import Attend
from freewheel.model.attention.options import AttentionOptions
from freewheel.model.attention.tree import Segment
from freewheel.model.folder import read_config
from freewheel.vision.processor import ImageProcessor


@dataclass(frozen=True)
class _Layout:
    """What an image's run of ids stands for."""

    tokens: NDArray[np.int64]
    """The model's own tokens, as its processor would write them."""
    holds_pixels: NDArray[np.bool_]
    grid_positions: NDArray[np.int64] | None


class VisionTower:
    """A policy's way to read images. While the tower is frozen, each image goes through it once."""

    def __init__(self, model: Any, folder: Path, settings: VisionSettings) -> None:
        self._model = model
        self._folder = folder
        self._processor = ImageProcessor(folder, read_config(folder), settings)
        self._family = self._processor.family
        self._layouts: WeakKeyDictionary[Image, _Layout] = WeakKeyDictionary()
        self._outputs: OrderedDict[tuple[str, bool], Tensor] = OrderedDict()
        self._free_bytes = int(settings.cache_gb * 2**30)
        self._trained: list[str] = []
        if settings.train_tower:
            self._trained = [name for name, weight in model.named_parameters() if not weight.requires_grad]
            model.requires_grad_(True)
        self.encoded = 0
        """How many times the tower has run."""

    def body_inputs(self, tokens_T: Tensor, attend: Attend, segments: Sequence[Segment]) -> dict[str, Any]:
        """The text model's keywords that images change. `segments` cover the pass's rows, in order."""
        inputs: dict[str, Any] = {}
        rotary_3T = self.rotary_positions(segments)
        if rotary_3T is not None:
            inputs["position_ids"] = torch.from_numpy(rotary_3T).to(tokens_T.device)[:, None]
        pieces = list(_pieces(segments))
        if pieces or (self._trained and torch.is_grad_enabled()):
            inputs["input_ids"] = None
            inputs["inputs_embeds"] = self._embed(tokens_T, pieces)[None]
        if pieces and self._family.is_bidirectional:
            inputs["attend"] = _seeing_whole_images(attend)
        return inputs

    def rotary_positions(self, segments: Sequence[Segment]) -> NDArray[np.int64] | None:
        """Each row's three positions, unless they are all just its place in its sequence."""
        if not (self._family.has_grid_positions and any(segment.images for segment in segments)):
            return None
        return np.hstack([self._segment_positions(segment) for segment in segments])

    def _segment_positions(self, segment: Segment) -> NDArray[np.int64]:
        """An image takes as many positions as its longer side has tokens, so the text after it moves up."""
        places = np.arange(len(segment.path) - segment.queries, len(segment.path))
        positions = np.tile(places, (3, 1))
        saved = 0
        for image, start, end in segment.images:
            grid = self._layout(image).grid_positions
            assert grid is not None
            is_inside = (start <= places) & (places < end)
            positions[:, is_inside] = start - saved + grid[:, places[is_inside] - start]
            saved_here = end - start - 1 - int(grid[0, -1])
            positions[:, places >= end] -= saved_here
            saved += saved_here
        return positions

    def _embed(self, tokens_T: Tensor, pieces: list["_Piece"]) -> Tensor:
        own_tokens_T = tokens_T.clone()
        outputs: dict[Image, Tensor] = {}
        pixel_rows = []
        pixel_embeddings = []
        for piece in pieces:
            layout = self._layout(piece.image)
            if len(layout.tokens) != piece.run_length:
                raise RunError(
                    f"An image takes {len(layout.tokens)} tokens for {self._folder}, and "
                    f"{piece.run_length} in its episode. "
                    "A reference model or a teacher needs the policy's tokenizer and image processor."
                )
            holds_pixels = layout.holds_pixels[piece.part]
            # The image token itself may be past the end of the embeddings.
            markers = np.where(holds_pixels, 0, layout.tokens[piece.part])
            own_tokens_T[piece.row : piece.row + len(markers)] = torch.from_numpy(markers)
            if piece.image not in outputs:
                outputs[piece.image] = self._output(piece.image)
            skipped = int(layout.holds_pixels[: piece.part.start].sum())
            pixel_rows.append(piece.row + np.flatnonzero(holds_pixels))
            pixel_embeddings.append(outputs[piece.image][skipped : skipped + len(pixel_rows[-1])])
        embeddings_TW: Tensor = self._model.get_input_embeddings()(own_tokens_T)
        if pieces:
            rows = torch.from_numpy(np.concatenate(pixel_rows)).to(tokens_T.device)
            embeddings_TW = embeddings_TW.index_copy(0, rows, torch.cat(pixel_embeddings).to(embeddings_TW))
        if self._trained and torch.is_grad_enabled():
            # Every rank must give each weight a gradient in every pass, whether or not that has an image.
            firsts = [self._model.get_parameter(name).flatten()[0] for name in self._trained]
            embeddings_TW = embeddings_TW + 0 * torch.stack(firsts).sum()
        return embeddings_TW

    def _output(self, image: Image) -> Tensor:
        if self._trained:
            return self._encode(image)
        key = (image.digest, torch.is_autocast_enabled(self._model.device.type))
        output_NW = self._outputs.pop(key, None)
        if output_NW is None:
            # A trainer that also generates uses the same outputs in its backward passes.
            with torch.inference_mode(False), torch.no_grad():
                output_NW = self._encode(image).cpu()
            self._free_bytes -= output_NW.nbytes
        self._outputs[key] = output_NW
        while self._free_bytes < 0:
            _, oldest = self._outputs.popitem(last=False)
            self._free_bytes += oldest.nbytes
        return output_NW

    def _encode(self, image: Image) -> Tensor:
        """One image at a time, so that its output never depends on which others share its pass."""
        self.encoded += 1
        inputs = self._processor.tower_inputs(image)
        inputs["pixel_values"] = inputs["pixel_values"].to(self._model.dtype)
        on_device = {name: tensor.to(self._model.device) for name, tensor in inputs.items()}
        output_NW: Tensor = self._model.get_image_features(**on_device, return_dict=True).pooler_output[0]
        expected = int(self._layout(image).holds_pixels.sum())
        if len(output_NW) != expected:
            raise RunError(
                f"The vision tower gave {len(output_NW)} embeddings for an image that has {expected} tokens. "
                "Check that vision.processor suits the model."
            )
        return output_NW

    def _layout(self, image: Image) -> _Layout:
        if image not in self._layouts:
            markup = self._processor.markup(image)
            tokens = np.array(self._tokenizer.encode(markup, add_special_tokens=False).ids)
            holds_pixels = tokens == self._tokenizer.token_to_id(self._family.image_token)
            self._layouts[image] = _Layout(tokens, holds_pixels, self._processor.grid_positions(image))
        return self._layouts[image]

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        tokenizer: Tokenizer = Tokenizer.from_file(str(self._folder / "tokenizer.json"))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer


@dataclass(frozen=True)
class _Piece:
    """Those of an image's tokens that a pass computes. A cache may hold the first ones already."""

    image: Image
    run_length: int
    part: slice
    row: int


def _pieces(segments: Sequence[Segment]) -> Iterator[_Piece]:
    first_row = 0
    for segment in segments:
        first_position = len(segment.path) - segment.queries
        for span in segment.images:
            start = max(span.start, first_position)
            end = min(span.end, len(segment.path))
            if start < end:
                part = slice(start - span.start, end - span.start)
                yield _Piece(span.image, span.end - span.start, part, first_row + start - first_position)
        first_row += segment.queries


def _seeing_whole_images(attend: Attend) -> Attend:
    def attend_both_ways(
        layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        return attend(layer, query, key, value, replace(options, sees_whole_images=True))

    return attend_both_ways
