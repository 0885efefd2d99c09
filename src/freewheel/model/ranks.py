"""The processes that share one model, each holding some rows of every tensor. A lone trainer is one rank.

All ranks must make the same calls in the same order.
"""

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
    with torch.no_grad():
        return tensor.to_local().detach() if hasattr(tensor, "to_local") else tensor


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
    rank: int = 0
    count: int = 1

    def connect(self, address: Address, device: torch.device) -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
            store=open_store(address, hosts=self.rank == 0),
            rank=self.rank,
            world_size=self.count,
            timeout=COLLECTIVE_TIMEOUT,
            # Left to itself, torch binds the group to the GPU that has the rank's number.
            device_id=device if device.type == "cuda" else None,
        )

    def rows(self, length: int) -> slice:
        """Of a tensor of so many, cut as FSDP cuts it. The last ranks may get none."""
        height = -(-length // self.count)
        return slice(min(length, self.rank * height), min(length, (self.rank + 1) * height))

    def shard(self, whole: Tensor) -> Tensor:
        return whole[self.rows(len(whole))] if whole.ndim else whole

    def unshard(self, part: Tensor, length: int) -> Tensor:
        if self.count == 1 or not part.ndim:
            return part
        height = -(-length // self.count)
        whole = part.new_empty(self.count, height, *part.shape[1:])
        own = whole[self.rank]
        own[: len(part)] = part
        dist.all_gather(list(whole), own.clone())
        return whole.flatten(0, 1)[:length]

    def owners(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Deals tensors out so that every rank gets about as many numbers."""
        loads, owners = [0] * self.count, {}
        for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
            owners[name] = loads.index(min(loads))
            loads[owners[name]] += sizes[name]
        return owners

    def gather_for_saving(self, parts: Mapping[str, tuple[Tensor, int]]) -> dict[str, Tensor]:
        """From each tensor's rows and full length, host copies of the tensors that fall to this rank."""
        owners = self.owners(
            {name: length * part.shape[1:].numel() for name, (part, length) in parts.items()}
        )
        wholes = ((name, self.unshard(*parts[name])) for name in sorted(parts))
        return {name: whole.to("cpu", copy=True) for name, whole in wholes if owners[name] == self.rank}

    def all_reduce(self, tensor: Tensor) -> None:
        if self.count > 1:
            dist.all_reduce(tensor)

    def all_gather(self, item: Item) -> list[Item]:
        """Every rank's. It must hold no tensor that is on a GPU."""
        items = [item] * self.count
        if self.count > 1:
            dist.all_gather_object(items, item)
        return items

    def broadcast(self, item: Item) -> Item:
        box = [item]
        if self.count > 1:
            dist.broadcast_object_list(box, 0)
        return box[0]

    def own_share(self, work: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
        """This rank's share of work that is dealt round. It is empty where only the others have any."""
        rounds = (work[first : first + self.count] for first in range(0, len(work), self.count))
        return [each[self.rank] if self.rank < len(each) else [] for each in rounds if any(each)]

    def file_name(self, name: str, rank: int | None = None) -> str:
        """That of a rank's part of a safetensors file, as transformers numbers them."""
        stem, number = name.removesuffix(".safetensors"), (self.rank if rank is None else rank) + 1
        return name if self.count == 1 else f"{stem}-{number:05}-of-{self.count:05}.safetensors"


SINGLE_RANK = Ranks()
