"""The processes that share one model, each holding a shard (some rows) of every tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from freewheel.network import Address, listen, use_interface_toward

Item = TypeVar("Item")
COLLECTIVE_TIMEOUT = timedelta(days=1)
"""Whether a peer is dead or stuck is for the controller to say."""


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's rows, in the same memory."""
    if not hasattr(tensor, "to_local"):  # DTensor's module is too slow to import for an isinstance
        return tensor
    with torch.no_grad():
        shard: Tensor = tensor.to_local().detach()
    return shard


def open_store(address: Address, *, hosts: bool, timeout: timedelta = COLLECTIVE_TIMEOUT) -> Any:
    """Where a group's members find each other. By itself torch would listen on every interface."""
    use_interface_toward(address[0])
    store: Any = dist.TCPStore  # type: ignore[attr-defined]
    if not hosts:
        return store(*address, timeout=timeout)
    listener = listen(*address)
    host, port = listener.getsockname()[:2]
    return store(host, port, None, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach())


@dataclass(frozen=True)
class Ranks:
    """One process's place among the ranks, with collectives that do nothing when it is the only one.

    So the trainer has one code path for both cases. All ranks must make the same calls in the same order.
    """

    rank: int = 0
    count: int = 1

    def connect(self, address: Address, device: torch.device) -> None:
        is_gpu = device.type == "cuda"
        if is_gpu:
            torch.cuda.set_device(device)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if is_gpu else "gloo",
            store=open_store(address, hosts=self.rank == 0),
            rank=self.rank,
            world_size=self.count,
            timeout=COLLECTIVE_TIMEOUT,
            # Left to itself, torch binds the group to the GPU that has the rank's number.
            device_id=device if is_gpu else None,
        )

    def shard_rows(self, length: int) -> slice:
        """This rank's rows of a tensor of that length, cut as FSDP cuts it. The last ranks may get none."""
        rows_per_rank = self._rows_per_rank(length)
        start = min(length, self.rank * rows_per_rank)
        return slice(start, min(length, start + rows_per_rank))

    def shard(self, tensor: Tensor) -> Tensor:
        return tensor[self.shard_rows(len(tensor))] if tensor.ndim else tensor

    def unshard(self, shard: Tensor, length: int) -> Tensor:
        """The full tensor of that length, from every rank's shard."""
        if self.count == 1 or not shard.ndim:
            return shard
        padded = shard.new_empty(self.count, self._rows_per_rank(length), *shard.shape[1:])
        own = padded[self.rank]
        own[: len(shard)] = shard
        dist.all_gather(list(padded), own.clone())
        return padded.flatten(0, 1)[:length]

    def assign_writers(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """For each tensor, the rank that saves it. Every rank gets about as many numbers."""
        loads = [0] * self.count
        writers = {}
        for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
            rank = loads.index(min(loads))
            writers[name] = rank
            loads[rank] += sizes[name]
        return writers

    def gather_for_saving(self, shards: Mapping[str, tuple[Tensor, int]]) -> dict[str, Tensor]:
        """From each tensor's shard and full length, host copies of the full tensors that this rank saves."""
        sizes = {name: length * shard.shape[1:].numel() for name, (shard, length) in shards.items()}
        writers = self.assign_writers(sizes)
        copies = {}
        for name in sorted(shards):
            tensor = self.unshard(*shards[name])
            if writers[name] == self.rank:
                copies[name] = tensor.to("cpu", copy=True)
        return copies

    def all_reduce(self, tensor: Tensor) -> None:
        """Sum it over the ranks, in place."""
        if self.count > 1:
            dist.all_reduce(tensor)

    def all_gather(self, item: Item) -> list[Item]:
        """Every rank's. It must hold no tensor that is on a GPU."""
        items = [item] * self.count
        if self.count > 1:
            dist.all_gather_object(items, item)
        return items

    def own_share(self, micro_batches: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
        """This rank's micro-batches, round robin. One is empty in a round where only the others have work."""
        share = []
        for start in range(0, len(micro_batches), self.count):
            this_round = micro_batches[start : start + self.count]
            if any(this_round):
                share.append(this_round[self.rank] if self.rank < len(this_round) else [])
        return share

    def file_name(self, name: str, rank: int | None = None) -> str:
        """The name of a rank's part of a safetensors file, as transformers numbers them."""
        if self.count == 1:
            return name
        number = (self.rank if rank is None else rank) + 1
        return f"{name.removesuffix('.safetensors')}-{number:05}-of-{self.count:05}.safetensors"

    def _rows_per_rank(self, length: int) -> int:
        return (length + self.count - 1) // self.count


SINGLE_RANK = Ranks()
