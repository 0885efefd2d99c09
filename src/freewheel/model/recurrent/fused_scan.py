"""The scan over a tree of runs with flash-linear-attention's kernels: one call for the runs at each depth."""

from itertools import groupby

import numpy as np
import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.simple_gla import chunk_simple_gla
from torch import Tensor

from freewheel.model.recurrent.interface import ScanInputs
from freewheel.model.recurrent.runs import Runs


class FusedScan:
    """Takes the place of `ChunkedScan` in bf16 on a GPU, where the extra `fla` is installed."""

    def __init__(self, runs: Runs, device: torch.device) -> None:
        self._levels: list[tuple[Tensor, Tensor, Tensor]] = []
        """For each depth: its runs' parents, and where the runs start, on the device and on the host."""
        self._token_counts = []
        first_of_previous = first = 0
        for _, members in groupby(runs.runs, lambda run: run.depth):
            level = list(members)
            parents = torch.tensor([run.parent - first_of_previous for run in level])
            starts = torch.tensor([0, *(len(run.rows) for run in level)]).cumsum(0)
            self._levels.append((parents.to(device), starts.to(device), starts))
            self._token_counts.append(int(starts[-1]))
            first_of_previous = first
            first += len(level)
        self._rows_T = torch.from_numpy(np.concatenate([run.rows for run in runs.runs])).to(device)
        self._inverse_rows_T = self._rows_T.argsort()

    def __call__(self, inputs: ScanInputs, initial_SHKV: Tensor) -> tuple[Tensor, Tensor]:
        """The output of each token, and the state after each run."""
        dtype = inputs.value_THV.dtype
        tensors = [
            inputs.query_THK.to(dtype),
            inputs.key_THK.to(dtype),
            inputs.value_THV,
            inputs.log_decay_TH,
        ]
        kernel = chunk_simple_gla
        if inputs.beta_TH is not None:
            tensors.append(inputs.beta_TH)
            kernel = chunk_gated_delta_rule
        by_level = (tensor.index_select(0, self._rows_T).split(self._token_counts) for tensor in tensors)
        outputs = []
        finals = []
        state = initial_SHKV
        for (parents, starts, host_starts), *level in zip(self._levels, *by_level, strict=True):
            output, state = kernel(
                *(tensor[None] for tensor in level),
                scale=1.0,
                initial_state=state.index_select(0, parents),
                output_final_state=True,
                cu_seqlens=starts,
                cu_seqlens_cpu=host_starts,
            )
            outputs.append(output.squeeze(0))
            finals.append(state)
        return torch.cat(outputs).index_select(0, self._inverse_rows_T), torch.cat(finals)
