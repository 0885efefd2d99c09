"""Tree attention on a GPU: lists the blocks of keys that each block of queries sees, and runs the kernels.

Tensor names end in their shape: Q queries, K keys, H heads, D head size.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from freewheel.model.attention import kernel
from freewheel.model.attention.options import AttentionOptions
from freewheel.model.attention.tree import Tree, Window

LARGEST_BLOCK = 128


@dataclass(frozen=True)
class Launch:
    """A program owns one block of `own` rows, and loops over blocks of `other` rows."""

    own: int
    other: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Launches:
    """The three kernels hold different tensors in shared memory, so each is tuned apart."""

    forward: Launch
    query_gradient: Launch
    key_gradient: Launch


HOPPER = Launches(Launch(128, 64, 8, 3), Launch(128, 64, 8, 3), Launch(128, 64, 8, 2))
"""Kernel settings for heads of up to 128. Blocks of 64 with 4 warps were 11% to 21% faster on an H200, but
are untested."""


def choose_launches(head_size: int, device: torch.device) -> Launches:
    """Other GPUs have as little as 99 KB of shared memory, which the blocks of wide heads must fit too."""
    if head_size <= 128 and device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9:
        return HOPPER
    rows = max(16, min(64, 8192 // triton.next_power_of_2(head_size)))
    launch = Launch(rows, min(rows, 32), 4, 2)
    return Launches(launch, launch, launch)


class BlockedAttention:
    """Holds a tree's block lists on the GPU, for all the layers that have one kind of window."""

    def __init__(self, tree: Tree, window: Window | None, device: torch.device) -> None:
        self._device = device
        self._host_queries_2Q = _pad(np.stack([tree.first_visible_Q(window), tree.last_visible_Q]))
        # No query sees a padding key, whose end is 0. A padding query is past every key's end, and sees none.
        self._host_keys_3K = _pad(np.stack([tree.first_K, tree.end_K, tree.positions_K]))
        self.queries_2Q = self._upload(self._host_queries_2Q)
        self.keys_3K = self._upload(self._host_keys_3K)
        is_whole_table = np.array_equal(tree.table_rows_K, np.arange(len(tree.table_rows_K)))
        self._key_count = len(tree.table_rows_K)
        self._table_rows_K = None if is_whole_table else self._upload(tree.table_rows_K)
        self._lists: dict[tuple[int, int, bool], Tensor] = {}

    def __call__(
        self, query_QHD: Tensor, key_KHD: Tensor, value_KHD: Tensor, options: AttentionOptions
    ) -> Tensor:
        if self._table_rows_K is not None:
            key_KHD = key_KHD.index_select(0, self._table_rows_K)
            value_KHD = value_KHD.index_select(0, self._table_rows_K)
        elif len(key_KHD) > self._key_count:
            key_KHD = key_KHD[: self._key_count]
            value_KHD = value_KHD[: self._key_count]
        tensors = (part.contiguous() for part in (query_QHD, key_KHD, value_KHD))
        output_QHD: Tensor = _Function.apply(*tensors, options.sinks_H, options, self)  # type: ignore[no-untyped-call]
        return output_QHD

    def block_lists(self, launch: Launch, *, owns_keys: bool) -> Tensor:
        """For each own block: how many other blocks need no mask, how many it meets in all, and those."""
        key = (launch.own, launch.other, owns_keys)
        if key not in self._lists:
            if owns_keys:
                kinds = self._classify(launch.other, launch.own).T
            else:
                kinds = self._classify(launch.own, launch.other)
            counts = np.stack([(kinds == 0).sum(1), (kinds <= 1).sum(1)], axis=1)
            order = np.argsort(kinds, axis=1, kind="stable")
            self._lists[key] = self._upload(np.concatenate([counts, order], axis=1).astype(np.int32))
        return self._lists[key]

    def _classify(self, query_block: int, key_block: int) -> NDArray[np.int8]:
        """For each pair of blocks: 0 if every query sees every key, 1 if some may, and 2 if none does."""
        first_visible, positions = self._host_queries_2Q.reshape(2, -1, 1, query_block)
        first, end, key_positions = self._host_keys_3K.reshape(3, 1, -1, key_block)
        starts = np.arange(len(positions))[:, None] * query_block
        some = (first.min(-1) < starts + query_block) & (end.max(-1) > starts)
        some &= key_positions.min(-1) <= positions.max(-1)
        some &= key_positions.max(-1) >= first_visible.min(-1)
        every = (first.max(-1) <= starts) & (end.min(-1) >= starts + query_block)
        every &= key_positions.max(-1) <= positions.min(-1)
        every &= key_positions.min(-1) >= first_visible.max(-1)
        kinds: NDArray[np.int8] = 2 - some.astype(np.int8) - every.astype(np.int8)
        return kinds

    def _upload(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(self._device, non_blocking=True)


class _Function(torch.autograd.Function):
    """Joins the forward kernel and the two backward kernels for autograd."""

    @staticmethod
    def forward(
        context: Any,
        query_QHD: Tensor,
        key_KHD: Tensor,
        value_KHD: Tensor,
        sinks_H: Tensor | None,
        options: AttentionOptions,
        blocks: BlockedAttention,
    ) -> Tensor:
        count, heads, size = query_QHD.shape
        output_QHD = query_QHD.new_empty((count, heads, value_KHD.shape[2]))
        logsumexp_QH = query_QHD.new_empty((count, heads), dtype=torch.float32)
        tensors = (query_QHD, key_KHD, value_KHD, sinks_H, output_QHD, logsumexp_QH)
        launch = choose_launches(size, query_QHD.device).forward
        _run(kernel.forward, launch, tensors, options, blocks, owns_keys=False)
        context.save_for_backward(*tensors)
        context.options = options
        context.blocks = blocks
        return output_QHD

    @staticmethod
    def backward(context: Any, output_grad_QHD: Tensor) -> tuple[Tensor | None, ...]:
        query_QHD, key_KHD, value_KHD, sinks_H, output_QHD, logsumexp_QH = context.saved_tensors
        heads, size = query_QHD.shape[1:]
        launches = choose_launches(size, query_QHD.device)
        query_grad_QHD = torch.empty_like(query_QHD)
        # The first kernel leaves here each output's dot product with its gradient, which the second needs.
        dots_QH = torch.empty_like(logsumexp_QH)
        common = (query_QHD, key_KHD, value_KHD, output_grad_QHD.contiguous(), logsumexp_QH, dots_QH)
        tensors = (*common, output_QHD, query_grad_QHD)
        _run(kernel.query_gradient, launches.query_gradient, tensors, context.options, context.blocks, False)
        # Each query head writes its own rows, so there are no atomic sums and a replay gives the same bits.
        key_grad_KHD = key_KHD.new_empty((len(key_KHD), heads, size))
        value_grad_KHD = key_KHD.new_empty((len(key_KHD), heads, value_KHD.shape[2]))
        tensors = (*common, key_grad_KHD, value_grad_KHD)
        _run(kernel.key_gradient, launches.key_gradient, tensors, context.options, context.blocks, True)
        sinks_grad_H = None
        if sinks_H is not None:
            sinks_grad_H = -((sinks_H.float() - logsumexp_QH).exp() * dots_QH).sum(0).to(sinks_H.dtype)
        key_heads = key_KHD.shape[1]
        key_grad_KHD = key_grad_KHD.unflatten(1, (key_heads, -1)).sum(2)
        value_grad_KHD = value_grad_KHD.unflatten(1, (key_heads, -1)).sum(2)
        return query_grad_QHD, key_grad_KHD, value_grad_KHD, sinks_grad_H, None, None


def _run(
    function: Any,
    launch: Launch,
    tensors: tuple[Any, ...],
    options: AttentionOptions,
    blocks: BlockedAttention,
    owns_keys: bool,
) -> None:
    query_QHD, _, value_KHD = tensors[:3]
    query_count, heads, key_size = query_QHD.shape
    key_count, key_heads, value_size = value_KHD.shape
    lists = blocks.block_lists(launch, owns_keys=owns_keys)
    programs = triton.cdiv(key_count if owns_keys else query_count, launch.own)
    function[heads, programs](
        *tensors,
        blocks.queries_2Q,
        blocks.keys_3K,
        lists,
        query_count,
        key_count,
        blocks.queries_2Q.shape[1],
        blocks.keys_3K.shape[1],
        lists.shape[1],
        SCALE=options.scale,
        SOFTCAP=options.softcap,
        HEADS=heads,
        KEY_HEADS=key_heads,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        # Triton's matrix product needs powers of two, from 16 up.
        KEY_WIDTH=max(16, triton.next_power_of_2(key_size)),
        VALUE_WIDTH=max(16, triton.next_power_of_2(value_size)),
        OWN=launch.own,
        OTHER=launch.other,
        num_warps=launch.warps,
        num_stages=launch.stages,
    )


def _pad(table: NDArray[np.int32]) -> NDArray[np.int32]:
    return np.pad(table, ((0, 0), (0, -table.shape[1] % LARGEST_BLOCK)))
