"""A transformers causal model, split into a body that runs on packed tokens and a head."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, GenerationConfig, GradientCheckpointingLayer, PreTrainedModel
from transformers.utils import logging

from freewheel.config.sections.model import LoraSettings
from freewheel.errors import InputError
from freewheel.model.adapters import Adapters, merged, stored_name
from freewheel.model.attention.interface import Attend
from freewheel.model.attention.tree import Window
from freewheel.model.compiling import compile_layers
from freewheel.model.cpu_linear import speed_up_decoding
from freewheel.model.experts import autocast_experts
from freewheel.model.folder import CHAT_FILES, base_of, copy_files, read_config, refusal
from freewheel.model.ranks import SINGLE_RANK, local_shard
from freewheel.model.recurrent.interface import Recurrence
from freewheel.model.recurrent.layout import StateName
from freewheel.model.routing import find_routing
from freewheel.model.verification import Unsupported, adopt_packing

logging.disable_progress_bar()
Outputs = TypeVar("Outputs")


class Policy:
    ranks = SINGLE_RANK

    def __init__(
        self, folder: Path, device: torch.device, dtype: torch.dtype, lora: LoraSettings | None = None
    ) -> None:
        self.folder, self.device = folder, device
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self.model: Any = self._open(dtype)
        self.adapters = Adapters(self.model, lora) if lora else None
        self._settle()
        self.trainable: dict[str, Tensor] = {
            name: each for name, each in self.model.named_parameters() if each.requires_grad
        }
        autocast_experts(self.model)
        self.routing = find_routing(self.model)
        # Not `base_model`, which for Llama 4 is the whole model.
        self._body = next(
            (each for each in self.model.children() if isinstance(each, PreTrainedModel)), self.model
        )
        self.head: nn.Linear = self.model.get_output_embeddings()
        config = self.model.config
        self._logit_scale = (getattr(config, "logit_scale", 0) or 1) / (
            getattr(config, "logits_scaling", 0) or 1
        )
        self._logit_cap = getattr(config, "final_logit_softcapping", None)
        self.vocabulary_size, self.width = self.head.weight.shape
        self.is_compiled = False
        self.windows: dict[int, Window | None] = {}
        self.kv_shapes: dict[int, tuple[torch.Size, torch.Size]] = {}
        """For each layer, the shapes of one token's key and value."""
        self.state_shapes: dict[StateName, torch.Size] = {}
        """Likewise for the states of recurrent layers."""
        try:
            with torch.no_grad():
                adopt_packing(self)
        except (Unsupported, NotImplementedError, TypeError, ValueError, AttributeError) as error:
            raise refusal(str(self.folder), type(self.model).__name__, str(error)) from None

    @property
    def shards(self) -> dict[str, Tensor]:
        """This rank's rows of each trainable parameter."""
        return {name: local_shard(each) for name, each in self.trainable.items()}

    def run(self, work: Callable[[], Outputs]) -> Outputs:
        """One pass. A sharded model has its weights only inside `work`, which returns all that needs them."""
        return work()

    def shard_module(self, module: nn.Module) -> None:
        """Share a further module out among the ranks."""

    def load_reference(self, folder: Path, dtype: torch.dtype) -> "Policy":
        """Another model, held in the same way."""
        return Policy(folder, self.device, dtype)

    def hidden(
        self,
        tokens_T: Tensor,
        positions_T: Tensor,
        attend: Attend,
        recurrence: Recurrence | None,
        routes_TB: Tensor | None = None,
    ) -> Tensor:
        """The last hidden state of each packed token, through the experts of `routes_TB` if it is given."""
        if self.routing:
            self.routing.replay(routes_TB)
        output = self._body(
            input_ids=tokens_T[None],
            position_ids=positions_T[None],
            use_cache=False,
            attend=attend,
            windows=self.windows,
            recurrence=recurrence,
        )
        hidden_TW: Tensor = output.last_hidden_state[0]
        return hidden_TW

    def logits(self, hidden_TW: Tensor) -> Tensor:
        """In fp32, whatever the model computes in."""
        return self.finish_logits(self.head(hidden_TW))

    def finish_logits(self, raw_TV: Tensor) -> Tensor:
        """From the head's output."""
        logits_TV = raw_TV.float()
        if self._logit_scale != 1:
            logits_TV = logits_TV * self._logit_scale
        if self._logit_cap:
            logits_TV = (logits_TV / self._logit_cap).tanh() * self._logit_cap
        return logits_TV

    def computing_in(self, dtype: torch.dtype) -> torch.autocast:
        """A context in which fp32 weights compute in `dtype`."""
        # A cached cast would be captured into a CUDA graph, and each weight is used about once anyway.
        return torch.autocast(
            self.device.type, torch.bfloat16, dtype != self.model.dtype, cache_enabled=False
        )

    def without_adapters(self) -> AbstractContextManager[None]:
        return self.adapters.off() if self.adapters else nullcontext()

    def compile(self) -> None:
        """Call it before `checkpoint_activations`."""
        if not self.is_compiled:
            compile_layers(self._layers("compile"))
            self.is_compiled = True

    def checkpoint_activations(self) -> None:
        """Keep only each layer's input, and run the layer again in the backward pass.

        transformers' own switch works only in training mode, which would also turn dropout on.
        """
        for layer in self._layers("trainer.activation_checkpointing"):
            # Nothing random runs in a layer, and the generator can't be read during a graph capture.
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)

    def copy_weights(self, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
        """On the host. Tied weights stay tied. Under LoRA, only the adapters."""
        if self.adapters:
            return {
                stored_name(name): each.detach().to("cpu", copy=True) for name, each in self.trainable.items()
            }
        copies: dict[int, Tensor] = {}
        weights = self.model.state_dict(keep_vars=True)
        for weight in weights.values():
            if id(weight) not in copies:
                kind = dtype if isinstance(weight, nn.Parameter) else None
                copies[id(weight)] = weight.detach().to("cpu", kind, copy=True)
        return {name: copies[id(weight)] for name, weight in weights.items()}

    def save(self, folder: Path, weights: dict[str, Tensor] | None = None) -> None:
        """Write an ordinary Hugging Face folder, tokenizer included, with `weights` in place of its own."""
        if self.adapters:
            self.adapters.save(folder, weights or self.copy_weights())
        else:
            # Many published generation configs fail the check on saving. The original file is copied over.
            self.model.generation_config = GenerationConfig.from_model_config(self.model.config)
            self.model.save_pretrained(folder, state_dict=weights)
        copy_files(CHAT_FILES, self.folder, folder)

    def load(self, folder: Path) -> None:
        """Take the weights that `save` wrote."""
        if self.adapters:
            self.adapters.load(folder)
        else:
            self.model.load_state_dict(_load(folder, self.model.dtype).state_dict())

    def _open(self, dtype: torch.dtype) -> Any:
        return _load(self.folder, dtype)

    def _settle(self) -> None:
        self.model.to(self.device)
        if self.device.type == "cpu" and self.model.dtype == torch.float32:
            speed_up_decoding(self.model)

    def _layers(self, key: str) -> list[nn.Module]:
        layers: list[nn.Module] = [
            each for each in self.model.modules() if isinstance(each, GradientCheckpointingLayer)
        ]
        if not layers:
            raise InputError(f"{key}: {type(self.model).__name__} doesn't support it.")
        return layers


def _load(folder: Path, dtype: torch.dtype) -> Any:
    if base := base_of(folder):
        whole = merged(_load(base, dtype), folder)
        whole.name_or_path = str(folder)  # so that further adapters name this one as their base
        return whole
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, trust_remote_code=False, use_safetensors=True, output_loading_info=True
        )
    except ValueError as error:
        kind = read_config(folder).get("model_type", "unknown")
        raise refusal(str(folder), kind, str(error).splitlines()[0].split(". ")[0]) from None
    except (OSError, SafetensorError, RuntimeError) as error:
        raise InputError(f"The weights in {folder} can't be loaded: {error}") from None
    model, report = loaded
    if report["missing_keys"]:
        raise InputError(
            f"The weights in {folder} lack {sorted(report['missing_keys'])[0]}. Fetch them again."
        )
    return model
