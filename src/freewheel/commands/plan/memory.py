"""Estimates what a device has to hold, from a model's configuration alone."""

import math
from dataclasses import dataclass, replace
from typing import Any

from freewheel.config.recipe import Recipe
from freewheel.config.sections.model import TINY, TINY_MOE
from freewheel.engines.servers.experts import PER_TOKEN_KEYS
from freewheel.errors import InputError
from freewheel.model.folder import find_config
from freewheel.workers.trainer_memory import persistent_bytes

GB = 2**30
HEAD_BYTES = 3 * 4 * 2**28
"""A chunk of logits in fp32, with its log-probabilities and their gradient."""


@dataclass(frozen=True)
class ModelSize:
    """The sizes of a model that decide its memory use, counted in numbers and not in bytes."""

    layers: int
    width: int
    tables: int
    """The embeddings and the output head."""
    layer: float
    """The parameters of one layer."""
    experts: float
    """How many of those are in its experts."""
    activations: float
    """What one layer keeps of one token for the backward pass."""
    keys: int
    """The keys and values of one token."""
    context: int
    heads: int
    key_heads: int
    head_width: int
    expert_count: int
    """Of one layer."""
    chosen_experts: int
    """How many of those each token goes to."""

    @property
    def parameters(self) -> float:
        return self.tables + self.layers * self.layer

    def exchanged(self, ranks: int) -> int:
        """The queries, keys, values and outputs of one token and layer, if `ranks` ranks share the heads."""
        counts = (self.heads // ranks + (rank < self.heads % ranks) for rank in range(ranks))
        key_copies = self.heads // math.gcd(self.heads // self.key_heads, *counts)
        return 2 * (self.heads + key_copies) * self.head_width

    @classmethod
    def of_recipe(cls, recipe: Recipe) -> "ModelSize":
        model = recipe.model
        if model.name in (TINY, TINY_MOE):
            return cls.of(model.tiny.as_config(has_experts=model.name == TINY_MOE))
        return cls.of(find_config(model.name, model.revision))

    @classmethod
    def of(cls, config: dict[str, Any]) -> "ModelSize":
        try:
            layers = config["num_hidden_layers"]
            width = config["hidden_size"]
            heads = config["num_attention_heads"]
            vocabulary = config["vocab_size"]
            mlp = config["intermediate_size"]
        except KeyError as error:
            raise _lacking(str(error)) from None
        head = config.get("head_dim") or width // heads
        queries = heads * head
        key_heads = config.get("num_key_value_heads") or heads
        keys = 2 * key_heads * head
        total_mlp = mlp
        active_mlp = mlp
        experts = (
            config.get("num_experts") or config.get("num_local_experts") or config.get("n_routed_experts")
        )
        chosen = 0
        if experts:
            chosen = next(filter(None, map(config.get, PER_TOKEN_KEYS)), 0)
            if not chosen:
                raise _lacking(f"'{PER_TOKEN_KEYS[0]}'")
            expert_mlp = config.get("moe_intermediate_size") or mlp
            total_mlp = experts * expert_mlp
            active_mlp = chosen * (expert_mlp + width // 2)
        return cls(
            layers=layers,
            width=width,
            tables=vocabulary * width * (1 if config.get("tie_word_embeddings") else 2),
            layer=width * (2 * queries + keys + 3 * total_mlp),
            experts=3 * width * total_mlp if experts else 0,
            activations=10 * width + 5 * (queries + keys) + 4 * active_mlp,
            keys=layers * keys,
            context=config.get("max_position_embeddings") or 2**31,
            heads=heads,
            key_heads=key_heads,
            head_width=head,
            expert_count=experts or 0,
            chosen_experts=chosen,
        )


@dataclass(frozen=True)
class Memory:
    """In GB, on each device, computing in bf16."""

    trainer: float
    engine: float
    """The least that an engine can run with, which leaves room for one episode of the greatest length."""
    colocated: float
    """A trainer's device while it generates."""


def estimate(recipe: Recipe, size: ModelSize, ranks: int) -> Memory:
    settings = recipe.trainer
    mesh = replace(settings.mesh, ranks=ranks)
    longest = min(size.context, max(source.max_episode_tokens for source in recipe.source))
    persistent = persistent_bytes(recipe.algorithm, recipe.lora)
    gradients = 0 if recipe.lora else 4
    # Two gathered layers, the tables, and the whole gradient of the larger of the two.
    layer = size.layer - size.experts + size.experts / mesh.experts
    gathered = 2 * (2 * layer + size.tables) + 6 * max(layer, size.tables) if ranks > 1 else 0
    # For each token: what waits for the backward pass, and what only the pass that is running needs.
    saved = size.layers * (4 * size.width if settings.activation_checkpointing else 2 * size.activations)
    running = saved + 4 * size.activations * settings.activation_checkpointing
    one_pass = running * max(settings.micro_batch_tokens, longest)
    # A held prefix also keeps its keys and values in bf16, and their gradients in fp32.
    beside_prefix = (saved + 6 * size.keys) * longest + running * settings.micro_batch_tokens // 2
    working = gathered + max(one_pass, beside_prefix) / mesh.context + HEAD_BYTES
    cache = 2 * longest * (size.keys + size.width)
    engine = (2 * size.parameters + cache) / recipe.engine.tensor_parallel
    shard = size.parameters / mesh.shards
    shares_weights = ranks == 1 and not recipe.engine.is_server
    return Memory(
        trainer=(shard * (persistent + gradients) + working) / GB,
        engine=engine / GB,
        colocated=(shard * persistent + (cache if shares_weights else engine)) / GB,
    )


def _lacking(key: str) -> InputError:
    return InputError(f"model.name: its config.json has no {key}, so its size can't be estimated.")
