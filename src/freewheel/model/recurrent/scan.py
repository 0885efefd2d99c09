"""The scan over a tree of runs, in plain torch and in fp32.

Runs are cut into chunks. What happens inside a chunk is computed for all chunks at once. Only the passing
of states goes step by step, for all the chunks at one depth together.
Tensor names end in their shape: N chunks, L their length, S sources, T tokens, H heads, K and V sizes.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from freewheel.model.recurrent.interface import ScanInputs
from freewheel.model.recurrent.runs import Runs

CHUNK_LENGTHS = (1, 4, 16, 64)
STATE_COST = 16
"""Passing a state on costs about as much as so many tokens of a chunk."""


@dataclass
class _Chunk:
    """Part of a run. All are padded to one length, so that they can be computed as a batch."""

    rows: range
    parent: int
    """The index of this chunk's parent among the chunks of the depth before, or among the sources."""
    ended_run: int | None


class ChunkedScan:
    """Holds a pass's chunks and their indices on the device, for all the layers that scan."""

    def __init__(self, runs: Runs, device: torch.device) -> None:
        sizes = np.array([len(run.rows) for run in runs.runs])
        length = min(CHUNK_LENGTHS, key=lambda length: _cost(sizes, length))
        levels = _cut(runs, length)
        chunks = [chunk for level in levels for chunk in level]
        rows_NL = np.full((len(chunks), length), sizes.sum())  # a row of zeros, which changes no state
        for index, chunk in enumerate(chunks):
            rows_NL[index, : len(chunk.rows)] = chunk.rows
        ends = [_run_ends(level) for level in levels]
        ended_runs = [chunk.ended_run for chunk in chunks if chunk.ended_run is not None]

        def upload(values: object) -> Tensor:
            return torch.from_numpy(np.asarray(values, dtype=np.int64)).to(device, non_blocking=True)

        self._counts = [len(level) for level in levels]
        self._rows_NL = upload(rows_NL)
        self._inverse_rows_T = upload(rows_NL.ravel().argsort()[: sizes.sum()])
        self._parents = upload([chunk.parent for chunk in chunks]).split(self._counts)
        self._ends = upload([index for level in ends for index in level]).split(
            [len(level) for level in ends]
        )
        self._run_order_R = upload(np.argsort(ended_runs))

    def __call__(self, inputs: ScanInputs, initial_SHKV: Tensor) -> tuple[Tensor, Tensor]:
        """The output of each token, and the state after each run."""
        with torch.autocast(initial_SHKV.device.type, enabled=False):
            return self._scan(inputs, initial_SHKV)

    def _scan(self, inputs: ScanInputs, state: Tensor) -> tuple[Tensor, Tensor]:
        query_NHLK = self._chunked(inputs.query_THK)
        key_NHLK = self._chunked(inputs.key_THK)
        update_NHLV = self._chunked(inputs.value_THV)
        log_decay_NHL1 = self._chunked(inputs.log_decay_TH[..., None]).cumsum(2)
        # From one token of a chunk to another. Masked first, since the other half could overflow.
        between_NHLL = (log_decay_NHL1 - log_decay_NHL1.mT).tril().exp().tril()
        readers_NHLK = query_NHLK * log_decay_NHL1.exp()
        if inputs.beta_TH is not None:
            # Each update depends on those before it in the chunk, which is a triangular system.
            beta_NHL1 = self._chunked(inputs.beta_TH[..., None])
            system_NHLL = (beta_NHL1 * key_NHLK) @ key_NHLK.mT * between_NHLL
            sides = beta_NHL1 * torch.cat([update_NHLV, key_NHLK * log_decay_NHL1.exp()], -1)
            solved = torch.linalg.solve_triangular(system_NHLL, sides, upper=False, unitriangular=True)
            update_NHLV, erasers_NHLK = solved.split([update_NHLV.shape[3], key_NHLK.shape[3]], -1)
            readers_NHLK = torch.cat([readers_NHLK, erasers_NHLK], 2)
        total_NH11 = log_decay_NHL1[:, :, -1:]
        writers_NHKL = (key_NHLK * (total_NH11 - log_decay_NHL1).exp()).mT
        by_level = (
            tensor.split(self._counts)
            for tensor in (readers_NHLK, update_NHLV, writers_NHKL, total_NH11.exp())
        )

        length = self._rows_NL.shape[1]
        from_states = []
        updates = []
        finals = []
        for parents, ends, readers, update, writers, decay in zip(
            self._parents, self._ends, *by_level, strict=True
        ):
            state = state.index_select(0, parents)
            read = readers @ state
            if inputs.beta_TH is not None:
                update = update - read[:, :, length:]
            state = state * decay + writers @ update
            from_states.append(read[:, :, :length])
            updates.append(update)
            finals.append(state.index_select(0, ends))
        output_NHLV = torch.cat(from_states) + (query_NHLK @ key_NHLK.mT * between_NHLL) @ torch.cat(updates)
        output_THV = output_NHLV.transpose(1, 2).flatten(0, 1).index_select(0, self._inverse_rows_T)
        return output_THV, torch.cat(finals).index_select(0, self._run_order_R)

    def _chunked(self, values_THD: Tensor) -> Tensor:
        gathered: Tensor = pad(values_THD, (0, 0, 0, 0, 0, 1)).index_select(0, self._rows_NL.flatten())
        return gathered.view(*self._rows_NL.shape, *values_THD.shape[1:]).transpose(1, 2).float().contiguous()


def _cost(run_sizes: NDArray[np.int64], length: int) -> int:
    """The cost, in tokens, of a scan in chunks of `length`.

    Long chunks need more padding, short ones more steps.
    """
    chunks = (run_sizes + length - 1) // length
    return int(chunks.sum()) * (length + STATE_COST)


def _run_ends(level: list[_Chunk]) -> list[int]:
    return [index for index, chunk in enumerate(level) if chunk.ended_run is not None]


def _cut(runs: Runs, length: int) -> list[list[_Chunk]]:
    """The chunks at each depth."""
    levels: list[list[_Chunk]] = []
    following: list[tuple[int, int]] = []
    """For each run, the depth and the parent of a chunk that follows it."""
    for index, run in enumerate(runs.runs):
        depth, parent = following[run.parent] if run.depth else (0, run.parent)
        for start in range(0, len(run.rows), length):
            if depth == len(levels):
                levels.append([])
            ended_run = index if start + length >= len(run.rows) else None
            levels[depth].append(_Chunk(run.rows[start : start + length], parent, ended_run))
            parent = len(levels[depth]) - 1
            depth += 1
        following.append((depth, parent))
    return levels
