"""How a trainer's ranks divide the weights, the batch, a sequence and a mixture's experts."""

import math
from dataclasses import dataclass
from typing import Literal

Axis = Literal["replicas", "shards", "context", "experts", "expert_shards"]


@dataclass(frozen=True)
class Mesh:
    """Names every axis once, for the controller and the ranks alike. Only a possible mesh can be made.

    The same ranks form three grids. In each, the ranks along the last axis are neighbours, since they
    exchange the most, and neighbours share a node.

        weights:  replicas x shards
        experts:  replicas x expert_shards x experts
        tokens:   data x context
    """

    ranks: int = 1
    replicas: int = 1
    """How many whole copies of the weights the ranks hold between them."""
    context: int = 1
    """How many ranks share the tokens of one pass."""
    experts: int = 1
    """How many ranks share a layer's experts."""

    def __post_init__(self) -> None:
        for keys, divisor in (
            ("replicas", self.replicas),
            ("context_parallel", self.context),
            ("expert_parallel", self.experts),
            ("replicas times expert_parallel", self.replicas * self.experts),
        ):
            if self.ranks % divisor:
                raise ValueError(
                    f"workers ({self.ranks}) must be a multiple of {keys} ({divisor}). "
                    f"Try trainer.workers={self.fewest_ranks * -(-self.ranks // self.fewest_ranks)}."
                )

    @property
    def fewest_ranks(self) -> int:
        """Any multiple of this many ranks can have these axes."""
        return math.lcm(self.context, self.replicas * self.experts)

    @property
    def axes(self) -> dict[Axis, int]:
        """The size of each axis along which ranks exchange tensors."""
        sizes: dict[Axis, int] = {
            "replicas": self.replicas,
            "shards": self.shards,
            "context": self.context,
            "experts": self.experts,
            "expert_shards": self.expert_shards if self.experts > 1 else 1,
        }
        return {axis: size for axis, size in sizes.items() if size > 1}

    @property
    def shards(self) -> int:
        """How many ranks hold one replica."""
        return self.ranks // self.replicas

    @property
    def expert_shards(self) -> int:
        """How many ranks of a replica compute the same experts, and so shard those between them."""
        return self.shards // self.experts

    @property
    def data(self) -> int:
        """How many micro-batches run at once."""
        return self.ranks // self.context
