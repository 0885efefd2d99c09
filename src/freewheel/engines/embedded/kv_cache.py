"""The tensors behind the cache's slots, and the forward pass that fills them."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from freewheel.engines.embedded.decode_attention import DecodeAttention
from freewheel.engines.embedded.state_cache import SPARE_ROW, StateCache
from freewheel.image import FIRST_IMAGE_TOKEN
from freewheel.model.attention.interface import Attention, attention_dtype
from freewheel.model.attention.layout import Layout
from freewheel.model.attention.options import AttentionOptions
from freewheel.model.attention.tree import Segment
from freewheel.model.compiling import can_use_triton
from freewheel.model.policy import Policy
from freewheel.model.recurrent.interface import Recurrence
from freewheel.model.recurrent.runs import Runs

if TYPE_CHECKING:
    from freewheel.engines.embedded.graph_decoder import GraphDecoder

Work: TypeAlias = tuple[Sequence[int], Segment]
"""New tokens to compute, and the segment whose path they end."""


def bytes_per_token(policy: Policy, dtype: torch.dtype) -> int:
    """Recurrent states get as much memory as the slots do."""
    if policy.plain:  # transformers' cache, at the size that it has with full attention in every layer
        return int((1 + 2 * policy.body.config.num_hidden_layers) * policy.width * dtype.itemsize)
    return _bytes_per_slot(policy, dtype) * (2 if policy.state_shapes else 1)


def _bytes_per_slot(policy: Policy, dtype: torch.dtype) -> int:
    kv_numbers = sum(key.numel() + value.numel() for key, value in policy.kv_shapes.values())
    return int(kv_numbers * attention_dtype(policy.device, dtype).itemsize + policy.width * dtype.itemsize)


class KVCache:
    """Holds each slot's keys and values, and runs the model to fill them.

    A slot also keeps its token's last hidden state, so a cached sequence needs only the output head.
    """

    def __init__(self, policy: Policy, capacity: int, dtype: torch.dtype, *, graphs: bool) -> None:
        table_dtype = attention_dtype(policy.device, dtype)

        def table(shape: Sequence[int]) -> Tensor:
            return torch.empty(capacity + 1, *shape, dtype=table_dtype, device=policy.device)

        self._policy = policy
        self._layers = {layer: (table(key), table(value)) for layer, (key, value) in policy.kv_shapes.items()}
        self._hidden = torch.empty(capacity + 1, policy.width, dtype=dtype, device=policy.device)
        self._routing = policy.routing if policy.routing and policy.routing.is_readable else None
        shape = (capacity + 1, self._routing.row_bytes if self._routing else 0)
        self._routes = torch.empty(shape, dtype=torch.uint8, device=policy.device)
        # Requests read routes token by token, so a device's are mirrored on the host.
        self._host_routes = self._routes if self._routes.is_cpu else torch.empty(shape, dtype=torch.uint8)
        self.states = None
        if policy.state_shapes:
            self.states = StateCache(policy, capacity * _bytes_per_slot(policy, dtype))
        self._graphs: GraphDecoder | None = None
        if graphs and dtype == torch.bfloat16 and can_use_triton(policy.device):
            from freewheel.engines.embedded import graph_decoder  # needs Triton

            self._graphs = graph_decoder.GraphDecoder(
                policy.device, spare_slot=capacity, spare_state=SPARE_ROW
            )

    @property
    def capture_seconds(self) -> float:
        return self._graphs.capture_seconds if self._graphs else 0.0

    @property
    def holds_routes(self) -> bool:
        return self._routing is not None

    def routes(self, slots: Sequence[int]) -> bytes:
        return bytes(self._host_routes.numpy()[np.asarray(slots)].tobytes())

    def hidden(self, slots: Sequence[int]) -> Tensor:
        return self._hidden[torch.tensor(slots).to(self._policy.device, non_blocking=True)]

    def compute(self, work: Sequence[Work], branch_points: Collection[int] = ()) -> None:
        """Run the model once, on all the new tokens of a step.

        A layer stores all its keys before it attends, so a path may lead through slots of this same pass.
        Recurrent states are kept at each segment's end, and at the slots of `branch_points`.
        """
        decoding_work = [item for item in work if item[1].queries == 1]
        prefill_work = [item for item in work if item[1].queries > 1]
        # In this order, sequences that share a prefix are neighbours, and so read its keys together.
        prefill_work.sort(key=lambda item: item[1].path.tobytes())
        work = decoding_work + prefill_work
        tokens: list[int] = []
        positions: list[int] = []
        for new_tokens, segment in work:
            tokens += new_tokens
            positions += range(len(segment.path) - segment.queries, len(segment.path))
        slots = np.concatenate([segment.path[-segment.queries :] for _, segment in work])
        rows_3T = np.array([tokens, positions, slots])
        decoding = [segment.path for _, segment in decoding_work]
        segments = [segment for _, segment in work]
        fits_graph = not prefill_work and max(tokens) < FIRST_IMAGE_TOKEN
        rows_NT = rows_3T
        recurrence = None
        if self.states:
            runs = Runs(segments, branch_points)
            sources, targets = self.states.assign(runs, set(slots[: len(decoding)].tolist()))
            # A token that follows another of the same pass has to wait for that one's state.
            fits_graph = fits_graph and not runs.runs[-1].depth
            if self._graphs and fits_graph:
                rows_NT = np.vstack([rows_3T, np.empty((2, len(tokens)), dtype=rows_3T.dtype)])
                for run, target in zip(runs.runs, targets, strict=True):
                    rows_NT[3:, run.rows.start] = (sources[run.parent], target)
            else:
                recurrence = self.states.recurrence(runs, sources, targets)
        if self._graphs and fits_graph:
            rotary_3T = self._policy.vision.rotary_positions(segments) if self._policy.vision else None
            if rotary_3T is not None:
                rows_NT[1] = rotary_3T[0]  # for text the three are equal
            self._graphs.decode(self._decode, rows_NT, decoding)
        else:
            attention = self._attention(decoding, [segment for _, segment in prefill_work])
            self._forward(torch.from_numpy(rows_3T).to(self._policy.device), attention, recurrence, segments)
        if self._routing and self._host_routes is not self._routes:
            slots_T = torch.from_numpy(rows_3T[2])
            self._host_routes[slots_T] = self._routes[slots_T].cpu()

    def _attention(self, decoding: Sequence[NDArray[Any]], prefills: Sequence[Segment]) -> Attention:
        """The attention for a pass whose first rows decode, and whose other rows prefill."""
        if not decoding:
            return Layout(prefills).attend
        decode = self._graphs.attention(decoding) if self._graphs else DecodeAttention(decoding)
        if not prefills:
            return decode
        layout = Layout(prefills)

        def attend_both(query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
            decoded = decode(query[: len(decoding)], keys, values, options)
            prefilled = layout.attend(query[len(decoding) :], keys, values, options)
            return torch.cat([decoded, prefilled])

        return attend_both

    def _decode(self, rows_NT: Tensor, attention: Attention) -> None:
        """Inside a CUDA graph. After tokens, positions and slots come the states to read and to write."""
        from freewheel.engines.embedded.state_step import StepRecurrence  # needs Triton

        recurrence = StepRecurrence(self.states.tables, rows_NT[3], rows_NT[4]) if self.states else None
        self._forward(rows_NT[:3], attention, recurrence)

    def _forward(
        self,
        rows_3T: Tensor,
        attention: Attention,
        recurrence: Recurrence | None,
        segments: Sequence[Segment] = (),
    ) -> None:
        tokens_T, positions_T, slots_T = rows_3T

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
        ) -> Tensor:
            keys, values = self._layers[layer]
            if self._graphs:
                self._graphs.store(key, value, keys, values, slots_T)
            else:
                keys.index_copy_(0, slots_T, key)
                values.index_copy_(0, slots_T, value)
            return attention(query, keys, values, options)

        hidden_TW = self._policy.hidden(tokens_T, positions_T, attend, recurrence, segments=segments)
        self._hidden.index_copy_(0, slots_T, hidden_TW.to(self._hidden.dtype))
        if self._routing:
            self._routes.index_copy_(0, slots_T, self._routing.last_routes())
