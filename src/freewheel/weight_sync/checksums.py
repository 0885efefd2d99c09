"""Checksums of a policy's trainable tensors, which are the same however the tensors are sharded.

They cover the first few values of every row. That reaches each rank's shard and each expert, and reads one
cache line a row, where a sync moves the whole row.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import hardshrink

from freewheel.errors import RunError, some_names
from freewheel.model.policy import Policy
from freewheel.model.ranks import local_shard
from freewheel.records import WeightChecksums

COLUMNS = 16
SMALLEST_NORMAL = torch.finfo(torch.float32).tiny


def checksums_in(policy: Policy, dtype: torch.dtype) -> dict[str, int]:
    """Of each tensor, as it is once it has been rounded to `dtype`. All ranks do this together."""
    ranks = policy.ranks
    own = torch.stack([_own_checksum(policy, parameter, dtype) for parameter in policy.trainable.values()])
    by_rank: Sequence[list[int]] = ranks.all_gather(own.tolist())[: ranks.mesh.shards]  # the first replica's
    totals = [sum(parts) % 2**64 for parts in zip(*by_rank, strict=True)]
    return dict(zip(policy.trainable, totals, strict=True))


def check_checksums(policy: Policy, expected: WeightChecksums) -> None:
    """Raises unless an embedded engine's tensors are the trainer's."""
    found = checksums_in(policy, torch.float32)
    wrong = []
    for name, parameter in policy.trainable.items():
        sent = expected.rounded if parameter.dtype == torch.bfloat16 else expected.sent
        if found[name] != sent[name]:
            wrong.append(name)
    if wrong:
        raise RunError(
            f"After a sync, {len(wrong)} of its {len(found)} tensors are not the trainer's: "
            f"{some_names(wrong)}. If that goes on, choose another engine.weights."
        )


@torch.no_grad()
def _own_checksum(policy: Policy, parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum of the values' bits, each times an odd number for its row, so that swapped rows show."""
    shard = torch.atleast_1d(local_shard(parameter))
    values = shard[..., :COLUMNS].flatten(1) if shard.ndim > 1 else shard[:, None]
    # A broadcast sums the ranks' rows, which turns -0.0 into 0.0. Some devices flush subnormal values too.
    values = hardshrink(values.to(dtype).float(), SMALLEST_NORMAL)
    row_sums = values.view(torch.int32).sum(1)
    first_row = policy.ranks.shard_rows(parameter).start if parameter.ndim else 0
    rows = torch.arange(first_row, first_row + len(shard), device=shard.device)
    return torch.sum(row_sums * (2 * rows + 1))
