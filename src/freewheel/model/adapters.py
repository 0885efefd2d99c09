"""LoRA through peft. The adapters go into the model in place, and only they are trained, synced and saved."""

import zlib
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from freewheel.config.sections.model import LoraSettings
from freewheel.errors import InputError, suggest
from freewheel.extras import import_extra
from freewheel.model.body import find_body, outside_body
from freewheel.model.folder import ADAPTER_WEIGHTS

WITHOUT_OUT_PROJ = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
"""peft refuses to adapt `out_proj` in these, since their fused kernels read its weight directly."""


class Adapters:
    """Holds peft's wrapper of the model, so that nothing else has to import the optional package."""

    def __init__(self, model: Any, settings: LoraSettings) -> None:
        self._peft = import_extra("peft", "lora", "[lora]")
        head = model.get_output_embeddings()
        layers = {
            name.rpartition(".")[2]
            for name, module in find_body(model).named_modules()
            if isinstance(module, nn.Linear | Conv1D) and module is not head
        }
        if model.config.model_type in WITHOUT_OUT_PROJ:
            layers.discard("out_proj")
        for target in settings.targets:
            if target not in layers:
                raise InputError(
                    f"lora.targets: no linear layer '{target}' can be adapted. {suggest(target, layers)}"
                )
        config = self._peft.LoraConfig(
            r=settings.rank,
            lora_alpha=settings.alpha,
            target_modules=settings.targets or sorted(layers),
            exclude_modules=outside_body(model),
            task_type="CAUSAL_LM",
        )
        self._wrapped = self._peft.get_peft_model(model, config).eval()
        for name, parameter in model.named_parameters():
            if is_adapter(name):
                parameter.detach().copy_(initial_value(name, parameter.shape))
        for layer in model.modules():
            if type(layer) is self._peft.tuners.lora.Linear:
                layer.forward = partial(_adapted_linear, layer)

    def off(self) -> AbstractContextManager[None]:
        context: AbstractContextManager[None] = self._wrapped.disable_adapter()
        return context

    def save(self, folder: Path, weights: dict[str, Tensor]) -> None:
        self._wrapped.active_peft_config.save_pretrained(str(folder))
        save_file(weights, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})

    def load(self, folder: Path) -> None:
        self._peft.set_peft_model_state_dict(self._wrapped, load_file(folder / ADAPTER_WEIGHTS))


def _adapted_linear(layer: Any, input: Tensor) -> Tensor:
    """In place of peft's, which computes in fp32 and makes three more passes over the layer's output."""
    outputs: Tensor = layer.base_layer(input)
    if layer.disable_adapters:
        return outputs
    down = layer.lora_A["default"].weight.to(outputs.dtype)
    up = layer.lora_B["default"].weight.to(outputs.dtype)
    low_rank = input.flatten(0, -2).to(outputs.dtype) @ down.T
    sums = torch.addmm(outputs.flatten(0, -2), low_rank, up.T, alpha=layer.scaling["default"])
    return sums.view_as(outputs)


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def stored_name(name: str) -> str:
    """What peft calls an adapter's parameter in a file."""
    return f"base_model.model.{name.replace('.default.', '.')}"


def initial_value(name: str, shape: torch.Size) -> Tensor:
    """peft's distribution, seeded by name: every trainer of a run must begin alike, however it is sharded."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def merge_adapters(model: Any, folder: Path) -> Any:
    """`model` with the adapters that are saved in `folder` added into its weights."""
    peft = import_extra("peft", "lora", f"The adapters in {folder}")
    wrapped = peft.PeftModel.from_pretrained(model, str(folder))
    return wrapped.merge_and_unload().requires_grad_(True)
