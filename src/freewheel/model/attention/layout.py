"""The attention of one forward pass. Its indices and masks are built once, and every layer uses them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from freewheel.model.attention.interface import Attention
from freewheel.model.attention.options import AttentionOptions
from freewheel.model.attention.tiled import TiledAttention
from freewheel.model.attention.tree import Segment, Tree, Window
from freewheel.model.compiling import can_use_triton


class Layout:
    """Chooses the implementation for the device and dtype, and keeps one for each kind of window."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self._tree = Tree(segments)
        self._by_window: dict[Window | None, Attention] = {}

    def attend(
        self, query_QHD: Tensor, key_KHD: Tensor, value_KHD: Tensor, options: AttentionOptions
    ) -> Tensor:
        """`key_KHD` and `value_KHD` are the tables that the segments' paths point into."""
        if options.window not in self._by_window:
            self._by_window[options.window] = self._prepare(options, query_QHD)
        return self._by_window[options.window](query_QHD, key_KHD, value_KHD, options)

    def _prepare(self, options: AttentionOptions, query_QHD: Tensor) -> Attention:
        tree = self._tree.seeing_whole_images() if options.sees_whole_images else self._tree
        if query_QHD.dtype == torch.bfloat16 and can_use_triton(query_QHD.device):
            from freewheel.model.attention.blocked import BlockedAttention  # needs Triton

            return BlockedAttention(tree, options.window, query_QHD.device)
        return TiledAttention(tree, options.window, query_QHD.device)
