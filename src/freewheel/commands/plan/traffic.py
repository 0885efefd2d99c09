"""What a trainer's ranks send each other in a step, and how long their links take to carry it."""

import math
from dataclasses import dataclass, replace

from freewheel.commands.plan.memory import GB, ModelSize
from freewheel.config.mesh import Mesh
from freewheel.config.recipe import Recipe

BF16_BYTES = 2
FP32_BYTES = 4


@dataclass(frozen=True)
class Links:
    """How the devices are connected. The speeds are in GB a second, in one direction."""

    node_devices: int
    link_gb: float
    """Of one device, to the others of its node."""
    network_gb: float
    """Of one node, which its devices share."""

    def ring_seconds(self, size: float, ranks: int, stride: int = 1) -> float:
        """For each rank to receive `size` bytes, in groups of `ranks` that are `stride` apart.

        A ring enters each node once, so the members on one node share what crosses the network.
        """
        on_node = max(1, self.node_devices // stride)
        crossing = size * self.node_devices / on_node if self._spans_nodes(ranks * stride) else 0.0
        return self._seconds(size, crossing)

    def all_to_all_seconds(self, size: float, ranks: int) -> float:
        """For each of `ranks` neighbours to receive `size` bytes, in equal parts from all the others."""
        if not self._spans_nodes(ranks):
            return self._seconds(size, 0.0)
        elsewhere = (ranks - min(self.node_devices, ranks - 1)) / (ranks - 1)
        return self._seconds(size, size * elsewhere * self.node_devices)

    def _spans_nodes(self, ranks: int) -> bool:
        return ranks > self.node_devices

    def _seconds(self, size: float, crossing: float) -> float:
        return max(size / self.link_gb, crossing / self.network_gb) / GB


@dataclass(frozen=True)
class Traffic:
    """The bytes that each rank receives under one mesh. Only a forward and a backward pass are counted."""

    mesh: Mesh
    dense: float
    """For each pass: the weights that it gathers and the gradients that it reduces, without split experts."""
    experts: float
    """The same for split experts."""
    replicas: float
    """For each pass: the gradients of the other replicas."""
    attention: float
    """For each of its tokens: what context parallelism exchanges."""
    routing: float
    """For each of its tokens: what expert parallelism exchanges."""

    @classmethod
    def of(cls, recipe: Recipe, size: ModelSize, ranks: int) -> "Traffic":
        mesh = replace(recipe.trainer.mesh, ranks=ranks)
        gradient_bytes = 0 if recipe.lora else FP32_BYTES
        # Weights are gathered for the forward pass, and again for the backward pass.
        parameter_bytes = 2 * BF16_BYTES + gradient_bytes
        split = size.layers * size.experts if mesh.experts > 1 else 0
        # Activations go out and gradients come back. Checkpointing repeats the former.
        activation_bytes = size.layers * BF16_BYTES * (3 if recipe.trainer.activation_checkpointing else 2)
        # The rows of the output head are spread once more. Every token is counted as having one.
        context_bytes = size.exchanged(mesh.context) * activation_bytes + 2 * size.width * BF16_BYTES
        return cls(
            mesh=mesh,
            dense=(size.parameters - split) * parameter_bytes * _from_others(mesh.shards),
            experts=split / mesh.experts * parameter_bytes * _from_others(mesh.expert_shards),
            replicas=size.parameters / mesh.shards * gradient_bytes * 2 * _from_others(mesh.replicas),
            attention=context_bytes * _from_others(mesh.context),
            routing=2 * size.chosen_experts * size.width * activation_bytes * _from_others(mesh.experts),
        )

    def seconds_per_pass(self, links: Links) -> float:
        mesh = self.mesh
        seconds = links.ring_seconds(self.dense, mesh.shards)
        seconds += links.ring_seconds(self.experts, mesh.expert_shards, stride=mesh.experts)
        return seconds + links.ring_seconds(self.replicas, mesh.replicas, stride=mesh.shards)

    def seconds_per_token(self, links: Links) -> float:
        seconds = links.all_to_all_seconds(self.attention, self.mesh.context)
        return seconds + links.all_to_all_seconds(self.routing, self.mesh.experts)


class TrainingTime:
    """How long one size of trainer takes for a batch."""

    def __init__(self, recipe: Recipe, traffic: Traffic, links: Links) -> None:
        self._settings = recipe.trainer
        self._context = traffic.mesh.context
        self._seconds_per_pass = traffic.seconds_per_pass(links)
        self.exchange_seconds = traffic.seconds_per_token(links) * recipe.trainer.epochs
        """For each of a rank's tokens, over all epochs."""

    def seconds(self, tokens: float, episode_tokens: float, train_seconds: float) -> float:
        """For a rank that has `tokens` of a batch whose episodes have `episode_tokens` on average.

        FSDP moves weights and gradients while it computes. An exchange of activations holds the pass up.
        """
        settings = self._settings
        pass_tokens = max(settings.micro_batch_tokens, episode_tokens) / self._context
        passes_per_update = math.ceil(tokens / settings.minibatches / pass_tokens)
        passes = passes_per_update * settings.minibatches * settings.epochs
        return max(tokens * train_seconds, passes * self._seconds_per_pass) + tokens * self.exchange_seconds


def _from_others(ranks: int) -> float:
    """The share of a group's tensor that one of its ranks doesn't hold."""
    return 1 - 1 / ranks
