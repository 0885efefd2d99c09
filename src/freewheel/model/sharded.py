"""A policy that FSDP2 spreads over several ranks. None of them ever holds the whole model."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig, AutoModelForCausalLM

from freewheel.config.sections.model import LoraSettings
from freewheel.errors import InputError
from freewheel.model.adapters import initial_value, is_adapter, stored_name
from freewheel.model.folder import (
    ADAPTER_WEIGHTS,
    CHAT_FILES,
    WEIGHTS_FILE,
    copy_files,
    read_config,
    refusal,
    refuse_adapters,
)
from freewheel.model.policy import Outputs, Policy
from freewheel.model.ranks import Ranks, local_shard
from freewheel.model.stored import Piece, map_tensors, stored_tensors


class _Root(nn.Module):
    """FSDP gathers the embeddings and the head only for the forward pass of the module that holds them."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Outputs]) -> Outputs:
        return work()


class ShardedPolicy(Policy):
    """Weights are kept in `dtype`, and gathered in `computes_in`."""

    def __init__(
        self,
        folder: Path,
        device: torch.device,
        dtype: torch.dtype,
        lora: LoraSettings | None,
        ranks: Ranks,
        computes_in: torch.dtype,
    ) -> None:
        refuse_adapters(folder, "A sharded trainer")
        self.ranks, self._computes_in = ranks, computes_in
        self._mesh = init_device_mesh(device.type, (ranks.count,))
        super().__init__(folder, device, dtype, lora)

    def run(self, work: Callable[[], Outputs]) -> Outputs:
        outputs: Outputs = self._root(work)
        return outputs

    def shard_module(self, module: nn.Module, dtype: torch.dtype = torch.float32) -> None:
        precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        unit: Any = fully_shard(module, mesh=self._mesh, mp_policy=precision, reshard_after_forward=True)
        # Each token's weight already holds the whole batch's normaliser.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)

    def load_reference(self, folder: Path, dtype: torch.dtype) -> Policy:
        return ShardedPolicy(folder, self.device, dtype, None, self.ranks, dtype)

    def copy_weights(self, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
        """Only those that this rank is to write."""
        if self.adapters:
            wholes = {
                name: self.ranks.unshard(local_shard(each), len(each))
                for name, each in self.trainable.items()
            }
            return {stored_name(name): whole.to("cpu", copy=True) for name, whole in wholes.items()}
        copies = {}
        for name, tensor in self._tensors.items():
            part = local_shard(tensor).to(dtype if isinstance(tensor, nn.Parameter) else None)
            whole = self.ranks.unshard(part, len(tensor)) if isinstance(tensor, nn.Parameter) else part
            if self._writers[name] == self.ranks.rank:
                for piece in self._pieces[name]:
                    run = whole.flatten()[piece.start : piece.end]
                    copies[piece.name] = run.view(piece.shape).to("cpu", copy=True)
        return copies

    def save(self, folder: Path, weights: dict[str, Tensor] | None = None) -> None:
        """Between them the ranks write an ordinary Hugging Face folder, which any number of them can read."""
        weights = self.copy_weights() if weights is None else weights
        if self.adapters:
            if self.ranks.rank == 0:
                super().save(folder, weights)
            return
        save_file(weights, folder / self.ranks.file_name(WEIGHTS_FILE), metadata={"format": "pt"})
        if self.ranks.rank == 0:
            files = {
                piece.name: self.ranks.file_name(WEIGHTS_FILE, self._writers[name])
                for name, pieces in self._pieces.items()
                for piece in pieces
            }
            (folder / f"{WEIGHTS_FILE}.index.json").write_text(
                json.dumps({"metadata": {}, "weight_map": files})
            )
            self.model.config.save_pretrained(folder)
            copy_files(CHAT_FILES, self.folder, folder)

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        if not self.adapters:
            self._read_rows(folder)
            return
        stored = map_tensors(folder, ADAPTER_WEIGHTS)
        for name, parameter in self.trainable.items():
            local_shard(parameter).copy_(self.ranks.shard(stored[stored_name(name)]))

    def _open(self, dtype: torch.dtype) -> Any:
        """With no memory behind its parameters. Buffers are real, since many are never stored."""

        def hollow(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
            return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"))

        with register_module_parameter_registration_hook(hollow):
            try:
                config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
                return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False).eval()
            except ValueError as error:
                kind = read_config(self.folder).get("model_type", "unknown")
                raise refusal(str(self.folder), kind, str(error).splitlines()[0].split(". ")[0]) from None

    @torch.no_grad()
    def _settle(self) -> None:
        self._root = _Root(self.model)
        for unit in (*self._layers("trainer.workers"), self._root):
            self.shard_module(unit, self._computes_in)
        buffers = {name: each.clone() for name, each in self.model.named_buffers()}
        self._root.to_empty(device=self.device)
        for name, buffer in self.model.named_buffers():
            buffer.copy_(buffers[name])
        stored = self.model.state_dict().keys()
        named = (*self.model.named_parameters(), *self.model.named_buffers())
        self._tensors = {name: each for name, each in named if name in stored and not is_adapter(name)}
        self._pieces = {
            name: stored_tensors(self.model, name, each.shape) for name, each in self._tensors.items()
        }
        self._writers = self.ranks.owners({name: each.numel() for name, each in self._tensors.items()})
        self._read_rows(self.folder)
        for name, parameter in self.model.named_parameters():
            if is_adapter(name):
                local_shard(parameter).copy_(self.ranks.shard(initial_value(name, parameter.shape)))

    def _read_rows(self, folder: Path) -> None:
        stored, prefix = map_tensors(folder, WEIGHTS_FILE), f"{self.model.base_model_prefix}."
        for name, tensor in self._tensors.items():
            target, is_cut = local_shard(tensor).view(-1), isinstance(tensor, nn.Parameter)
            first = self.ranks.rows(len(tensor)).start * tensor.shape[1:].numel() if is_cut else 0
            for piece in [Piece(name, tuple(tensor.shape))] if name in stored else self._pieces[name]:
                source = stored.get(piece.name, stored.get(piece.name.removeprefix(prefix)))
                if source is None or source.shape != piece.shape:
                    raise InputError(f"The weights in {folder} lack {piece.name}. Fetch them again.")
                start, end = max(first, piece.start), min(first + len(target), piece.end)
                if start < end:
                    target[start - first : end - first] = source.view(-1)[
                        start - piece.start : end - piece.start
                    ]
