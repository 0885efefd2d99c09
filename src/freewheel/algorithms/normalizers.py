"""From each episode's count of action tokens, the weight of one of its tokens in the loss.

The counts cover a whole update, so the loss does not depend on how that is cut into micro-batches.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def per_token(counts_E: Tensor) -> Tensor:
    return torch.ones(len(counts_E)) / counts_E.sum().clamp(min=1)


def per_sequence(counts_E: Tensor) -> Tensor:
    return 1 / (counts_E.clamp(min=1) * len(counts_E))


NORMALIZERS: dict[str, Callable[[Tensor], Tensor]] = {"token": per_token, "sequence": per_sequence}
