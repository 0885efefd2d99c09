"""How a model's tensors lie in its files, so that they can be read, written and sent one at a time.

transformers fuses some on loading, such as a mixture's experts. Files and inference servers keep them apart.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightRenaming,
    apply_renamings,
    revert_weight_conversion,
)

from freewheel.errors import InputError


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file. It is all or a part of one of the model's, from that one's element `start` on."""

    name: str
    shape: tuple[int, ...]
    start: int = 0

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape)


def learn_prefixes(model: Any, stored_names: Iterable[str]) -> None:
    """For a model that `from_pretrained` didn't load: note which optional prefixes its files' names have.

    The published Gemma 3, for one, has a `vision_model.` in its tower's names that the model lacks.
    """
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
    for name in stored_names:
        apply_renamings(name, renamings)
    model._weight_conversions = [
        conversion
        for conversion in conversions
        if conversion.was_used() or not isinstance(conversion, PrefixChange)
    ]


def stored_tensors(model: Any, name: str, shape: Sequence[int]) -> list[StoredTensor]:
    """The parts in which a model's tensor is stored, in order and with no gap."""
    name = name.replace(".base_layer.", ".")  # peft wraps the layers that it adapts
    # Numbering two columns of each row is enough to see where the rows go, and costs no memory.
    narrow = (*shape[:-1], min(2, shape[-1])) if len(shape) > 1 else tuple(shape)
    numbered = torch.arange(math.prod(narrow)).view(narrow)
    try:
        parts = revert_weight_conversion(model, {name: numbered})
    except (RuntimeError, ValueError, KeyError):
        parts = {}
    ordered = sorted(parts.items(), key=lambda item: int(item[1].flatten()[0]))
    numbers = [part.flatten() for _, part in ordered]
    if not numbers or not torch.equal(torch.cat(numbers), numbered.flatten()):
        raise InputError(
            f"{type(model).__name__} stores {name} in another order than it computes with, so it can't be "
            'sharded or broadcast to a server. Set trainer.workers = 1 and engine.weights = "disk".'
        )
    result = []
    start = 0
    for key, part in ordered:
        full_shape = (*part.shape[:-1], shape[-1]) if len(shape) > 1 else tuple(part.shape)
        stored = StoredTensor(key, full_shape, start)
        result.append(stored)
        start = stored.end
    return result


def map_tensors(folder: Path, file: str) -> dict[str, Tensor]:
    """Memory-map those of a file, or of all its numbered parts. Only what is then used gets read."""
    parts = sorted(folder.glob(file.replace(".safetensors", "*.safetensors")))
    try:
        return {name: tensor for part in parts for name, tensor in load_file(part).items()}
    except (OSError, SafetensorError) as error:
        raise InputError(f"The weights in {folder} can't be loaded: {error}") from None
