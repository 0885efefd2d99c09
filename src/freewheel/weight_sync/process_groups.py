"""Collective groups that stand apart from the trainer's own, so that one can fail and harm nothing else."""

import ctypes
import os
import time
from datetime import timedelta
from typing import Any, Protocol

import torch
from torch import Tensor

from freewheel.model.ranks import COLLECTIVE_TIMEOUT
from freewheel.records import BroadcastInit

POLL_SECONDS = 0.0005
NCCL_UINT8 = 1
NCCL_FLOAT32 = 7
NCCL_SUM = 0


class Group(Protocol):
    """Lets the sender treat torch's groups and bare NCCL communicators alike."""

    def broadcast(self, tensor: Tensor) -> None:
        """From rank 0. It returns once the tensor may be used."""

    def abort(self) -> None:
        """From any thread, also while another is stuck in `broadcast`."""


class TorchGroup:
    """A `torch.distributed` process group for broadcasting weights.

    Its keys in the store are those of `init_process_group`'s helper, through which SGLang joins.
    """

    def __init__(self, broadcast_init: BroadcastInit, store: Any, rank: int, timeout: timedelta) -> None:
        name = broadcast_init.name
        self._on_gpu = broadcast_init.backend == "nccl"
        dist: Any = torch.distributed
        for prefix in (name, f"{name}/", "cuda/" if self._on_gpu else "cpu/"):
            store = dist.PrefixStore(prefix, store)
        if self._on_gpu:
            # At a time-out or a lost peer torch would end the whole process. The sender aborts instead.
            os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
            self._group = dist.ProcessGroupNCCL(store, rank, broadcast_init.size, COLLECTIVE_TIMEOUT)
        else:
            self._group = dist.ProcessGroupGloo(store, rank, broadcast_init.size, timeout)

    def broadcast(self, tensor: Tensor) -> None:
        self._group.broadcast([tensor.view(torch.uint8)]).wait()
        if self._on_gpu:
            _finish_stream()

    def abort(self) -> None:
        if self._on_gpu:  # gloo's own time-out ends its wait
            self._group.abort()


class _NcclId(ctypes.Structure):
    """`ncclUniqueId`, which NCCL takes by value."""

    _fields_ = (("content", ctypes.c_ubyte * 128),)


class NcclGroup:
    """A bare NCCL communicator, which is what vLLM joins. torch's has no way to hand out its id."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libnccl.so.2")  # torch has loaded it already
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._id = _NcclId()
        self._communicator = ctypes.c_void_p()
        self._call("ncclGetUniqueId", ctypes.byref(self._id))

    @property
    def id(self) -> bytes:
        return bytes(self._id)

    def connect(self, size: int) -> "NcclGroup":
        self._call("ncclCommInitRank", ctypes.byref(self._communicator), size, self._id, 0)
        # vLLM does this on every new communicator, and would hang without it.
        self._collective("ncclAllReduce", torch.zeros(1, device="cuda"), NCCL_FLOAT32, NCCL_SUM)
        return self

    def broadcast(self, tensor: Tensor) -> None:
        self._collective("ncclBroadcast", tensor.view(torch.uint8), NCCL_UINT8, 0)

    def abort(self) -> None:
        if self._communicator:
            self._library.ncclCommAbort(self._communicator)

    def _collective(self, name: str, tensor: Tensor, kind: int, option: int) -> None:
        data = ctypes.c_void_p(tensor.data_ptr())
        count = ctypes.c_size_t(tensor.numel())
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        self._call(name, data, data, count, kind, option, self._communicator, stream)
        _finish_stream()

    def _call(self, name: str, *arguments: Any) -> None:
        status = getattr(self._library, name)(*arguments)
        if status:
            raise RuntimeError(f"{name}: {self._library.ncclGetErrorString(status).decode()}")


def _finish_stream() -> None:
    """By polling, since a thread that waits inside CUDA can keep an abort from getting through."""
    while not torch.cuda.current_stream().query():
        time.sleep(POLL_SECONDS)
