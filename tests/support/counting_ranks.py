"""Ranks that make one real step, and count the bytes that its collectives bring each of them."""

from collections import Counter
from unittest.mock import patch

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from freewheel.model.attention import interface
from freewheel.model.ranks import Ranks
from freewheel.model.sharded import ShardedPolicy
from freewheel.runtime.service import ServiceType
from freewheel.trainer.plan import partition_micro_batches
from freewheel.trainer.shares import split_batch
from freewheel.trainer.trainer import Trainer

from support.layouts import RankService
from support.models import CPU, make_record


class Collectives(TorchDispatchMode):
    """`sizes` has what a rank receives in gathers and scatters, and the whole buffers of the rest."""

    def __init__(self):
        super().__init__()
        self.sizes = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if DTensor in types:
            return NotImplemented
        name = operation.name()
        if name in ("c10d::_allgather_base_", "c10d::_reduce_scatter_base_"):
            self.sizes["shards"] += abs(arguments[0].nbytes - arguments[1].nbytes)
        elif name == "c10d::allreduce_":
            self.sizes["all-reduce"] += arguments[0][0].nbytes
        elif name == "c10d::alltoall_base_":
            self.sizes["all-to-all"] += arguments[1].nbytes
        elif "all_to_all_single" in name:
            self.sizes["all-to-all"] += arguments[0].nbytes
        return operation(*arguments, **keywords or {})


class CountingService(RankService):
    async def count(self, folder, recipe, traces):
        """The batch is one group, and each rank makes one pass."""
        mesh = recipe.trainer.mesh
        ranks = Ranks(self._rank, mesh)
        ranks.form_groups(CPU)
        policy = ShardedPolicy(folder, CPU, torch.float32, None, ranks, torch.bfloat16, recipe.vision)
        trainer = Trainer(policy, recipe.trainer, recipe.algorithm, torch.bfloat16)
        everyone = list(range(len(traces)))
        update = partition_micro_batches(traces, everyone, everyone, 10**6, mesh.data)
        rewards = [float(index) for index in everyone]
        record = make_record(traces, rewards, [0] * len(traces), updates=[update], minibatches=[everyone])
        # The plan is for GPUs. On a CPU, attention and its exchanges would be in fp32.
        as_on_a_gpu = patch.object(interface, "attention_dtype", lambda device, dtype: dtype)
        with as_on_a_gpu, Collectives() as collectives:
            result = trainer.step(record, split_batch(record, traces, mesh)[self._rank])
        return collectives.sizes, result.packed_tokens


COUNTING_RANK = ServiceType("support.counting_ranks:CountingService")
