"""Packs a micro-batch so that a prefix shared by several sequences is computed once.

Tensor names end in their shape: T packed tokens, R rows that predict an action, A action tokens,
B bytes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from freewheel.model.attention.layout import Layout
from freewheel.model.attention.tree import Segment
from freewheel.model.head import Supports
from freewheel.model.vision.spans import find_spans
from freewheel.records import SequenceId, Trace, TraceOutline
from freewheel.trainer.prefixes import in_prefix_order, model_input, route_rows


def action_positions(trace: Trace | TraceOutline) -> NDArray[np.intp]:
    if isinstance(trace, Trace):
        return np.flatnonzero(np.frombuffer(trace.own_mask, dtype=np.int8)) + trace.inherited
    return np.flatnonzero(np.frombuffer(trace.action_mask, dtype=np.int8))


def _tensor(arrays: Sequence[NDArray[Any]], device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays, dtype=np.int64)).to(device, non_blocking=True)


def _supports(traces: list[Trace], device: torch.device) -> Supports | None:
    if not any(trace.supports for trace in traces):
        return None
    sizes = np.concatenate([trace.support_sizes or [0] * trace.action_tokens for trace in traces])
    tokens_S = torch.from_numpy(np.concatenate([trace.supports for trace in traces]))
    actions_S = torch.from_numpy(np.repeat(np.arange(len(sizes)), sizes))
    return Supports(tokens_S.to(device, torch.int64), actions_S.to(device, torch.int64))


def _with_images(segment: Segment, trace: Trace) -> Segment:
    return replace(segment, images=find_spans(trace.tokens, trace.images)) if trace.images else segment


class PassInput:
    """The tokens of one forward pass. Their keys are numbered after those of the cached prefixes."""

    def __init__(self, traced_segments: Sequence[tuple[Trace, Segment]], device: torch.device) -> None:
        tokens = []
        positions = []
        routes = []
        for trace, segment in traced_segments:
            end = len(segment.path)
            start = end - segment.queries
            tokens.append(model_input(trace, start, end))
            positions.append(np.arange(start, end))
            if trace.route_width:
                routes.append(route_rows(trace, start, end))
        self.tokens_T = _tensor(tokens, device)
        self.positions_T = _tensor(positions, device)
        self.routes_TB = torch.from_numpy(np.concatenate(routes)).to(device) if routes else None
        self.segments = [_with_images(segment, trace) for trace, segment in traced_segments]
        self.layout = Layout(self.segments)


def prefix_input(trace: Trace, start: int, end: int, device: torch.device) -> PassInput:
    """A slice of one sequence, whose earlier tokens are the first of the cached keys."""
    return PassInput([(trace, Segment(end - start, np.arange(end)))], device)


class Pack(PassInput):
    """A micro-batch as one pass's input, with the rows at which to read each action's log-probability.

    Actions are listed for every sequence, shared or not, since each has its own advantage.
    """

    def __init__(
        self,
        traces: Mapping[SequenceId, Trace],
        device: torch.device,
        cached_paths: Mapping[SequenceId, NDArray[Any]] | None = None,
        cached_rows: int = 0,
    ) -> None:
        """`cached_paths` says which of the chunks' `cached_rows` hold each sequence's first tokens."""
        self.sequence_ids: list[SequenceId] = []
        self.action_counts: list[int] = []
        traced_segments = []
        predictors = []
        actions = []
        path = np.empty(0, dtype=np.int64)
        next_row = cached_rows
        for sequence_id, length, shared in in_prefix_order(traces):
            trace = traces[sequence_id]
            path = path[:shared]
            if cached_paths and len(cached_paths[sequence_id]) > shared:
                path = cached_paths[sequence_id]
            added = length - len(path)
            path = np.concatenate([path, np.arange(next_row, next_row + added)])
            next_row += added
            if added:
                traced_segments.append((trace, Segment(added, path)))
            positions = action_positions(trace)
            predictors.append(path[positions - 1])
            actions.append(np.frombuffer(trace.own_tokens, dtype=np.int32)[positions - trace.inherited])
            self.sequence_ids.append(sequence_id)
            self.action_counts.append(len(positions))
        super().__init__(traced_segments, device)
        predictors_R, rows_A = np.unique(np.concatenate(predictors), return_inverse=True)
        self.predictors_R = _tensor([predictors_R], device)
        self.rows_A = _tensor([rows_A], device)
        self.actions_A = _tensor(actions, device)
        self.supports = _supports([traces[sequence_id] for sequence_id in self.sequence_ids], device)

    def by_sequence(self, values_A: Tensor) -> dict[SequenceId, Tensor]:
        """Detached, and on the host."""
        parts = values_A.detach().cpu().split(self.action_counts)
        return dict(zip(self.sequence_ids, parts, strict=True))

    def concatenate(self, values: Mapping[SequenceId, Tensor]) -> Tensor:
        """The inverse of `by_sequence`."""
        values_A = torch.cat([values[sequence_id] for sequence_id in self.sequence_ids])
        return values_A.to(self.tokens_T.device, non_blocking=True)
