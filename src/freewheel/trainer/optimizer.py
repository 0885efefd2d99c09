"""AdamW, optionally with Muon for the layers' matrices, behind one interface that can be checkpointed."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from freewheel.model.policy import Policy
from freewheel.recipe.workers import OptimizerSettings
from freewheel.trainer.muon import Muon

STATE_FILE = "optimizer.safetensors"


class Optimizer:
    def __init__(
        self, policy: Policy, settings: OptimizerSettings, critic: nn.Module | None, critic_lr: float
    ) -> None:
        self._max_norm = settings.max_grad_norm
        model = policy.model
        tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
        tables.add(id(model.get_output_embeddings().weight))
        for_muon: list[Tensor] = []
        matrices: list[Tensor] = []
        vectors: list[Tensor] = []
        for parameter in model.parameters():
            if settings.optimizer == "muon" and parameter.ndim == 2 and id(parameter) not in tables:
                for_muon.append(parameter)
            else:
                (matrices if parameter.ndim > 1 else vectors).append(parameter)
        groups: list[dict[str, Any]] = [
            {"params": matrices, "weight_decay": settings.weight_decay},
            {"params": vectors},
            {"params": list(critic.parameters()) if critic else [], "lr": critic_lr},
        ]
        betas = (settings.beta1, settings.beta2)
        self._parts: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(groups, lr=settings.lr, betas=betas, weight_decay=0.0, fused=True)
        ]
        if for_muon:
            self._parts.append(Muon(for_muon, lr=settings.muon_lr, weight_decay=settings.weight_decay))
        self._groups = [(group, group["lr"]) for part in self._parts for group in part.param_groups]
        self._parameters = [parameter for group, _ in self._groups for parameter in group["params"]]

    def step(self, lr_scale: float) -> float:
        """Clip, update and clear the gradients. Returns their norm; if that isn't finite, nothing moves."""
        norm = nn.utils.get_total_norm([each.grad for each in self._parameters if each.grad is not None])
        if norm.isfinite():
            if norm > self._max_norm:
                nn.utils.clip_grads_with_norm_(self._parameters, self._max_norm, norm)
            for group, full_lr in self._groups:
                group["lr"] = full_lr * lr_scale
            for part in self._parts:
                part.step()
        for parameter in self._parameters:
            parameter.grad = None
        return float(norm)

    def move_state(self, device: torch.device) -> None:
        for part in self._parts:
            for state in part.state.values():
                state.update({name: value.to(device) for name, value in state.items()})

    def save(self, folder: Path) -> None:
        tensors = {
            f"{number}.{index}.{name}": value.cpu()
            for number, part in enumerate(self._parts)
            for index, state in part.state_dict()["state"].items()
            for name, value in state.items()
        }
        save_file(tensors, folder / STATE_FILE)

    def load(self, folder: Path) -> None:
        states: list[dict[int, dict[str, Tensor]]] = [defaultdict(dict) for _ in self._parts]
        for key, value in load_file(folder / STATE_FILE).items():
            number, index, name = key.split(".")
            states[int(number)][int(index)][name] = value.clone()
        for part, state in zip(self._parts, states, strict=True):
            part.load_state_dict(part.state_dict() | {"state": dict(state)})
        # Loading replaces the groups' dicts.
        groups = [group for part in self._parts for group in part.param_groups]
        self._groups = [(group, full_lr) for group, (_, full_lr) in zip(groups, self._groups, strict=True)]
