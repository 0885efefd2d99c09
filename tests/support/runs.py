"""Starting real runs, and reading what they leave."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import closing, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
import tomli_w
import torch
from safetensors.torch import load_file

from freewheel.config.loading import load_recipe
from freewheel.episode_tree import trained_episodes
from freewheel.model.policy import Policy
from freewheel.store.database import Database
from freewheel.store.episodes import EpisodeReader, tree_of
from freewheel.store.folder import RunFolder
from freewheel.store.ledger import Ledger
from freewheel.store.steps import StepLog
from freewheel.trainer.trainer import Trainer

from support.models import plain_model
from support.waiting import eventually

TOY_ENVS = Path(__file__).with_name("toy_envs.py")
needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
COMMAND = [sys.executable, "-m", "freewheel"]


def write_recipe(folder, env="Letters", source=None, **sections):
    recipe = {
        "run": {"dir": "run", "steps": 4},
        "model": {"name": "tiny"},
        "rollout": {"group_size": 4, "temperature": 1.0, "max_turn_tokens": 8, "max_episode_tokens": 256},
        "algorithm": {"name": "grpo"},
        "trainer": {"batch_size": 8, "lr": 3e-3, "devices": ["cpu"]},
        # The toy rewards are noisy, pay for any letters, and use the same tasks in both splits.
        "check": {"allow": ["lazy_answer", "overlap", "fault"]},
        "engine": {"devices": ["cpu"]},
        "source": [{"name": "toy", "env": f"{TOY_ENVS}:{env}"} | (source or {})],
    }
    for name, section in sections.items():
        recipe[name] = recipe.get(name, {}) | section if isinstance(section, dict) else section
    path = folder / "recipe.toml"
    path.write_text(tomli_w.dumps(recipe))
    return path


def freewheel(*arguments, status=0, **options):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


@contextmanager
def in_background(*arguments, command="train", **options):
    process = subprocess.Popen(
        [*COMMAND, command, *arguments],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


def after_more_steps(run, controller, count=2):
    wanted = len(run.steps) + count
    eventually(lambda: len(run.steps) >= wanted or controller.poll() is not None)
    assert controller.poll() is None, controller.stderr.read()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Traps:
    """See traps/sitecustomize.py. A process that is started with `environment` can be held, and found."""

    def __init__(self, folder):
        self.folder = folder / "traps"
        self.folder.mkdir()
        path = [str(Path(__file__).with_name("traps")), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = os.environ | {"TRAPS": str(self.folder), "PYTHONPATH": os.pathsep.join(path)}

    def arm(self, point):
        (self.folder / f"{point}.armed").touch()

    def is_sprung(self, point):
        return (self.folder / f"{point}.sprung").exists() and not (self.folder / f"{point}.armed").exists()

    def release(self):
        for file in self.folder.glob("*.sprung"):
            file.unlink()

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TRAPS") == str(self.folder) and not is_gone(process):
                    found.append(process)
        return found


class RunFiles:
    """Reads a run's folder afresh at each use, so it also follows a run that is going on."""

    def __init__(self, path):
        self.path = path
        self.checkpoints = RunFolder(path).checkpoints

    def _lines(self, name):
        path = self.path / name
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    @property
    def summary(self):
        return json.loads((self.path / "summary.json").read_text())

    @property
    def steps(self):
        return [row for row in self._lines("metrics.jsonl") if "train/episodes" in row]

    @property
    def evaluations(self):
        return [row for row in self._lines("metrics.jsonl") if "eval/val/reward" in row]

    @property
    def worst_mismatch(self):
        """A step during which no engine is up has none."""
        return max(row["train/mismatch_kl"] for row in self.steps if "train/mismatch_kl" in row)

    @property
    def continued_turns(self):
        """How often the weights changed within a turn."""
        traces = [trace for episode in self.episodes() for trace in episode["traces"]]
        return sum(0 <= before < after for trace in traces for before, after in pairwise(trace["versions"]))

    def event_rows(self, kind):
        return [row for row in self._lines("events.jsonl") if row["kind"] == kind]

    def events(self, kind):
        return [row["message"] for row in self.event_rows(kind)]

    def records(self):
        with closing(Database(self.path / "episodes.db")) as database:
            log = StepLog(database)
            records = [log.find(step) for step in range(log.done + 2)]
        return [record for record in records if record]

    def replay(self, start, model=None):
        """A trainer that has redone, in this process, every step since a checkpoint or the first `model`."""
        recipe = load_recipe(self.path)
        policy = Policy(model or self.checkpoints.find(start), torch.device("cpu"), torch.float32)
        trainer = Trainer(policy, recipe.trainer, recipe.algorithm, torch.float32)
        if model is None:
            trainer.restore(policy.folder)
        with closing(Database(self.path / "episodes.db")) as database:
            for record in self.records():
                if record.step > start:
                    episodes = trained_episodes(Ledger(database).episodes(record.episodes))
                    trainer.step(record, [episode.traces for episode in episodes])
        torch.set_num_threads(1)
        return trainer

    def weights(self, step):
        return load_file(self.checkpoints.find(step) / "model.safetensors")

    def assert_replay_is_exact(self, start, model=None):
        trainer = self.replay(start, model)
        last = self.summary["steps"]
        rebuilt = trainer.policy.model.state_dict()
        earlier, final = (
            plain_model(folder).state_dict()
            for folder in (trainer.policy.folder, self.checkpoints.find(last))
        )
        assert all(torch.equal(rebuilt[name], weight) for name, weight in final.items())
        assert not any(torch.equal(earlier[name], weight) for name, weight in final.items())
        for file, tensors in trainer.copy_state().files.items():
            stored = load_file(self.checkpoints.find(last) / file)
            assert stored.keys() == tensors.keys() and all(
                torch.equal(stored[key], tensors[key]) for key in stored
            )

    def assert_each_step_was_done_once(self):
        assert self.summary["status"] == "finished"
        self.assert_no_episode_was_trained_twice()

    def assert_no_episode_was_trained_twice(self):
        self.assert_counts_add_up()
        assert [row["step"] for row in self.steps] == list(range(1, self.summary["steps"] + 1))
        assert [row["time"] for row in self.steps] == sorted(row["time"] for row in self.steps)
        assert len({row["step"] for row in self.evaluations}) == len(self.evaluations)
        in_steps = sorted(
            (episode_id, record.step) for record in self.records() for episode_id in record.episodes
        )
        episodes = self.episodes()
        assert in_steps == [
            (episode["id"], episode["trained_step"]) for episode in episodes if episode["state"] == "trained"
        ]
        assert len(episodes) == self.summary["episodes"]["started"]

    def assert_trees_are_whole(self, max_staleness):
        """For a source `toy` that is a `talker_source`: each step trained on all that its roots spawned."""
        for record, metrics in zip(self.records(), self.steps, strict=True):
            roots = self.episodes(step=record.step)
            helpers = [
                member for root in roots for member in tree_of(root) if member.get("agent") == "helper"
            ]
            assert (
                len(record.rewards) - len(roots)
                == len(helpers)
                == metrics["source/toy/agent/helper/episodes"]
            )
            assert metrics.get("source/toy/agent/frozen/episodes", 0) == 0
            for root in roots:
                rounds = len(root["credits"])
                agents = Counter(member.get("agent") for member in tree_of(root))
                assert agents == Counter({None: 1, "helper": 1 + 2 * rounds, "frozen": rounds})
            for helper in helpers:
                assert record.step - 1 - helper["traces"].traces[0].first_version <= max_staleness

    def pids(self, role):
        return [int(pid) for pid in re.findall(rf"{role} \(pid (\d+)", " ".join(self.events("workers")))]

    def episodes(self, **filters):
        with closing(EpisodeReader(self.path / "episodes.db")) as reader:
            return list(reader.rows(**filters))

    def assert_counts_add_up(self):
        counts = dict(self.summary["episodes"])
        assert counts.pop("started") == sum(counts.values()) > 0
