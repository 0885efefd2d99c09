"""How many tokens an engine's cache holds."""

import torch

from freewheel.config.sections.workers import InferenceSettings
from freewheel.engines.embedded.kv_cache import bytes_per_token
from freewheel.errors import InputError
from freewheel.model.policy import Policy

GB = 2**30
CPU_GB = 2.0
# The tree's Python objects cost about 150 bytes a token, which a tiny model would otherwise run up.
MAX_DEFAULT_TOKENS = 2**21


def plain_settings(settings: InferenceSettings, capacity: int, max_episode_tokens: int) -> InferenceSettings:
    """On the plain path sequences share no memory, and only whole prompts and single tokens are computed."""
    changes = {
        "max_running": min(settings.max_running, capacity // max_episode_tokens),
        "prefill_tokens": max(settings.prefill_tokens, max_episode_tokens),
        "guess_tokens": 0,
    }
    return settings.model_copy(update=changes)


def cache_capacity(
    policy: Policy,
    dtype: torch.dtype,
    cache_gb: float | None,
    memory_share: float,
    max_episode_tokens: int,
    section: str,
) -> int:
    """`cache_gb` if it is set, else `memory_share` of the device. Either way the longest episode must fit."""
    token_bytes = bytes_per_token(policy, dtype)
    if cache_gb is not None:
        capacity = int(cache_gb * GB / token_bytes)
        if capacity < max_episode_tokens:
            needed_gb = max_episode_tokens * token_bytes * 1.01 / GB
            raise InputError(
                f"{section}.cache_gb = {cache_gb:g} holds {capacity} tokens, "
                f"but an episode may have {max_episode_tokens}. "
                f"Raise it to {needed_gb:.3g}, or lower max_episode_tokens."
            )
        return capacity
    if policy.device.type == "cuda":
        weight_bytes = dtype.itemsize * policy.model.num_parameters()
        budget = memory_share * torch.cuda.get_device_properties(policy.device).total_memory - weight_bytes
    else:
        budget = memory_share * CPU_GB * GB
    return max(max_episode_tokens, min(int(budget / token_bytes), MAX_DEFAULT_TOKENS))
