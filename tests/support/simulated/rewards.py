"""A run's rows of metrics from scripted rewards, fed to the real health monitor and retention."""

import math
import random

from freewheel.config.loading import load_recipe
from freewheel.monitoring.batch_metrics import episode_metrics
from freewheel.monitoring.health.history import CHANGED, CONDITIONS_CHANGED
from freewheel.monitoring.health.monitor import ROLLED_BACK, Alert, Collapse, HealthMonitor
from freewheel.monitoring.health.retention import Retention
from freewheel.records import Episode, Task

SOURCE_CHANGED = {CONDITIONS_CHANGED: 1, f"{CHANGED}source/vault": 1, f"{CHANGED}train": 1}


def measure(rewards):
    task = Task({})
    return episode_metrics(
        [Episode(task, group=number // 8, reward=reward) for number, reward in enumerate(rewards)]
    )


class ScriptedRun:
    """Rows from the code that a real run computes them with. A reward is a pass rate, or a function."""

    def __init__(self, overrides=(), recipe="vault-grpo", seed=0, batch=32):
        self.recipe = load_recipe(recipe, overrides)
        self.monitor = HealthMonitor(self.recipe)
        self.retention = Retention(self.monitor, self.recipe)
        self.chance = random.Random(seed)
        self.batch = batch
        self.step = 0
        self.rows = []
        self.events = []
        self.kept = {0}

    def train(self, steps, *rewards, outlier=None, extra=None):
        for _ in range(steps):
            self.step += 1
            row = {"train/episodes": self.batch, "schedule/stale": 0}
            everything = []
            for source, reward in zip(self.recipe.source, rewards, strict=True):
                scores = [self.draw(reward) for _ in range(self.batch)]
                scores[0] = scores[0] if outlier is None else outlier
                everything += scores
                measured = measure(scores) | {"scored": self.batch}
                row |= {f"source/{source.name}/{key}": value for key, value in measured.items()}
            overall = measure(everything) if len(rewards) > 1 else measured
            row |= {f"train/{key}": value for key, value in overall.items()}
            self.observe(row | (extra or {}))
            if self.step % self.recipe.checkpoint.every == 0 or self.retention.is_scored(self.step):
                self.kept = self.retention.wanted(self.kept | {self.step}, is_over=False) | {self.step}
        return self

    def draw(self, reward):
        return reward(self.chance) if callable(reward) else float(self.chance.random() < reward)

    def evaluate(self, reward, step=None, tasks=72, extra=None):
        error = math.sqrt(reward * (1 - reward) / tasks)
        reach = max(2 * error, 0.04)
        scores = {"reward": reward, "reward_std": error * math.sqrt(tasks), "reward_error": error}
        scores |= {"reward_low": reward - reach, "reward_high": reward + reach, "episodes": tasks}
        row = {f"eval/val/{key}": value for key, value in scores.items()}
        self.observe(row | {"step": self.step if step is None else step} | (extra or {}))
        return self

    def roll_back(self, extra=None):
        target = self.retention.rollback_target(self.kept)
        self.step += 1
        self.observe({ROLLED_BACK: target, "train/episodes": 0} | (extra or {}))
        self.kept.add(self.step)
        return target

    def observe(self, row):
        row = {"step": self.step} | row
        self.rows.append(row)
        self.retention.observe(row)
        self.events += self.monitor.observe(row)

    @property
    def alarms(self):
        return [event.name for event in self.events if isinstance(event, Alert)]

    @property
    def collapses(self):
        return [event for event in self.events if isinstance(event, Collapse)]
