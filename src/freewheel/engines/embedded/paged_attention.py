"""A Triton kernel for decoding on a GPU, which reads keys and values where they lie in the cache.

Tensor names end in their shape: S sequences, P parts of a path, K cache slots, H heads, D head size.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# With fewer programs than this a GPU is underused, so each path is then cut into parts.
WANTED_PROGRAMS = 512
MAX_PARTS = 16


def paged_attention(
    query_SHD: Tensor, key_KHD: Tensor, value_KHD: Tensor, scale: float, paths: Tensor, starts: Tensor
) -> Tensor:
    """Sequence s attends to the slots `paths[starts[s] : starts[s + 1]]`. No shape depends on those."""
    count, heads, size = query_SHD.shape
    key_heads = key_KHD.shape[1]
    parts = max(1, min(MAX_PARTS, WANTED_PROGRAMS // (count * key_heads)))
    output_SHPD = query_SHD.new_empty((count, heads, parts, size), dtype=torch.float32)
    log_mass_SHP = query_SHD.new_empty((count, heads, parts), dtype=torch.float32)
    _attend_part[count, key_heads, parts](
        query_SHD.contiguous(),
        key_KHD,
        value_KHD,
        paths,
        starts,
        output_SHPD,
        log_mass_SHP,
        scale,
        GROUP=heads // key_heads,
        SIZE=size,
        # Triton's matrix product needs powers of two, from 16 up.
        GROUP_BLOCK=max(16, triton.next_power_of_2(heads // key_heads)),
        SIZE_BLOCK=max(16, triton.next_power_of_2(size)),
        KEY_BLOCK=64,
    )
    return (output_SHPD * log_mass_SHP.softmax(-1)[..., None]).sum(2).to(query_SHD.dtype)


@triton.jit  # type: ignore[untyped-decorator]
def _attend_part(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    paths: tl.tensor,
    starts: tl.tensor,
    outputs: tl.tensor,
    log_masses: tl.tensor,
    scale: tl.float32,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
) -> None:
    """Softmax attention of one key head's query heads over one part of one path, block by block."""
    sequence, key_head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    key_heads, parts = tl.num_programs(1), tl.num_programs(2)
    path_start, path_end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    length = tl.cdiv(path_end - path_start, parts)
    start = path_start + part * length
    end = tl.minimum(start + length, path_end)

    members, dimensions = tl.arange(0, GROUP_BLOCK), tl.arange(0, SIZE_BLOCK)
    rows = (sequence * key_heads + key_head) * GROUP + members
    real = (members < GROUP)[:, None] & (dimensions < SIZE)[None, :]
    query = tl.load(queries + rows[:, None] * SIZE + dimensions[None, :], mask=real, other=0.0)

    peak = tl.full((GROUP_BLOCK,), -1e30, tl.float32)
    mass = tl.zeros((GROUP_BLOCK,), tl.float32)
    total = tl.zeros((GROUP_BLOCK, SIZE_BLOCK), tl.float32)
    for block in range(start, end, KEY_BLOCK):
        steps = block + tl.arange(0, KEY_BLOCK)
        slots = tl.load(paths + steps, mask=steps < end, other=0).to(tl.int64)
        places = (slots[:, None] * key_heads + key_head) * SIZE + dimensions[None, :]
        present = (steps < end)[:, None] & (dimensions < SIZE)[None, :]
        key = tl.load(keys + places, mask=present, other=0.0)
        value = tl.load(values + places, mask=present, other=0.0)
        scores = tl.where((steps < end)[None, :], tl.dot(query, tl.trans(key)) * scale, -1e30)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        mass = mass * shrink + tl.sum(weights, 1)
        total = total * shrink[:, None] + tl.dot(weights.to(value.dtype), value)
        peak = new_peak

    mass = tl.maximum(mass, 1e-30)  # a part may be empty, and its peak then gives it no weight
    results = rows * parts + part
    tl.store(outputs + results[:, None] * SIZE + dimensions[None, :], total / mass[:, None], mask=real)
    tl.store(log_masses + results, peak + tl.log(mass), mask=members < GROUP)
