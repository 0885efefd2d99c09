"""The layers with a state in one forward pass. Its indices are built once, and every layer uses them.

Tensor names end in their shape: S sources, R runs, T tokens, W a convolution's width, C channels.
"""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Literal, TypeAlias

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from freewheel.model.compiling import can_use_triton
from freewheel.model.recurrent.interface import ScanInputs
from freewheel.model.recurrent.runs import Runs
from freewheel.model.recurrent.scan import ChunkedScan

StateName: TypeAlias = tuple[int, Literal["convolution", "scan"]]
"""A layer's index, and which of its states. A convolution's is its last inputs. All are in fp32."""


class TreeRecurrence:
    """The `Recurrence` of trainers and engines alike. They differ only in where they keep states."""

    def __init__(
        self,
        runs: Runs,
        read: Callable[[StateName, tuple[int, ...]], Tensor],
        write: Callable[[StateName, Tensor], None],
    ) -> None:
        """`read` gives a state of that shape for each source, and `write` takes one for each run."""
        self._runs = runs
        self._read = read
        self._write = write
        self._taps: dict[int, tuple[Tensor, Tensor]] = {}
        self._scan: Callable[[ScanInputs, Tensor], tuple[Tensor, Tensor]] | None = None

    def convolve(self, layer: int, input_TC: Tensor, weight_CW: Tensor) -> Tensor:
        channels, width = weight_CW.shape
        if width not in self._taps:
            self._taps[width] = self._find_taps(width, input_TC.device)
        taps_WT, last_rows = self._taps[width]
        earlier = self._read((layer, "convolution"), (width - 1, channels))
        table = torch.cat([earlier.flatten(0, 1).to(input_TC.dtype), input_TC])
        last_inputs = table.index_select(0, last_rows).float().view(-1, width - 1, channels)
        self._write((layer, "convolution"), last_inputs)
        taps_WTC = table.index_select(0, taps_WT.flatten()).view(width, -1, channels)
        return (taps_WTC * weight_CW.T[:, None].float()).sum(0)

    def scan(self, layer: int, inputs: ScanInputs) -> Tensor:
        if self._scan is None:
            self._scan = self._prepare_scan(inputs.value_THV)
        _, heads, key_size = inputs.key_THK.shape
        initial_SHKV = self._read((layer, "scan"), (heads, key_size, inputs.value_THV.shape[2]))
        output_THV, final_RHKV = self._scan(inputs, initial_SHKV)
        self._write((layer, "scan"), final_RHKV)
        return output_THV

    def _prepare_scan(self, value_THV: Tensor) -> Callable[[ScanInputs, Tensor], tuple[Tensor, Tensor]]:
        if value_THV.dtype == torch.bfloat16 and can_use_triton(value_THV.device) and find_spec("fla"):
            from freewheel.model.recurrent.fused_scan import FusedScan  # needs the extra

            return FusedScan(self._runs, value_THV.device)
        return ChunkedScan(self._runs, value_THV.device)

    def _find_taps(self, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Each token's window and each run's last rows, in a table of the sources' inputs and the pass's."""
        earlier = np.arange(len(self._runs.sources) * (width - 1)).reshape(-1, width - 1)
        taps_TW = np.empty((sum(len(run.rows) for run in self._runs.runs), width), dtype=np.int64)
        last_rows: list[np.ndarray] = []
        for run in self._runs.runs:
            before = last_rows[run.parent] if run.depth else earlier[run.parent]
            rows = np.concatenate([before, earlier.size + np.arange(run.rows.start, run.rows.stop)])
            taps_TW[run.rows.start : run.rows.stop] = sliding_window_view(rows, width)
            last_rows.append(rows[1 - width :])
        taps_WT = torch.from_numpy(taps_TW.T.copy())
        all_last_rows = torch.from_numpy(np.concatenate(last_rows))
        return taps_WT.to(device, non_blocking=True), all_last_rows.to(device, non_blocking=True)
