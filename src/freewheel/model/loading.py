"""Loads a whole transformers model from a folder, with errors that a user can act on."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from freewheel.errors import InputError
from freewheel.model.adapters import merge_adapters
from freewheel.model.folder import base_of, has_vision_wrapper, read_config, unsupported_model


def load_model(folder: Path, dtype: torch.dtype) -> Any:
    """A folder of LoRA adapters gives their base model, with them merged in."""
    base = base_of(folder)
    if base:
        merged = merge_adapters(load_model(base, dtype), folder)
        merged.name_or_path = str(folder)  # so that further adapters name this one as their base
        return merged
    try:
        loaded: Any = auto_class(folder).from_pretrained(
            folder, dtype=dtype, trust_remote_code=False, use_safetensors=True, output_loading_info=True
        )
    except ValueError as error:
        raise rejected_by_transformers(folder, error) from None
    except (OSError, SafetensorError, RuntimeError) as error:
        raise InputError(f"The weights in {folder} can't be loaded: {error}") from None
    model, report = loaded
    if report["missing_keys"]:
        raise InputError(f"The weights in {folder} lack {min(report['missing_keys'])}. Fetch them again.")
    return model


def auto_class(folder: Path) -> Any:
    """For some wrappers transformers has a causal class too, but that drops the vision tower."""
    return AutoModelForImageTextToText if has_vision_wrapper(read_config(folder)) else AutoModelForCausalLM


def rejected_by_transformers(folder: Path, error: ValueError) -> InputError:
    """The message quotes only the error's first sentence, since the rest may list every architecture."""
    model_type = read_config(folder).get("model_type", "unknown")
    first_line, _, _ = str(error).partition("\n")
    first_sentence, _, _ = first_line.partition(". ")
    return unsupported_model(str(folder), model_type, first_sentence)
