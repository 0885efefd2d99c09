"""Sends weights to engines through collectives, one bucket at a time.

Each engine has a group of its own with one of the trainer's ranks. So the ranks send side by side, an engine
that dies breaks only its own group, and its replacement just gets a new one.
"""

import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from datetime import timedelta

import torch
from torch import Tensor

from freewheel.config.sections.workers import EngineSettings
from freewheel.model.policy import Policy
from freewheel.model.ranks import COLLECTIVE_TIMEOUT, local_shard, open_store
from freewheel.model.stored import stored_tensors
from freewheel.records import BroadcastInit
from freewheel.weight_sync.process_groups import Group, NcclGroup, TorchGroup


class _Link:
    """It works on a thread and a stream of its own, which the trainer can walk away from."""

    def __init__(self, device: torch.device, connect: Callable[[], Group]) -> None:
        self._thread = ThreadPoolExecutor(1, initializer=_use_own_stream, initargs=(device,))
        self._group = self._thread.submit(connect)

    def send(self, tensor: Tensor) -> Future[None]:
        return self._thread.submit(lambda: self._group.result().broadcast(tensor))

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        if self._group.done() and not self._group.cancelled() and not self._group.exception():
            threading.Thread(target=self._group.result().abort, daemon=True).start()


class Sender:
    """One of a trainer's ranks."""

    def __init__(self, policy: Policy, dtype: torch.dtype, settings: EngineSettings) -> None:
        self._policy, self._dtype, self._settings = policy, dtype, settings
        self._links: dict[str, _Link] = {}
        self._buckets: list[list[str]] = []
        room = 0.0
        for name, parameter in policy.trainable.items():
            if parameter.numel() > room:
                self._buckets.append([])
                room = settings.bucket_mb * 2**20 / dtype.itemsize
            self._buckets[-1].append(name)
            room -= parameter.numel()
        self._contents = [
            [each for name in names for each in self._describe(name)] for names in self._buckets
        ]
        self.buckets_sent = 0

    def open_group(self, engine: str, ranks: int, host: str) -> BroadcastInit:
        """Returns at once. The engine's earlier link is closed."""
        if engine in self._links:
            self._links.pop(engine).close()
        device, timeout = self._policy.device, timedelta(seconds=self._settings.timeout)
        broadcast_init = BroadcastInit(
            size=1 + ranks,
            backend="nccl" if device.type == "cuda" else "gloo",
            dtype=str(self._dtype).removeprefix("torch."),
            buckets=self._contents,
            name=f"freewheel-{os.urandom(4).hex()}",
        )
        store = open_store((host, 0), hosts=True, timeout=timeout)
        if self._settings.kind == "vllm":
            group = NcclGroup()
            self._links[engine] = _Link(device, lambda: group.connect(broadcast_init.size))
            return replace(broadcast_init, nccl_id=group.id)
        self._links[engine] = _Link(device, lambda: TorchGroup(broadcast_init, store, 0, timeout))
        return replace(broadcast_init, address=(host, store.port))

    def send(self, revision: int, engines: Sequence[str]) -> dict[str, str]:
        """To those of `engines` that this rank has invited. Returns what went wrong, for each that failed."""
        failures: dict[str, str] = {}
        for tensor in self._messages(revision):
            if tensor.is_cuda:
                torch.cuda.current_stream().synchronize()
            sends = {name: self._links[name].send(tensor) for name in engines if name in self._links}
            late = wait(sends.values(), self._settings.timeout).not_done
            for name, sending in sends.items():
                if sending in late or sending.exception():
                    self._links.pop(name).close()
                    failures[name] = (
                        f"it took no weights for {self._settings.timeout:g} s (engine.timeout)"
                        if sending in late
                        else str(sending.exception()).splitlines()[0]
                    )
            self.buckets_sent += 1
        return failures

    def _describe(self, name: str) -> list[tuple[str, tuple[int, ...]]]:
        shape = tuple(self._policy.trainable[name].shape)
        if self._settings.is_server:
            return [(part.name, part.shape) for part in stored_tensors(self._policy.model, name, shape)]
        return [(name, shape)]

    @torch.no_grad()
    def _messages(self, revision: int) -> Iterator[Tensor]:
        """Every bucket is filled in the same memory."""
        policy = self._policy
        buckets = [[policy.trainable[name] for name in names] for names in self._buckets]
        for bucket, views, parameters in _in_one_buffer(buckets, self._dtype, policy.device):
            # Each rank puts in its own rows, so the sum is the whole, and needs no further memory.
            bucket.zero_()
            for view, parameter in zip(views, parameters, strict=True):
                policy.ranks.shard(view).copy_(local_shard(parameter))
            policy.ranks.all_reduce(bucket)
            yield bucket
        if not self._settings.is_server:
            yield torch.tensor([revision], device=policy.device)


class Receiver:
    """An embedded engine's end."""

    def __init__(self, policy: Policy, broadcast_init: BroadcastInit) -> None:
        self._buckets = [[policy.trainable[name] for name, _ in each] for each in broadcast_init.buckets]
        self._dtype, self._device = getattr(torch, broadcast_init.dtype), policy.device
        self._group = TorchGroup(
            broadcast_init, open_store(broadcast_init.address, hosts=False), 1, COLLECTIVE_TIMEOUT
        )

    @torch.no_grad()
    def receive(self) -> int:
        """Returns the revision that came."""
        for bucket, views, parameters in _in_one_buffer(self._buckets, self._dtype, self._device):
            self._group.broadcast(bucket)
            for view, parameter in zip(views, parameters, strict=True):
                parameter.copy_(view)
        self._group.broadcast(stamp := torch.tensor([-1], device=self._device))
        return int(stamp)

    def close(self) -> None:
        self._group.abort()


def _in_one_buffer(
    buckets: list[list[Tensor]], dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[Tensor, list[Tensor], list[Tensor]]]:
    """Each bucket, its views in the shapes of its parameters, and those parameters."""
    sizes = [[math.prod(each.shape) for each in parameters] for parameters in buckets]
    buffer = torch.empty(max(map(sum, sizes)), dtype=dtype, device=device)
    for counts, parameters in zip(sizes, buckets, strict=True):
        bucket = buffer[: sum(counts)]
        runs = zip(bucket.split(counts), parameters, strict=True)
        yield bucket, [run.view(each.shape) for run, each in runs], parameters


def _use_own_stream(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream(device))
