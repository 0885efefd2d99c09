"""The links to the engines, the colocated engines and the evaluators."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sized
from dataclasses import replace
from itertools import cycle, islice
from typing import NamedTuple

from freewheel.commands.rehearsal.links import Caution, Link, Result, on_each
from freewheel.engines.remote import GenerationApi, WorkerEngine
from freewheel.monitoring.mismatch import MismatchCheck
from freewheel.records import Snapshot, Trace
from freewheel.runtime.worker import Client
from freewheel.startup.engine_check import mismatch_check
from freewheel.startup.run_context import RunContext
from freewheel.startup.server_check import check_servers, server_versions
from freewheel.store.journal import Journal, Row
from freewheel.workers.api import EngineApi, TrainerApi
from freewheel.workers.placement import WorkerPlacement
from freewheel.workers.supervised import SupervisedWorkers

NOISE_SIZES = (0.02, 0.04, 0.08, 0.16, 0.32)
"""Relative to each tensor's values. The first is more than twice the spacing of bf16."""
CHANGE_KL = 0.2
"""Ten times what the mismatch check allows in bf16."""
MISMATCH_GROWTH = 5
"""A model with noise in it is more sensitive to rounding. SmolLM2's mismatch in bf16 grows threefold."""
STALE_CAUSE = (
    "They agreed before the weights were changed, so it has kept old weights, or its prefix cache. To rule "
    "out the cache, add --no-enable-prefix-caching (vLLM) or --disable-radix-cache (SGLang) to its flags."
)

ENGINES = Link(
    "engines",
    "See program, urls, flags and startup_timeout of [engine] and [evaluator]. If memory ran out, lower "
    "memory_share or cache_gb, or raise tensor_parallel.",
)
SERVER_VERSIONS = Link(
    "server versions", "Set engine.program or engine.urls to a server of the tested release."
)
MISMATCH = Link("mismatch", "See engine.flags, engine.dtype, trainer.dtype and health.max_mismatch.")
LONGEST_PROMPT = Link(
    "longest prompt",
    "Lower rollout.max_episode_tokens or engine.prefill_tokens, or change engine.memory_share or "
    "engine.cache_gb.",
)
SERVERS_RESTORED = Link(
    "servers restored", "Restart the servers of urls before anything else samples from them."
)


class NoEvaluation:
    """The publisher offers snapshots to this, since the rehearsal syncs its evaluators itself."""

    def due(self, step: int) -> Sized:
        return ()

    def offer(self, snapshot: Snapshot) -> None:
        raise AssertionError("nothing is ever due")


class _Sampler(NamedTuple):
    """Any worker that generates, with the check that fits it."""

    name: str
    engine: WorkerEngine
    check: MismatchCheck


class Engines:
    """Drives them with the run's own publisher, colocation and mismatch check."""

    def __init__(self, context: RunContext, workers: SupervisedWorkers, journal: Journal) -> None:
        self._context = context
        self._workers = workers
        self._journal = journal
        self._placement = context.manager.known_placement
        self._dedicated = [supervisor.worker for supervisor in workers.engines]
        self._evaluators: list[Client[EngineApi]] = []
        self._version = 0
        self._sampled: tuple[MismatchCheck, list[Trace]] | None = None
        self._kls_before: dict[str, float] = {}
        self.has_changed_weights = False

    def sync_link(self, name: str) -> Link:
        """Its advice depends on the transport, which the servers' versions may have changed."""
        transport = self._workers.publisher.transport or self._placement.to_evaluators
        other = '"broadcast"' if transport == "disk" else '"disk", which needs only a shared run.dir'
        advice = f"The weights went by {transport}. Try engine.weights = {other}."
        return Link(name, f"{advice} For a server, also look at engine.flags and its log.")

    async def start(self) -> str:
        context = self._context
        if context.eval_runners:
            self._evaluators = await context.manager.start_evaluators(
                context.model.folder, context.eval_token_limit
            )
        ranks = self._workers.trainer.group.ranks
        workers = [worker for worker in (*self._workers.current, *self._evaluators) if worker not in ranks]
        await on_each({worker.name: worker.ping() for worker in workers})
        return f"started: {len(workers)}"

    async def compare_server_versions(self) -> str:
        warnings: list[Row] = []
        self._journal.on_event.append(warnings.append)
        await check_servers(self._context, self._workers, self._journal)
        self._journal.on_event.remove(warnings.append)
        if warnings:
            return Caution("\n".join(row["message"] for row in warnings))
        found = await server_versions(self._workers)
        return ", ".join(sorted(f"{versions.server} with torch {versions.torch}" for versions in found))

    async def sync(self) -> str:
        """Each engine verifies it, as in a run."""
        publisher = self._workers.publisher
        started = time.monotonic()
        await publisher.publish(self._version, changed=True)
        await asyncio.gather(publisher.wait_until_synced(), return_exceptions=True)  # the pings raise it too
        seconds = time.monotonic() - started
        replies = {worker.name: worker.ping() for worker in self._dedicated}
        if self._evaluators:
            snapshot = await publisher.snapshot(self._placement.to_evaluators)
            replies |= {worker.name: worker.call(EngineApi.load, snapshot) for worker in self._evaluators}
        await on_each(replies)
        return f"by {publisher.transport} in {seconds:.2g} s" if self._dedicated else "no engine needs one"

    async def compare(self) -> str:
        async def compare_one(sampler: _Sampler) -> float:
            check = sampler.check
            logprobs = self._workers.trainer.logprobs
            traces = await check.sample(sampler.engine)
            self._sampled = (check, traces)
            if not self.has_changed_weights:
                return await check.compare(sampler.name, traces, logprobs)
            kl = await check.kl(traces, logprobs)
            if kl <= MISMATCH_GROWTH * self._kls_before[sampler.name]:
                return kl
            return await check.compare(sampler.name, traces, logprobs, STALE_CAUSE)

        kls = await self._on_every_sampler(compare_one)
        self._kls_before = kls
        worst = max(kls, key=kls.__getitem__)
        return f"the largest KL is {kls[worst]:.1g}, of the {worst}"

    async def sync_changed_weights(self) -> str:
        """Adds noise to every trainable tensor, until an engine that misses it can't pass the comparison."""
        assert self._sampled is not None
        check, traces = self._sampled
        trainer = self._workers.trainer
        self.has_changed_weights = True
        for size in NOISE_SIZES:
            await trainer.group.call(TrainerApi.add_noise, size)
            change = await check.kl(traces, trainer.logprobs)
            if change >= CHANGE_KL:
                break
        self._version += 1
        synced = await self.sync()
        return f"changed by a KL of {change:.1g}; synced {synced}; {await self.compare()}"

    async def prefill_longest(self) -> str:
        async def prefill(sampler: _Sampler) -> int:
            check = sampler.check
            prompt = list(islice(cycle(check.prompt), check.longest - 1))
            await sampler.engine.generate(check.request(prompt, 1))
            return check.longest

        lengths = await self._on_every_sampler(prefill)
        return f"{max(lengths.values()):,} tokens"

    async def restore_servers(self) -> str:
        """Servers that were running before go on running, so they get the model's own weights back."""
        await self._workers.trainer.rebuild(0)
        self._version += 1
        await self.sync()
        self.has_changed_weights = False
        return "they hold the starting model"

    async def _on_every_sampler(self, work: Callable[[_Sampler], Awaitable[Result]]) -> dict[str, Result]:
        placement = self._placement
        colocation = self._workers.colocation
        samplers = list(map(self._sampler, self._dedicated, placement.engines))
        for sampler in map(self._sampler, self._evaluators, placement.evaluators):
            longest = self._context.eval_token_limit
            check = replace(sampler.check, longest=longest, replays_routes=False, top_k=None, top_p=1.0)
            samplers.append(sampler._replace(check=check))
        if self._context.recipe.colocates:
            colocated = [engine.worker for engine in await colocation.start_generating(self._version)]
            samplers += map(self._sampler, colocated, placement.colocated_servers or placement.trainers)
        results = await on_each({sampler.name: work(sampler) for sampler in samplers})
        await colocation.stop_generating()  # not after a time-out, when it could hang too
        return results

    def _sampler(self, worker: Client[GenerationApi], place: WorkerPlacement) -> _Sampler:
        is_rank = worker in self._workers.trainer.group.ranks
        name = f"engine of the {worker.name}" if is_rank else worker.name
        return _Sampler(name, WorkerEngine(worker), mismatch_check(self._context, place))
