"""The processes that share one model, each holding a shard (some rows) of every tensor."""

import math
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from freewheel.config.mesh import Axis, Mesh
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


class Ranks:
    """One process's place in the mesh, with collectives that do nothing when it is the only one.

    So the trainer has one code path for both cases. All ranks must make the same calls in the same order.
    """

    weight_mesh: DeviceMesh
    """This and the next two exist once the ranks are connected."""
    expert_mesh: DeviceMesh
    context_group: dist.ProcessGroup

    def __init__(self, rank: int, mesh: Mesh) -> None:
        self.rank = rank
        self.mesh = mesh
        self.count = mesh.ranks
        self.context_rank = rank % mesh.context
        """Its place among the ranks that share its micro-batches."""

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
        self.form_groups(device)

    def form_groups(self, device: torch.device) -> None:
        """Make the process groups of the mesh's axes."""
        mesh = self.mesh
        # With an axis of one replica, FSDP would still reduce along it.
        replicas = {"replicas": mesh.replicas} if mesh.replicas > 1 else {}
        self.weight_mesh = _device_mesh(device, **replicas, shards=mesh.shards)
        if mesh.experts > 1:
            # transformers wants an axis for tensor parallelism too.
            self.expert_mesh = _device_mesh(
                device, **replicas, expert_shards=mesh.expert_shards, experts=mesh.experts, tensor=1
            )
        if mesh.context > 1:
            self.context_group = _device_mesh(device, data=mesh.data, context=mesh.context).get_group(
                "context"
            )

    def group_along(self, axis: Axis) -> dist.ProcessGroup:
        """This rank's group on one of `mesh.axes`."""
        if axis == "context":
            return self.context_group
        return (self.weight_mesh if axis in ("replicas", "shards") else self.expert_mesh).get_group(axis)

    def shard_rows(self, parameter: Tensor) -> slice:
        """This rank's rows of a parameter, cut as FSDP cuts it. The last ranks may get none."""
        blocks, block_rows, shard_rows = self._cut(parameter)
        shard, block = divmod(self.rank % self.mesh.shards, blocks)
        first = block * block_rows
        start = min(block_rows, shard * shard_rows)
        return slice(first + start, first + min(block_rows, start + shard_rows))

    def shard(self, whole: Tensor, parameter: Tensor) -> Tensor:
        """This rank's part of a tensor that has the parameter's shape, or all of a scalar."""
        return whole[self.shard_rows(parameter)] if whole.ndim else whole

    def unshard(self, shard: Tensor, parameter: Tensor) -> Tensor:
        """The inverse of `shard`, from all the ranks of this one's replica."""
        if self.mesh.shards == 1 or not shard.ndim:
            return shard
        blocks, block_rows, shard_rows = self._cut(parameter)
        padded = shard.new_empty(self.mesh.shards, shard_rows, *shard.shape[1:])
        own = padded[self.rank % self.mesh.shards]
        own[: len(shard)] = shard
        dist.all_gather(list(padded), own.clone(), self.weight_mesh.get_group("shards"))
        by_block: Tensor = padded.unflatten(0, (-1, blocks)).transpose(0, 1).flatten(1, 2)
        return by_block[:, :block_rows].flatten(0, 1)

    def assign_writers(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """For each tensor, the rank that saves it. Every rank gets about as many numbers."""
        loads = [0] * self.count
        writers = {}
        for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
            rank = loads.index(min(loads))
            writers[name] = rank
            loads[rank] += sizes[name]
        return writers

    def gather_for_saving(self, shards: Mapping[str, tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
        """From each tensor's shard and parameter, host copies of the full tensors that this rank saves."""
        sizes = {name: parameter.numel() if shard.ndim else 1 for name, (shard, parameter) in shards.items()}
        writers = self.assign_writers(sizes)
        copies = {}
        for name in sorted(shards):
            tensor = self.unshard(*shards[name])
            if writers[name] == self.rank:
                copies[name] = tensor.to("cpu", copy=True)
        return copies

    def sum_over_shards(self, tensor: Tensor) -> None:
        """Sum it over the ranks of this one's replica, in place."""
        if self.mesh.shards > 1:
            dist.all_reduce(tensor, group=self.weight_mesh.get_group("shards"))

    def all_gather(self, item: Item) -> list[Item]:
        """Every rank's. It must hold no tensor that is on a GPU."""
        items = [item] * self.count
        if self.count > 1:
            dist.all_gather_object(items, item)
        return items

    def gather_shares(self, item: Item) -> list[Item]:
        """As `all_gather`, for what the ranks that share a micro-batch all have: it is listed once."""
        items: list[Any] = self.all_gather(None if self.context_rank else item)
        return items[:: self.mesh.context]

    def own_share(self, micro_batches: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
        """This rank's micro-batches, round robin. One is empty in a round where only the others have work."""
        share = []
        turn = self.rank // self.mesh.context
        for start in range(0, len(micro_batches), self.mesh.data):
            this_round = micro_batches[start : start + self.mesh.data]
            if any(this_round):
                share.append(this_round[turn] if turn < len(this_round) else [])
        return share

    def file_name(self, name: str, rank: int | None = None) -> str:
        """The name of a rank's part of a safetensors file, as transformers numbers them."""
        if self.count == 1:
            return name
        number = (self.rank if rank is None else rank) + 1
        return f"{name.removesuffix('.safetensors')}-{number:05}-of-{self.count:05}.safetensors"

    def _cut(self, parameter: Tensor) -> tuple[int, int, int]:
        """The number of blocks, the rows of a block, and the most rows of a shard.

        Split experts are first cut into a block for each rank of their group. Anything else is one block.
        """
        axes = parameter.device_mesh.mesh_dim_names if hasattr(parameter, "device_mesh") else ()
        blocks = self.mesh.experts if "experts" in axes else 1
        block_rows = len(parameter) // blocks
        return blocks, block_rows, math.ceil(block_rows / (self.mesh.shards // blocks))


def _device_mesh(device: torch.device, **axes: int) -> DeviceMesh:
    mesh = init_device_mesh(device.type, tuple(axes.values()), mesh_dim_names=tuple(axes))
    for group in mesh.get_all_groups():
        group.set_timeout(COLLECTIVE_TIMEOUT)  # a new group doesn't inherit it
    return mesh


SINGLE_RANK = Ranks(0, Mesh())
