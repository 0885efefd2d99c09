"""Trainers and engines in processes of their own, driven by hand."""

import asyncio
import shlex
import sys
from contextlib import contextmanager
from pathlib import Path

from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.config.sections.workers import TrainerSettings
from freewheel.network import LOOPBACK, free_port
from freewheel.records import Snapshot
from freewheel.runtime.local import LocalRuntime
from freewheel.runtime.protocol import Setup
from freewheel.trainer.algorithm_inputs import AlgorithmInputs
from freewheel.workers.manager import ENGINE, SERVER, TRAINER
from freewheel.workers.placement import WorkerPlacement
from freewheel.workers.specs import TrainerSpec
from freewheel.workers.startup import SETUP
from freewheel.workers.trainer_group import TrainerGroup

MODELS = [f"transformers.models.{kind}.modeling_{kind}" for kind in ("llama", "qwen3", "qwen3_moe")]
ON_CPU = WorkerPlacement("cpu", "float32", 1)


class Shop:
    def __init__(self, runner, runtime):
        self._runner, self.runtime = runner, runtime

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

    def team(self, folder, ranks, algorithm=None, settings=None, places=None, **job):
        algorithm = AlgorithmSettings(**algorithm) if algorithm is not None else None
        settings = TrainerSettings(**{"lr": 0.01, "workers": ranks} | (settings or {}))
        job |= {"address": (LOOPBACK, free_port(LOOPBACK))}
        job |= {"algorithm_inputs": algorithm and AlgorithmInputs.gather(algorithm, is_resumed=False)}

        async def start():
            members = [
                await self.runtime.start(
                    f"trainer {rank}",
                    TRAINER,
                    folder,
                    place,
                    TrainerSpec(settings, algorithm, rank=rank, **job),
                )
                for rank, place in enumerate(places or [ON_CPU] * ranks)
            ]
            await (team := TrainerGroup(members)).report()
            return team

        return self.run(start())

    def step(self, team, record, traces):
        return self.run(lambda: team.step(record, traces))

    def checkpoint(self, team, folder):
        folder.mkdir()
        assert not any(self.call(team, "save_checkpoint", folder))
        return folder

    def engine(self, folder, job, place=ON_CPU, name="engine"):
        worker = self.run(
            self.runtime.start(name, SERVER if job.settings.is_server else ENGINE, folder, place, job)
        )
        self.run(worker.report)
        return worker

    async def link(self, team, engine, rank=0):
        broadcast_init = await team.members[rank].call(
            "invite", engine.name, await engine.call("ranks"), LOOPBACK
        )
        await engine.call("join", broadcast_init)

    async def offer(self, team, engine, version, transport, pool):
        """A snapshot for the engine to load, and the trainer's call, which ends once a broadcast is taken."""
        snapshot = pool.hold(Snapshot(version, pool.vacant_path(transport), version, transport=transport))
        if transport == "broadcast":
            return snapshot, team.call("broadcast", version, [engine.name])
        await (writing := team.call("write_snapshot", snapshot))
        return snapshot, writing

    async def sync(self, team, engine, *arguments):
        snapshot, sending = await self.offer(team, engine, *arguments)
        await engine.call("load", snapshot)
        assert not any(await sending)


@contextmanager
def open_shop():
    with asyncio.Runner() as runner:
        runtime = LocalRuntime(
            Setup([*SETUP.preload, "freewheel.model.sharded", "peft", *MODELS], SETUP.environment)
        )
        try:
            yield Shop(runner, runtime)
        finally:
            runner.run(runtime.__aexit__())


def stand_in_program(folder):
    """One to give as `engine.program` in place of `sglang`."""
    script = shlex.join([sys.executable, str(Path(__file__).with_name("sglang_stand_in.py"))])
    (program := folder / "sglang").write_text(f'#!/bin/sh\n{script} "$@"\n')
    program.chmod(0o755)
    return str(program)
