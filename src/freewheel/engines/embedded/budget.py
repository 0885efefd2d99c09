"""How many tokens an engine's cache holds."""

import torch

from freewheel.engines.embedded.kv_cache import bytes_per_token
from freewheel.errors import InputError
from freewheel.model.policy import Policy

GB = 2**30
CPU_GB = 2.0
# The tree's Python objects cost about 150 bytes a token, which a tiny model would otherwise run up.
MAX_DEFAULT_TOKENS = 2**21


def cache_capacity(
    policy: Policy, dtype: torch.dtype, cache_gb: float | None, share: float, longest: int, section: str
) -> int:
    """`cache_gb` if it is set, else `share` of the device. Either way an episode of `longest` must fit."""
    token_bytes = bytes_per_token(policy, dtype)
    if cache_gb is not None:
        capacity = int(cache_gb * GB / token_bytes)
        if capacity < longest:
            raise InputError(
                f"{section}.cache_gb = {cache_gb:g} holds {capacity} tokens, "
                f"but an episode may have {longest}. "
                f"Raise it to {longest * token_bytes * 1.01 / GB:.3g}, or lower max_episode_tokens."
            )
        return capacity
    if policy.device.type == "cuda":
        weights = dtype.itemsize * policy.model.num_parameters()
        budget = share * torch.cuda.get_device_properties(policy.device).total_memory - weights
    else:
        budget = share * CPU_GB * GB
    return max(longest, min(int(budget / token_bytes), MAX_DEFAULT_TOKENS))
