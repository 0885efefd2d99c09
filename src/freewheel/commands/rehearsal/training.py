"""The links of the trainer: its collectives, its largest step, and a checkpoint."""

import math
import random
from array import array
from pathlib import Path

from freewheel.commands.rehearsal.links import Link
from freewheel.config.mesh import Axis
from freewheel.controller.step_plan import plan_step
from freewheel.errors import RunError
from freewheel.monitoring.mismatch import TEXT
from freewheel.records import Episode, Trace, as_task
from freewheel.startup.run_context import RunContext
from freewheel.workers.api import TrainerApi
from freewheel.workers.supervised import SupervisedWorkers

SHORT_TOKENS = 8
SMALLEST_VOCABULARY = 256
_NETWORK_ADVICE = (
    "set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the interface that joins the nodes, and list them in "
    "cluster.variables"
)
_MEMORY_ADVICE = "trainer.workers or trainer.expert_parallel"
AXIS_KEYS: dict[Axis, str] = {
    "replicas": "trainer.replicas",
    "shards": "trainer.workers",
    "context": "trainer.context_parallel",
    "experts": "trainer.expert_parallel",
    "expert_shards": "trainer.expert_parallel",
}

TRAINER = Link(
    "trainer",
    f"If memory ran out, raise {_MEMORY_ADVICE}, or use [lora]. If the ranks can't meet, {_NETWORK_ADVICE}.",
)
LONGEST_STEP = Link(
    "longest step",
    "If memory ran out, set trainer.activation_checkpointing, raise trainer.context_parallel or "
    "trainer.workers, or lower trainer.micro_batch_tokens or rollout.max_episode_tokens.",
)
CHECKPOINT = Link(
    "checkpoint",
    "Put run.dir where there is room for checkpoint.keep of them. If a node's own memory ran out, spread the "
    "trainer over more nodes with trainer.workers.",
)


def collectives_link(axis: Axis) -> Link:
    advice = f"Choose {AXIS_KEYS[axis]} so that each group lies within a node, or {_NETWORK_ADVICE}."
    return Link(f"collectives: {axis}", advice)


class Training:
    """Gives the trainer made-up episodes, as the train loop would give it real ones."""

    def __init__(self, context: RunContext, workers: SupervisedWorkers) -> None:
        self._context = context
        self._recipe = context.recipe
        self._workers = workers

    async def try_collectives(self, axis: Axis) -> str:
        speeds = await self._workers.trainer.group.call(TrainerApi.try_collectives, axis)
        size = self._recipe.trainer.mesh.axes[axis]
        return f"groups of {size}; the slowest all-reduce took in {min(speeds) / 1e6:,.0f} MB/s"

    async def step_at_longest(self) -> str:
        """Each rank gets one pass of the most tokens that it could be given."""
        recipe = self._recipe
        longest = self._context.token_limit
        colocation = self._workers.colocation
        await colocation.stop_generating()
        await self._step(min(SHORT_TOKENS, longest), per_rank=1)  # so that the optimiser has its state
        tokens = await self._step(longest, per_rank=max(1, recipe.trainer.micro_batch_tokens // longest))
        if recipe.colocates:  # generating must fit beside that state
            for engine in await colocation.start_generating(0):
                await engine.worker.ping()
            await colocation.stop_generating()
        return f"episodes of {longest:,} tokens, {tokens:,} tokens in all"

    async def save_checkpoint(self, folder: Path) -> str:
        folder.mkdir()
        for error in await self._workers.trainer.group.call(TrainerApi.save_checkpoint, folder):
            if error:
                raise RunError(f"A checkpoint can't be written to {folder}: {error.strerror or error}.")
        return f"{sum(file.stat().st_size for file in folder.iterdir()) / 1e6:,.0f} MB"

    async def _step(self, length: int, per_rank: int) -> int:
        """One update, with a learning rate of 0. Returns how many tokens it had."""
        recipe = self._recipe
        trainer = recipe.trainer.model_copy(update={"minibatches": 1, "epochs": 1})
        episodes = [self._episode(number, length) for number in range(max(2, per_rank * trainer.mesh.data))]
        step = recipe.algorithm.critic_warmup_steps + 1  # the first that trains the policy
        threads = self._context.manager.known_placement.threads_alone
        record = plan_step(
            recipe.model_copy(update={"trainer": trainer}), step, episodes, threads, lr_factor=0
        )
        result = await self._workers.trainer.step(record, episodes)
        if not result.applied_updates:
            raise RunError(
                f"The gradient of episodes of {length:,} tokens is not finite. See trainer.dtype, and any "
                "algorithm.objective or algorithm.advantage of your own."
            )
        return result.packed_tokens

    def _episode(self, number: int, length: int) -> Episode:
        """All its tokens but the first are actions. Rewards alternate, so that each has a gradient."""
        ordinary_tokens = self._context.model.renderer.vocabulary.encode(TEXT)
        first, *actions = random.Random(number).choices(ordinary_tokens, k=length)
        support_size = min(self._recipe.rollout.support_limit or 0, SMALLEST_VOCABULARY)
        logprob = -math.log(support_size or SMALLEST_VOCABULARY)
        supports = [_support(token, support_size) for token in actions] if support_size else []
        trace = Trace()
        trace.add_context([first])
        trace.add_turn(actions, [logprob] * len(actions), [0] * len(actions), supports)
        algorithm = self._recipe.algorithm
        if algorithm.objective_spec.needs_candidates:
            trace.support_logprobs = array("f", [logprob]) * len(trace.supports)
        if self._recipe.teachers:
            trace.teacher_logprobs = array("f", [logprob]) * len(actions)
            if algorithm.distills_top_k:
                trace.teacher_support_logprobs = array("f", [logprob]) * len(trace.supports)
        reward = float(number % 2)
        source = self._recipe.source[0].name
        return Episode(as_task({}), number, source, traces=[trace], reward=reward, turn_rewards=[reward])


def _support(token: int, size: int) -> list[int]:
    return [*range(size - 1), max(token, size - 1)]
