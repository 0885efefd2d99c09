"""What a trainer's rank does only in a rehearsal."""

import time

import torch
import torch.distributed as dist

from freewheel.config.mesh import Axis
from freewheel.errors import RunError
from freewheel.model.policy import Policy

BYTES = {"cpu": 2**23, "cuda": 2**27}
"""Large enough that a link's bandwidth counts, and that a fault of only large messages shows."""
ZERO_TENSOR_SCALE = 0.02
"""Stands for the size of the values of a tensor that begins as zeros, as half of LoRA's do."""


def try_collectives(policy: Policy, axis: Axis) -> float:
    """Each kind that training uses, with its result checked. Returns an all-reduce's bytes per second."""
    group = policy.ranks.group_along(axis)
    size = dist.get_world_size(group)
    own = dist.get_rank(group)
    device = policy.device
    columns = BYTES[device.type] // torch.float32.itemsize // size
    members = torch.arange(size, dtype=torch.float32, device=device)[:, None].expand(size, columns)

    def sent() -> torch.Tensor:
        """Row i is meant for member i, and says who sent it."""
        return (members + own * size).contiguous()

    def expect(kind: str, found: torch.Tensor, expected: torch.Tensor) -> None:
        if not torch.equal(found, expected):
            raise RunError(f"An {kind} along the axis '{axis}' gave it wrong numbers.")

    received = torch.empty(size, columns, device=device)
    dist.all_to_all_single(received, sent(), group=group)
    expect("all-to-all", received, members * size + own)
    dist.all_gather(list(received), sent()[0], group=group)
    expect("all-gather", received, members * size)
    total = torch.full_like(received, own)
    started = time.monotonic()
    dist.all_reduce(total, group=group)
    expect("all-reduce", total, torch.full_like(total, sum(range(size))))
    return total.nbytes / (time.monotonic() - started)


@torch.no_grad()
def add_noise(policy: Policy, size: float) -> None:
    """To every trainable tensor, `size` times as large as its values. All replicas get the same."""
    ranks = policy.ranks
    generator = torch.Generator(policy.device).manual_seed(hash((size, ranks.rank % ranks.mesh.shards)))
    for shard in policy.shards.values():
        if shard.numel():
            scale = float(shard.norm()) / shard.numel() ** 0.5 or ZERO_TENSOR_SCALE
            shard.add_(torch.empty_like(shard).normal_(generator=generator), alpha=size * scale)
