"""Finds the layers that read text, which under a vision wrapper are only a part of the model."""

from typing import Any

from transformers import PreTrainedModel


def is_wrapper(model: Any) -> bool:
    return model.config.get_text_config() is not model.config


def find_body(model: Any) -> Any:
    """The module that turns tokens into last hidden states."""
    if is_wrapper(model):
        model = model.get_decoder()
    # Not `base_model`, which for Llama 4 is the whole model.
    for child in model.children():
        if isinstance(child, PreTrainedModel):
            return child
    return model


def freeze_towers(model: Any) -> None:
    """A wrapper's other parts, such as its vision tower and projector, are neither trained nor synced."""
    if is_wrapper(model):
        model.requires_grad_(False)
        find_body(model).requires_grad_(True)
        model.get_output_embeddings().requires_grad_(True)


def outside_body(model: Any) -> str | None:
    """For a wrapper, a pattern that matches the names of all modules but its body's."""
    if not is_wrapper(model):
        return None
    body = find_body(model)
    name = next(name for name, module in model.named_modules() if module is body)
    return rf"(?!{name}\.).*"
