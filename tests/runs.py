"""Starting real runs, and reading what they leave."""

import json
import re
import shutil
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest
import tomli_w

from freewheel.store.episodes import EpisodeReader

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
def in_background(recipe):
    process = subprocess.Popen(
        [*COMMAND, "train", recipe], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


def eventually(condition):
    for _ in range(4000):
        if found := condition():
            return found
        time.sleep(0.03)
    raise AssertionError("it never happened")


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class RunFiles:
    def __init__(self, path):
        self.path = path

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

    def events(self, kind):
        return [row["message"] for row in self._lines("events.jsonl") if row["kind"] == kind]

    def pids(self, role):
        return [int(pid) for pid in re.findall(rf"{role} \(pid (\d+)\)", " ".join(self.events("workers")))]

    def episodes(self, **filters):
        with closing(EpisodeReader(self.path / "episodes.db")) as reader:
            return list(reader.rows(**filters))

    def assert_counts_add_up(self):
        counts = dict(self.summary["episodes"])
        assert counts.pop("started") == sum(counts.values()) > 0
