"""Reads the experts that a server chose for each token, into the routes that the trainer replays.

Array names end in their shape: T tokens, L layers, K experts for a token.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from freewheel.errors import InputError, RunError

COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
PER_TOKEN_KEYS = ("num_experts_per_tok", "top_k_experts")


@dataclass(frozen=True)
class ExpertLayout:
    """How many experts a layer of a mixture has, and how many of them a token goes to."""

    count: int
    per_token: int
    layers: int
    """Dense ones too."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ExpertLayout | None":
        """None for a dense model."""
        counts = [config[key] for key in COUNT_KEYS if config.get(key)]
        if not counts:
            return None
        per_token = [config[key] for key in PER_TOKEN_KEYS if config.get(key)]
        if not per_token:
            raise InputError(
                f"The model's config.json has no {PER_TOKEN_KEYS[0]}, so the experts that a server chose "
                "can't be read. Set trainer.routing_replay = false."
            )
        layers = config.get("num_hidden_layers") or len(config["layers_block_type"])
        return cls(counts[0], per_token[0], layers)

    def as_routes(self, chosen_TLK: NDArray[Any], positions: int, advice: str = "") -> bytes:
        """Empty unless it holds `positions` tokens. `advice` is for a server that recorded nothing."""
        if not positions or len(chosen_TLK) != positions:
            return b""
        chosen_TLK = np.sort(chosen_TLK)
        # A server lists every layer, with zeros where it recorded nothing. No router picks an expert twice.
        is_recorded_TL = np.all(np.diff(chosen_TLK) > 0, axis=-1)
        is_routed_L = is_recorded_TL.any(0)
        if not is_routed_L.any() or not is_recorded_TL[:, is_routed_L].all():
            raise RunError(
                f"It did not record the experts that it chose. {advice}"
                "To train without them, set trainer.routing_replay = false."
            )
        return chosen_TLK[:, is_routed_L].astype(np.uint8 if self.count <= 256 else np.int16).tobytes()
