"""One decoding step of the layers with a state, on a GPU. No shape depends on which states are used.

Tensor names end in their shape: S sequences, W a convolution's width, C channels, H heads, K and V sizes.
"""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from freewheel.model.recurrent.interface import ScanInputs
from freewheel.model.recurrent.layout import StateName

VALUE_BLOCK = 32


class StepRecurrence:
    """Sequence s goes from the states in row `sources_S[s]` to row `targets_S[s]`, which no other reads."""

    def __init__(self, tables: Mapping[StateName, Tensor], sources_S: Tensor, targets_S: Tensor) -> None:
        self._tables = tables
        self._sources_S = sources_S
        self._targets_S = targets_S

    def convolve(self, layer: int, input_TC: Tensor, weight_CW: Tensor) -> Tensor:
        table = self._tables[layer, "convolution"]
        window_SWC = torch.cat([table.index_select(0, self._sources_S), input_TC[:, None]], 1)
        table.index_copy_(0, self._targets_S, window_SWC[:, 1:])
        return (window_SWC * weight_CW.T).sum(1)

    def scan(self, layer: int, inputs: ScanInputs) -> Tensor:
        count, heads, key_size = inputs.key_THK.shape
        value_size = inputs.value_THV.shape[2]
        output_SHV = inputs.value_THV.new_empty(inputs.value_THV.shape, dtype=torch.float32)
        _step[count * heads, triton.cdiv(value_size, VALUE_BLOCK)](
            inputs.query_THK.contiguous(),
            inputs.key_THK.contiguous(),
            inputs.value_THV.contiguous(),
            inputs.log_decay_TH.contiguous(),
            None if inputs.beta_TH is None else inputs.beta_TH.contiguous(),
            output_SHV,
            self._tables[layer, "scan"],
            self._sources_S,
            self._targets_S,
            HEADS=heads,
            KEY_SIZE=key_size,
            VALUE_SIZE=value_size,
            KEY_WIDTH=triton.next_power_of_2(key_size),
            BLOCK=VALUE_BLOCK,
        )
        return output_SHV


@triton.jit
def _step(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    log_decays: tl.tensor,
    betas: tl.tensor,
    outputs: tl.tensor,
    states: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Some columns of one head's state, read once and written once."""
    row = tl.program_id(0)
    sequence = row // HEADS
    key_dims = tl.arange(0, KEY_WIDTH)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_real = (key_dims < KEY_SIZE)[:, None] & (columns < VALUE_SIZE)[None, :]
    offsets = (row % HEADS * KEY_SIZE + key_dims[:, None]) * VALUE_SIZE + columns[None, :]
    query = tl.load(queries + row * KEY_SIZE + key_dims, mask=key_dims < KEY_SIZE, other=0.0).to(tl.float32)
    key = tl.load(keys + row * KEY_SIZE + key_dims, mask=key_dims < KEY_SIZE, other=0.0).to(tl.float32)
    update = tl.load(values + row * VALUE_SIZE + columns, mask=columns < VALUE_SIZE, other=0.0).to(tl.float32)
    source = states + tl.load(sources + sequence) * (HEADS * KEY_SIZE * VALUE_SIZE)
    state = tl.load(source + offsets, mask=is_real, other=0.0) * tl.exp(
        tl.load(log_decays + row).to(tl.float32)
    )
    if betas is not None:
        update = (update - tl.sum(state * key[:, None], 0)) * tl.load(betas + row).to(tl.float32)
    state += key[:, None] * update[None, :]
    target = states + tl.load(targets + sequence) * (HEADS * KEY_SIZE * VALUE_SIZE)
    tl.store(target + offsets, state, mask=is_real)
    tl.store(
        outputs + row * VALUE_SIZE + columns, tl.sum(state * query[:, None], 0), mask=columns < VALUE_SIZE
    )
