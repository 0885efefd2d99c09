"""Trainers and engines in processes of their own, which a test calls directly."""

import asyncio
import shlex
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.config.sections.workers import TrainerSettings
from freewheel.network import LOOPBACK
from freewheel.records import Snapshot
from freewheel.runtime.local import LocalRuntime
from freewheel.runtime.protocol import Setup
from freewheel.trainer.algorithm_inputs import AlgorithmInputs
from freewheel.workers.api import EMBEDDED_ENGINE, SERVER_ENGINE, TRAINER, EngineApi, TrainerApi
from freewheel.workers.placement import WorkerPlacement
from freewheel.workers.specs import TrainerSpec
from freewheel.workers.startup import SETUP
from freewheel.workers.trainer_group import TrainerGroup

MODELS = [f"transformers.models.{kind}.modeling_{kind}" for kind in ("llama", "qwen3", "qwen3_moe")]
ON_CPU = WorkerPlacement("cpu", "float32", 1)


class WorkerHarness:
    """Holds a runtime and its event loop, so that a test without a loop can start and call workers."""

    def __init__(self, runner, runtime):
        self._runner = runner
        self.runtime = runtime

    def run(self, work):
        """Await a coroutine, or whatever a function returns when it is called inside the event loop."""

        async def main():
            return await (work() if callable(work) else work)

        return self._runner.run(main())

    def call(self, worker, method, *args):
        return self.run(lambda: worker.call(method, *args))

    def stop(self, *workers):
        for worker in workers:
            self.run(self.runtime.stop(worker))

    def start_trainer(self, folder, ranks, algorithm=None, settings=None, places=None, **spec_fields):
        algorithm = AlgorithmSettings(**algorithm) if algorithm is not None else None
        settings = TrainerSettings(**{"lr": 0.01, "workers": ranks} | (settings or {}))
        spec_fields["address"] = self.run(self.runtime.reserve_address(""))
        spec_fields["algorithm_inputs"] = algorithm and AlgorithmInputs.gather(algorithm, is_resumed=False)

        async def start():
            clients = []
            for rank, place in enumerate(places or [ON_CPU] * ranks):
                spec = TrainerSpec(settings, algorithm, rank=rank, **spec_fields)
                clients.append(await self.runtime.start(f"trainer {rank}", TRAINER(folder, place, spec)))
            group = TrainerGroup(clients, settings.mesh)
            await group.ping()
            return group

        return self.run(start())

    def step(self, trainer, record, traces):
        return self.run(lambda: trainer.step(record, traces))

    def checkpoint(self, trainer, folder):
        folder.mkdir()
        assert not any(self.call(trainer, TrainerApi.save_checkpoint, folder))
        return folder

    def start_engine(self, folder, spec, place=ON_CPU, name="engine"):
        engine_type = SERVER_ENGINE if spec.settings.is_server else EMBEDDED_ENGINE
        worker = self.run(self.runtime.start(name, engine_type(folder, place, spec)))
        self.run(worker.ping)
        return worker

    async def connect_broadcast(self, trainer, engine, rank=0):
        engine_ranks = await engine.call(EngineApi.broadcast_ranks)
        sender = trainer.ranks[rank]
        broadcast_init = await sender.call(TrainerApi.open_broadcast, engine.name, engine_ranks, LOOPBACK)
        await engine.call(EngineApi.join_broadcast, broadcast_init)

    async def offer(self, trainer, engine, version, transport, pool):
        """A snapshot for the engine to load, and the trainer's call, which ends once a broadcast is taken."""
        snapshot = pool.hold(Snapshot(version, pool.unused_path(transport), version, transport=transport))
        snapshot = replace(snapshot, checksums=await trainer.checksums())
        if transport == "broadcast":
            return snapshot, trainer.call(TrainerApi.broadcast, version, [engine.name])
        writing = trainer.call(TrainerApi.write_snapshot, snapshot)
        await writing
        return snapshot, writing

    async def sync(self, trainer, engine, version, transport, pool):
        snapshot, sending = await self.offer(trainer, engine, version, transport, pool)
        await engine.call(EngineApi.load, snapshot)
        assert not any(await sending)


@contextmanager
def open_harness():
    preload = [*SETUP.preload, "freewheel.model.sharded", "peft", *MODELS]

    async def open_runtime():
        return LocalRuntime(Setup(preload, SETUP.environment))

    with asyncio.Runner() as runner:
        runtime = runner.run(open_runtime())
        try:
            yield WorkerHarness(runner, runtime)
        finally:
            runner.run(runtime.__aexit__())


def stand_in_program(folder):
    """One to give as `engine.program` in place of `sglang`."""
    script = shlex.join([sys.executable, str(Path(__file__).with_name("sglang_stand_in.py"))])
    program = folder / "sglang"
    program.write_text(f'#!/bin/sh\n{script} "$@"\n')
    program.chmod(0o755)
    return str(program)
