"""The tensors behind the cache's slots, and the forward pass that fills them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from freewheel.model.attention import Layout, Segment
from freewheel.model.policy import Policy


def bytes_per_token(policy: Policy) -> int:
    numbers = policy.width + sum(key.numel() + value.numel() for key, value in policy.kv_shapes.values())
    return int(numbers * policy.model.dtype.itemsize)


class KVCache:
    """A slot also keeps its token's last hidden state, so a cached sequence needs only the output head."""

    def __init__(self, policy: Policy, capacity: int) -> None:
        def table(shape: Sequence[int]) -> Tensor:
            return torch.empty(capacity, *shape, dtype=policy.model.dtype, device=policy.device)

        self._policy = policy
        self._layers = {layer: (table(key), table(value)) for layer, (key, value) in policy.kv_shapes.items()}
        self._hidden = table([policy.width])

    def hidden(self, slots: Sequence[int]) -> Tensor:
        return self._hidden[torch.tensor(slots, device=self._policy.device)]

    def compute(self, work: Sequence[tuple[Sequence[int], Segment]]) -> None:
        """Run the model on new tokens, each run of which ends its segment's path.

        A layer stores all its keys before it attends, so a path may lead through slots of this same pass.
        """
        work = sorted(work, key=lambda item: item[1].queries > 1)
        tokens: list[int] = []
        positions: list[int] = []
        for new_tokens, segment in work:
            tokens += new_tokens
            positions += range(len(segment.path) - segment.queries, len(segment.path))
        slots = np.concatenate([segment.path[-segment.queries :] for _, segment in work])
        device = self._policy.device
        tokens_T, positions_T, slots_T = torch.from_numpy(np.array([tokens, positions, slots])).to(device)
        layout = Layout([segment for _, segment in work], device)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            keys, values = self._layers[layer]
            keys.index_copy_(0, slots_T, key)
            values.index_copy_(0, slots_T, value)
            return layout.attend(query, keys, values, scale)

        self._hidden.index_copy_(0, slots_T, self._policy.hidden(tokens_T, positions_T, attend))
