"""Kills and stops the processes of real runs at seeded moments, and checks that nothing is lost.

`make chaos` runs this file, and test_chaos.py a short form of it.
"""

import argparse
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from freewheel.envs.runtime.service import ENV_SERVICE

from support.delegating import talker_source
from support.models import curt_model
from support.runs import COMMAND, RunFiles, Traps, freewheel, is_gone, write_recipe
from support.waiting import eventually

TIMEOUT = 2.0
TARGETS = ("controller", "trainer", "engine", "evaluator", "environment", "fork server", "rollout worker")
MOMENTS = (None, "step", "sync-write", "sync-read", "checkpoint-write", "checkpoint-seal")
LAYOUTS = {
    "async, two engines": {
        "schedule": {"mode": "async"},
        "engine": {"workers": 2},
        "algorithm": {"name": "ppo"},
    },
    "hybrid": {"schedule": {"mode": "hybrid"}},
    "sync": {"schedule": {"mode": "sync"}, "algorithm": {"name": "ppo"}},
    "async, retries": {"schedule": {"mode": "async", "stragglers": "retry", "max_staleness": 1}},
    "no engine": {"engine": {"workers": 0}},
    "sub-agents": {"rollout": {"max_turns": 2}},
    "rollout workers": {
        "rollout": {"workers": 2, "worker_timeout": 2 * TIMEOUT},
        "schedule": {"mode": "hybrid"},
    },
    "rollout workers, two ranks": {
        "rollout": {"workers": 2, "worker_timeout": 2 * TIMEOUT},
        "schedule": {"mode": "async"},
        "trainer": {"workers": 2},
    },
}


@dataclass(frozen=True)
class Fault:
    """A signal to one kind of process, sent at any time or while the run is held at `moment`."""

    target: str
    signal: signal.Signals
    moment: str | None = None


def draw_faults(chance, count, layout):
    lacking = {"engine": layout == "no engine", "rollout worker": "rollout workers" not in layout}
    candidates = [target for target in TARGETS if not lacking.get(target)]
    weights = [1 if target == "fork server" else 4 for target in candidates]
    targets = chance.choices(candidates, weights, k=count)
    moments = chance.choices(MOMENTS, [3, 1, 1, 1, 1, 1], k=count)
    faults = []
    for target, moment in zip(targets, moments, strict=True):
        signals = [signal.SIGKILL] if target == "fork server" else [signal.SIGKILL, signal.SIGSTOP]
        faults.append(Fault(target, chance.choice(signals), moment))
    return faults


class ChaosRun:
    """One run. Until its last resume it has no end in reach, so it outlasts every fault."""

    def __init__(self, folder, layout, faults, seed):
        self.folder = folder
        self.faults = faults
        self.chance = random.Random(seed)
        self.run = RunFiles(folder / "run")
        self.traps = Traps(folder)
        self.steps = 10**6
        self.finished_before_kills = set()
        sections = {
            "run": {"steps": self.steps, "seed": seed},
            "rollout": {"max_turns": 3, "max_turn_tokens": 12},
            "trainer": {"threads": 1, "timeout": TIMEOUT, "lr": 1e-4, "minibatches": 2},
            "engine": {"threads": 1, "timeout": TIMEOUT},
            "evaluator": {"threads": 1, "timeout": TIMEOUT},
            "tools": {"timeout": TIMEOUT / 4, "patience": 60.0},
            "schedule": {"stragglers": "wait", "max_staleness": 2},
            "checkpoint": {"every": 3, "keep": 2},
            "health": {"max_restarts": 50},
            "check": {"enabled": False},
        }
        for name, section in LAYOUTS[layout].items():
            sections[name] = sections.get(name, {}) | section
        self.drops_nothing = sections["schedule"]["stragglers"] == "wait"
        self.is_sharded = sections["trainer"].get("workers", 1) > 1
        self.model = curt_model(folder)
        self.spawns = layout == "sub-agents"
        source = talker_source(wait=0.1, tasks=5000) if self.spawns else {"options": {"wait": 0.1}}
        evaluation = [{"every": 2, "max_tasks": 3}]
        recipe = write_recipe(folder, "Numbered", source, model=self.model, eval=evaluation, **sections)
        self.start("train", recipe)

    def start(self, *arguments):
        with (self.folder / "output.txt").open("a") as output:
            command = [*COMMAND, *map(str, arguments)]
            self.controller = psutil.Popen(
                command, stdout=output, stderr=subprocess.STDOUT, env=self.traps.environment
            )

    def run_and_verify(self):
        try:
            self.await_steps(1)
            for fault in self.faults:
                self.inject(fault)
                # Now and then the next fault lands while the run is still recovering from this one.
                self.await_steps(self.chance.choice([0, 1, 1, 2]))
            self.await_steps(3)
            last = len(self.run.steps) + 12
            self.kill_controller(steps=last)
            for step in range(len(self.run.steps) + 1, last + 1):  # one by one, since a busy machine is slow
                self.await_step_or_exit(step)
            assert self.controller.wait(120) == 0, self.output
            eventually(lambda: not self.traps.processes())
        finally:
            for process in self.traps.processes():
                with suppress(psutil.Error):
                    process.kill()
        self.verify()
        return self

    @property
    def output(self):
        return (self.folder / "output.txt").read_text()[-3000:]

    def wait_for(self, condition):
        def holds():
            assert self.controller.poll() is None, self.output
            return condition()

        return eventually(holds)

    def await_steps(self, count):
        goal = len(self.run.steps) + count
        self.wait_for(lambda: len(self.run.steps) >= goal)

    def await_step_or_exit(self, step):
        eventually(lambda: len(self.run.steps) >= step or self.controller.poll() is not None)

    def inject(self, fault):
        while True:
            if fault.moment:
                self.traps.arm(fault.moment)
                self.wait_for(lambda: self.traps.is_sprung(fault.moment))
            else:
                time.sleep(self.chance.uniform(0, 0.3))  # to land at a random point of a step
            victims = self.victims(fault.target)
            self.note_finished()
            if fault.target == "controller" and fault.signal == signal.SIGKILL:
                self.kill_controller()
            elif victims:
                victim = self.chance.choice(victims)
                victim.send_signal(fault.signal)
                if fault.target == "controller":
                    time.sleep(TIMEOUT + 1)  # a pause that is longer than any worker's time-out
                    victim.resume()
            self.traps.release()
            if victims:
                return
            self.await_steps(1)

    def note_finished(self):
        with closing(sqlite3.connect(self.run.path / "episodes.db")) as db:
            query = "SELECT id FROM episodes WHERE evaluation = '' AND state IN ('waiting', 'trained')"
            self.finished_before_kills |= {episode for (episode,) in db.execute(query)}

    def kill_controller(self, steps=None):
        self.note_finished()
        self.controller.kill()
        self.controller.wait()
        eventually(lambda: not self.traps.processes())
        self.traps.release()
        self.start("resume", self.run.path, *([f"run.steps={steps}"] if steps else []))

    def victims(self, target):
        def is_up(process):
            return not is_gone(process) and process.status() != psutil.STATUS_STOPPED

        with suppress(psutil.NoSuchProcess):
            if target == "controller":
                return [self.controller]
            fork_servers = sorted(filter(is_up, self.controller.children()), key=lambda process: process.pid)
            workers = []
            for fork_server in fork_servers:
                workers += filter(is_up, fork_server.children())
            if target == "fork server":
                return [fork_server for fork_server in fork_servers if fork_server.children()]
            if target == "environment":
                nested = [server for worker in workers for server in worker.children()]  # a rollout worker's
                workers += [worker for server in nested for worker in server.children() if is_up(worker)]
                return [worker for worker in workers if ENV_SERVICE.module in " ".join(worker.cmdline())]
            pids = self.run.pids(rf"{target}(?: \d)?")
            return [worker for worker in workers if worker.pid in pids]
        return []

    def verify(self):
        run = self.run
        assert "Traceback" not in (self.folder / "output.txt").read_text()
        run.assert_each_step_was_done_once()
        assert run.evaluations[-1]["step"] == run.summary["steps"]
        episodes = {episode["id"]: episode for episode in run.episodes()}
        trained = [episode for episode in episodes.values() if episode["state"] == "trained"]
        groups = {(episode["task_id"], episode["group"]) for episode in trained}
        groups_by_task = Counter(task for task, _ in groups)
        assert max(groups_by_task.values()) == 1
        assert max(row["train/staleness_max"] for row in run.steps) <= 2
        # A snapshot that was half written, or of another version, would show here.
        assert max(row.get("train/mismatch_max", 0) for row in run.steps) < 1e-3
        final_states = {episodes[episode_id]["state"] for episode_id in self.finished_before_kills}
        assert final_states <= ({"trained"} if self.drops_nothing else {"trained", "stale"}), final_states
        assert not [path.name for path in (run.path / "checkpoints").glob(".*")]
        assert not run.events("checkpoint_damaged")
        if self.spawns:
            run.assert_trees_are_whole(max_staleness=2)
        if self.is_sharded:
            self.assert_ranks_replay_exactly()
        else:
            run.assert_replay_is_exact(0, Path(self.model["name"]))

    def assert_ranks_replay_exactly(self):
        """One process would round differently. So a copy without checkpoints is resumed, and redoes all."""
        copy = RunFiles(self.folder / "copy")
        shutil.copytree(self.run.path, copy.path, ignore=shutil.ignore_patterns("step_*", "summary.json"))
        freewheel("resume", copy.path)
        last = self.run.summary["steps"]
        assert f"steps 1 to {last} " in copy.events("replayed")[-1]
        files = list(self.run.checkpoints.find(last).glob("*.safetensors"))
        assert {file.name.partition("-")[0] for file in files} == {"model", "optimizer"}
        for file in files:
            assert file.read_bytes() == (copy.checkpoints.find(last) / file.name).read_bytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=22, help="for each layout")
    parser.add_argument("--layout", choices=LAYOUTS, help="only this one")
    arguments = parser.parse_args()
    tally = Counter()
    print("| Layout | Faults | Steps | Restarts | Resumes | Episodes trained | Seconds |")
    print("| --- " * 7 + "|")
    for number, layout in enumerate(LAYOUTS):
        if arguments.layout not in (None, layout):
            continue
        seed = arguments.seed * len(LAYOUTS) + number
        started = time.monotonic()
        faults = draw_faults(random.Random(seed), arguments.faults, layout)
        folder = Path(tempfile.mkdtemp("-chaos"))
        os.environ["FREEWHEEL_CACHE"] = str(folder / "cache")
        try:
            run = ChaosRun(folder, layout, faults, seed).run_and_verify().run
        except AssertionError:
            print(f"{layout} failed. Its files are in {folder}")
            raise
        figures = (len(faults), run.summary["steps"], len(run.events("restart")), len(run.events("resumed")))
        figures += (run.summary["episodes"]["trained"], round(time.monotonic() - started))
        print(f"| {layout} | {' | '.join(map(str, figures))} |", flush=True)
        for fault in faults:
            tally.update([fault.target, fault.signal.name, fault.moment or "any moment"])
        shutil.rmtree(folder)
    print(", ".join(f"{word}: {count}" for word, count in sorted(tally.items())))


if __name__ == "__main__":
    main()
