"""Decoding steps as CUDA graphs: one launch in place of the thousand small ones of a forward pass."""

import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from freewheel.engines.embedded.paged_attention import paged_attention, store_in_cache
from freewheel.model.attention.interface import Attention

Forward: TypeAlias = Callable[[Tensor, Attention], None]
"""Runs the model on rows of tokens, positions, slots and any states, with the given attention."""

SMALLEST_BATCH = 8

warnings.filterwarnings("ignore", message="Synchronization debug mode is a prototype")


class GraphDecoder:
    """Keeps a graph for each batch size that is a power of two. Padding writes to a spare slot."""

    store = staticmethod(store_in_cache)

    def __init__(self, device: torch.device, spare_slot: int, spare_state: int) -> None:
        self._device = device
        self._spare_slot = spare_slot
        self._spare_state = spare_state
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph | None, Tensor]] = {}
        self._paths = torch.empty(2**20, dtype=torch.int32, device=device)
        self._pool = torch.cuda.graph_pool_handle()
        self.capture_seconds = 0.0

    def attention(self, paths: Sequence[NDArray[Any]]) -> Attention:
        """The kernel without a graph, for the decoding sequences of a step that also prefills."""
        starts = torch.from_numpy(self._upload(paths)).to(self._device)
        return partial(paged_attention, paths=self._paths, starts=starts)

    def decode(self, forward: Forward, rows_NT: NDArray[np.int64], paths: Sequence[NDArray[Any]]) -> None:
        size = max(SMALLEST_BATCH, 1 << (len(paths) - 1).bit_length())
        inputs = np.zeros((len(rows_NT) + 1, size + 1), dtype=np.int64)
        inputs[2] = self._spare_slot
        inputs[3:] = self._spare_state
        inputs[:-1, : len(paths)] = rows_NT
        padding = [np.array([self._spare_slot])] * (size - len(paths))
        inputs[-1] = self._upload([*paths, *padding])
        if size in self._graphs:
            graph, static_inputs = self._graphs[size]
        else:
            graph = None
            static_inputs = torch.empty(inputs.shape, dtype=torch.int64, device=self._device)
        static_inputs.copy_(torch.from_numpy(inputs))
        attention = partial(paged_attention, paths=self._paths, starts=static_inputs[-1])
        run = partial(forward, static_inputs[:-1, :size], attention)
        if size not in self._graphs:
            run()  # also compiles the kernel, which can't happen during a capture
            started = time.monotonic()
            self._graphs[size] = self._capture(run), static_inputs
            self.capture_seconds += time.monotonic() - started
        elif graph is None:
            run()
        else:
            graph.replay()

    def _upload(self, paths: Sequence[NDArray[Any]]) -> NDArray[np.int64]:
        """Put the paths on the device, and return where each starts."""
        flat = torch.from_numpy(np.concatenate(paths, dtype=np.int32))
        if len(flat) > len(self._paths):
            self._paths = self._paths.new_empty(2 * len(flat))
            self._graphs.clear()  # they read the old buffer
            self._pool = torch.cuda.graph_pool_handle()
        self._paths[: len(flat)].copy_(flat)
        return np.cumsum([0, *map(len, paths)])

    def _capture(self, run: Callable[[], None]) -> torch.cuda.CUDAGraph | None:
        """None for a model that reads values back while it runs, as some mixtures of experts do."""
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except RuntimeError:
            # The same call has just succeeded, so it is the debug mode that refused it.
            return None
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            run()
        return graph
