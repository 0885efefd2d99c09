"""Triton kernels for decoding on a GPU, which read keys and values where they lie in the cache.

Tensor names end in their shape: S sequences, P parts of a path, K cache slots, H heads, D head size.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from freewheel.model.attention.kernel import LOG2_E, load_rows, scores_of, store_rows
from freewheel.model.attention.options import AttentionOptions

# With fewer programs than this a GPU is underused, so each path is then cut into parts.
WANTED_PROGRAMS = 512
MAX_PARTS = 32
KEY_BLOCK = 64
WARPS = 4
STAGES = 3


def store_in_cache(
    key_SHD: Tensor, value_SHD: Tensor, key_KHD: Tensor, value_KHD: Tensor, slots_S: Tensor
) -> None:
    """One launch in place of torch's two, each of which takes longer than this."""
    key_size = key_KHD[0].numel()
    value_size = value_KHD[0].numel()
    _store[(len(slots_S),)](
        key_SHD.contiguous(),
        value_SHD.contiguous(),
        key_KHD,
        value_KHD,
        slots_S,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        WIDTH=triton.next_power_of_2(max(key_size, value_size)),
    )


def paged_attention(
    query_SHD: Tensor,
    key_KHD: Tensor,
    value_KHD: Tensor,
    options: AttentionOptions,
    paths: Tensor,
    starts: Tensor,
) -> Tensor:
    """Sequence s attends to the slots `paths[starts[s] : starts[s + 1]]`. No shape depends on those."""
    count, heads, key_size = query_SHD.shape
    _, key_heads, value_size = value_KHD.shape
    parts = max(1, min(MAX_PARTS, WANTED_PROGRAMS // (count * key_heads)))
    output_SHPD = query_SHD.new_empty((count, heads, parts, value_size), dtype=torch.float32)
    log_mass_SHP = query_SHD.new_empty((count, heads, parts), dtype=torch.float32)
    # Triton's matrix product needs powers of two, from 16 up.
    key_width = max(16, triton.next_power_of_2(key_size))
    value_width = max(16, triton.next_power_of_2(value_size))
    _attend_part[key_heads, count, parts](
        query_SHD.contiguous(),
        key_KHD,
        value_KHD,
        paths,
        starts,
        output_SHPD,
        log_mass_SHP,
        SCALE=options.scale,
        SOFTCAP=options.softcap,
        WINDOW=options.window.size if options.window else None,
        IS_CHUNKED=bool(options.window and options.window.is_chunked),
        PARTS=parts,
        KEY_HEADS=key_heads,
        GROUP=heads // key_heads,
        GROUP_WIDTH=max(16, triton.next_power_of_2(heads // key_heads)),
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        KEY_WIDTH=key_width,
        VALUE_WIDTH=value_width,
        BLOCK=max(16, KEY_BLOCK * 128 // max(128, key_width)),  # wide heads must fit shared memory too
        num_warps=WARPS,
        num_stages=STAGES,
    )
    output_SHD = query_SHD.new_empty((count, heads, value_size))
    _join_parts[(count * heads,)](
        output_SHPD,
        log_mass_SHP,
        options.sinks_H,
        output_SHD,
        HEADS=heads,
        PARTS=parts,
        PARTS_WIDTH=triton.next_power_of_2(parts),
        SIZE=value_size,
        WIDTH=value_width,
        num_warps=1,
    )
    return output_SHD


@triton.jit
def _store(
    new_keys: tl.tensor,
    new_values: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    slot = tl.load(slots + row)
    columns = tl.arange(0, WIDTH)
    key = tl.load(new_keys + row * KEY_SIZE + columns, mask=columns < KEY_SIZE)
    value = tl.load(new_values + row * VALUE_SIZE + columns, mask=columns < VALUE_SIZE)
    tl.store(keys + slot * KEY_SIZE + columns, key, mask=columns < KEY_SIZE)
    tl.store(values + slot * VALUE_SIZE + columns, value, mask=columns < VALUE_SIZE)


@triton.jit
def _attend_part(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    paths: tl.tensor,
    starts: tl.tensor,
    outputs: tl.tensor,
    log_masses: tl.tensor,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
    PARTS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_WIDTH: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Softmax attention of one key head's query heads over one part of one path, block by block."""
    key_head = tl.program_id(0)
    sequence = tl.program_id(1)
    part = tl.program_id(2)
    path_start = tl.load(starts + sequence).to(tl.int32)
    path_end = tl.load(starts + sequence + 1).to(tl.int32)
    if IS_CHUNKED:
        path_start += (path_end - path_start - 1) // WINDOW * WINDOW
    elif WINDOW is not None:
        path_start = tl.maximum(path_start, path_end - WINDOW)
    length = tl.cdiv(tl.cdiv(path_end - path_start, PARTS), BLOCK) * BLOCK
    start = path_start + part * length
    end = tl.minimum(start + length, path_end)

    group_heads = tl.arange(0, GROUP_WIDTH)
    rows = (sequence * KEY_HEADS + key_head) * GROUP + group_heads
    query = load_rows(queries, rows, group_heads < GROUP, 0, 1, KEY_SIZE, KEY_WIDTH)
    max_score = tl.full((GROUP_WIDTH,), -1e30, tl.float32)
    mass = tl.zeros((GROUP_WIDTH,), tl.float32)
    total = tl.zeros((GROUP_WIDTH, VALUE_WIDTH), tl.float32)
    for block in range(start, end, BLOCK):
        offsets = block + tl.arange(0, BLOCK)
        slots = tl.load(paths + offsets, mask=offsets < end, other=0)
        key = load_rows(keys, slots, offsets < end, key_head, KEY_HEADS, KEY_SIZE, KEY_WIDTH)
        value = load_rows(values, slots, offsets < end, key_head, KEY_HEADS, VALUE_SIZE, VALUE_WIDTH)
        scores = scores_of(tl.dot(query, tl.trans(key)), SCALE, SOFTCAP)
        scores = tl.where((offsets < end)[None, :], scores, float("-inf"))
        new_max_score = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max_score[:, None])
        rescale = tl.exp2(max_score - new_max_score)
        mass = mass * rescale + tl.sum(weights, 1)
        total = tl.dot(weights.to(value.dtype), value, total * rescale[:, None])
        max_score = new_max_score

    mass = tl.maximum(mass, 1e-30)  # a part may be empty, and its maximum then gives it no weight
    store_rows(outputs, rows, group_heads < GROUP, part, total / mass[:, None], PARTS, VALUE_SIZE)
    tl.store(log_masses + rows * PARTS + part, max_score + tl.log2(mass), mask=group_heads < GROUP)


@triton.jit
def _join_parts(
    partial_outputs: tl.tensor,
    log_masses: tl.tensor,
    sinks: tl.tensor,
    outputs: tl.tensor,
    HEADS: tl.constexpr,
    PARTS: tl.constexpr,
    PARTS_WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Averages one head's parts by their mass. A sink adds mass and no value."""
    row = tl.program_id(0)
    parts = tl.arange(0, PARTS_WIDTH)
    log_mass = tl.load(log_masses + row * PARTS + parts, mask=parts < PARTS, other=float("-inf"))
    partial = load_rows(partial_outputs, row * PARTS + parts, parts < PARTS, 0, 1, SIZE, WIDTH)
    max_score = tl.max(log_mass, 0)
    weights = tl.exp2(log_mass - max_score)
    mass = tl.sum(weights, 0)
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + row % HEADS).to(tl.float32) * LOG2_E - max_score)
    output = tl.sum(partial * weights[:, None], 0) / mass
    columns = tl.arange(0, WIDTH)
    tl.store(outputs + row * SIZE + columns, output.to(outputs.dtype.element_ty), mask=columns < SIZE)
