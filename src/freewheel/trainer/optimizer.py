"""AdamW, optionally with Muon for the layers' matrices, behind one interface that can be checkpointed."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from freewheel.config.sections.workers import TrainerSettings
from freewheel.model.policy import Policy
from freewheel.model.ranks import local
from freewheel.trainer.muon import Muon


class Optimizer:
    def __init__(self, policy: Policy, settings: TrainerSettings, critic: nn.Module | None) -> None:
        self.settings = settings
        """All but `optimizer` may change between steps."""
        model, self._ranks = policy.model, policy.ranks
        self._wholes: dict[Tensor, Tensor] = {}
        """The parameter of each shard. Only shards are optimised, and in a lone trainer the two are one."""
        tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
        tables.add(id(model.get_output_embeddings().weight))
        for_muon: list[Tensor] = []
        matrices: list[Tensor] = []
        vectors: list[Tensor] = []
        for parameter in policy.trainable.values():
            if settings.optimizer == "muon" and parameter.ndim > 1 and id(parameter) not in tables:
                for_muon.append(self._shard(parameter))
            else:
                (matrices if parameter.ndim > 1 else vectors).append(self._shard(parameter))
        groups: list[dict[str, Any]] = [
            {"params": each}
            for each in (matrices, vectors, [*map(self._shard, critic.parameters())] if critic else [])
        ]
        self._parts: list[torch.optim.Optimizer] = [torch.optim.AdamW(groups, weight_decay=0.0, fused=True)]
        if for_muon:
            self._parts.append(Muon({each: self._wholes[each].shape for each in for_muon}, self._ranks))
        self._shards: list[Tensor] = [each for group in self._groups() for each in group["params"]]

    def step(self, lr_scale: float) -> float:
        """Clip, update and clear the gradients. Returns their norm; if that isn't finite, nothing moves."""
        for shard, whole in self._wholes.items():
            shard.grad = None if whole.grad is None else local(whole.grad)
        norm = self._norm([each.grad for each in self._shards if each.grad is not None])
        if math.isfinite(norm):
            if norm > self.settings.max_grad_norm:
                nn.utils.clip_grads_with_norm_(self._shards, self.settings.max_grad_norm, torch.tensor(norm))
            self._tune(lr_scale)
            for part in self._parts:
                part.step()
        for shard, whole in self._wholes.items():
            shard.grad = whole.grad = None
        return norm

    def weights_are_finite(self) -> bool:
        return math.isfinite(self._norm(self._shards))

    def move_state(self, device: torch.device) -> None:
        for part in self._parts:
            for state in part.state.values():
                state.update({name: value.to(device) for name, value in state.items()})

    def copy_state(self) -> dict[str, Tensor]:
        """The tensors that this rank is to write, whole."""
        parts = {}
        for number, part in enumerate(self._parts):
            for index, shard in enumerate(each for group in part.param_groups for each in group["params"]):
                for name, value in part.state.get(shard, {}).items():
                    parts[f"{number}.{index}.{name}"] = value, len(self._wholes[shard]) if value.ndim else 1
        return self._ranks.collect(parts)

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        states: list[dict[int, dict[str, Tensor]]] = [defaultdict(dict) for _ in self._parts]
        for key, value in tensors.items():
            number, index, name = key.split(".")
            states[int(number)][int(index)][name] = self._ranks.own_part(value).clone()
        for part, state in zip(self._parts, states, strict=True):
            part.state.clear()  # first, so that a device never holds both
            part.load_state_dict(part.state_dict() | {"state": dict(state)})

    def _shard(self, parameter: Tensor) -> Tensor:
        self._wholes[shard := local(parameter)] = parameter
        return shard

    @torch.no_grad()
    def _norm(self, shards: list[Tensor]) -> float:
        own = nn.utils.get_total_norm([each for each in shards if each.numel()])
        return math.hypot(*self._ranks.gather(float(own)))

    def _groups(self) -> list[dict[str, Any]]:
        return [group for part in self._parts for group in part.param_groups]

    def _tune(self, lr_scale: float) -> None:
        settings = self.settings
        critic_lr = settings.lr * 10 if settings.value_lr is None else settings.value_lr
        rates = (settings.lr, settings.lr, critic_lr, settings.muon_lr)
        decays = (settings.weight_decay, 0.0, 0.0, settings.weight_decay)
        for group, lr, decay in zip(self._groups(), rates, decays, strict=False):
            group.update(lr=lr * lr_scale, weight_decay=decay, betas=(settings.beta1, settings.beta2))
