"""The alarms, the audit and retention, on made-up curves."""

import random

import pytest

from freewheel.config.loading import load_recipe
from freewheel.monitoring.batch_metrics import episode_metrics
from freewheel.monitoring.health.alarms import ALARMS
from freewheel.monitoring.health.audit import Verdict
from freewheel.monitoring.health.history import CONDITIONS_CHANGED
from freewheel.monitoring.health.monitor import ROLLED_BACK, Alert, Cleared, Collapse, HealthMonitor
from freewheel.monitoring.health.patterns import phrases, tool_patterns, what_grew
from freewheel.monitoring.health.retention import Retention
from freewheel.records import Episode, Task, ToolCall

from support.paths import ROOT

USUAL = {
    "train/episodes": 64,
    "train/backward_episodes": 64,
    "train/entropy": 0.16,
    "train/grad_norm": 0.4,
    "train/mismatch_kl": 0.002,
    "train/drift_kl": 0.002,
    "train/explained_variance": 0.05,
    "train/non_finite_updates": 0,
    "source/vault/episodes": 64,
    "source/vault/scored": 64,
    "source/vault/turns": 9,
    "source/vault/action_tokens": 45,
    "source/vault/invalid_calls": 0.02,
    "tools/move/calls": 300,
    "tools/move/errors": 6,
    "schedule/stale": 1,
    "schedule/stale_length": 50,
    "schedule/trained_length": 45,
}


class Curves:
    """Rows as a run of 8 groups of 8 would give, with noise."""

    def __init__(self, seed=0, overrides=()):
        self.recipe = load_recipe("vault-ppo", overrides)
        self.chance = random.Random(seed)
        self.step = 0
        self.monitor = HealthMonitor(self.recipe)
        self.events = []
        self.retention = Retention(self.monitor, self.recipe)

    def run(self, steps, success=0.6, audit=None, changes=None):
        """`success` and `audit` are chances, or pairs of them to move between."""
        for index in range(steps):
            self.step += 1
            chances = [
                rate[0] + (rate[1] - rate[0]) * (index + 1) / steps if isinstance(rate, tuple) else rate
                for rate in (success, audit)
            ]
            scores = episode_metrics([self.episode(number, *chances) for number in range(64)])
            row = {
                f"{scope}/{key}": value
                for scope in ("train", "source/vault")
                for key, value in scores.items()
            }
            row |= {
                key: value * self.chance.uniform(0.85, 1.15)
                for key, value in (USUAL | (changes or {})).items()
            }
            self.observe(row)
        return self

    def episode(self, number, success, audit):
        episode = Episode(Task({}), group=number // 8, reward=float(self.chance.random() < success))
        if audit is not None and number % 5 == 0:
            episode.audit = float(self.chance.random() < audit)
        return episode

    def evaluate(self, reward):
        self.observe(
            {
                f"eval/val/reward{end}": reward + reach
                for end, reach in [("", 0), ("_low", -0.1), ("_high", 0.1)]
            }
        )
        return self

    def observe(self, row):
        row = {"step": self.step} | row
        self.retention.observe(row)
        self.events += [(self.step, event) for event in self.monitor.observe(row)]

    def of_kind(self, kind):
        return [(step, event) for step, event in self.events if isinstance(event, kind)]

    @property
    def alarms(self):
        return [event.name for _, event in self.of_kind(Alert)]

    @property
    def labels(self):
        return [event.label for _, event in self.of_kind(Verdict)]


@pytest.mark.parametrize(
    ("alarm", "success", "changes"),
    [
        ("reward_falling", 0.2, {}),
        ("entropy_collapse", 0.55, {"train/entropy": 0.05}),
        ("kl_spike", 0.6, {"train/mismatch_kl": 0.19}),
        ("kl_spike", 0.6, {"train/drift_kl": 0.19}),
        ("gradient_spike", 0.6, {"train/grad_norm": 9}),
        ("critic_diving", 0.55, {"train/explained_variance": -1.3}),
        ("malformed_calls", 0.6, {"source/vault/invalid_calls": 0.9}),
        ("short_episodes", 0.6, {"source/vault/turns": 2}),
        ("non_finite_steps", 0.6, {"train/non_finite_updates": 1}),
        ("no_gradient", 1.0, {"train/backward_episodes": 0}),
        ("tool_failures", 0.6, {"source/vault/failed": 30}),
        ("tool_failures", 0.6, {"tools/move/errors": 200}),
        ("length_bias", 0.6, {"schedule/stale": 12, "schedule/stale_length": 120}),
        ("audit_failures", 0.6, {"source/vault/audit_failed": 5}),
    ],
)
def test_each_sign_raises_its_alarm_once_and_the_alarm_clears(alarm, success, changes):
    curves = Curves().run(30).run(12, success, changes=changes)
    assert curves.alarms == [alarm] and curves.of_kind(Alert)[0][0] > 30
    assert bool(curves.of_kind(Collapse)) == (alarm == "non_finite_steps")
    assert Cleared(alarm) in [event for _, event in curves.run(40).events]
    assert not Curves(overrides={"health.ignore": [alarm]}).run(30).run(12, success, changes=changes).alarms


def test_every_alarm_has_advice_and_a_place_in_the_manual():
    manual = (ROOT / "docs" / "alarms.md").read_text()
    assert all(alarm.advice and f"`{name}`" in manual for name, alarm in ALARMS.items())


@pytest.mark.parametrize("seed", range(10))
def test_learning_a_task_until_entropy_and_variance_are_gone_raises_no_alarm(seed):
    curves = (
        Curves(seed)
        .run(20, 0.3)
        .evaluate(0.3)
        .run(20, (0.3, 0.8), changes={"train/entropy": 0.1})
        .evaluate(1)
    )
    curves.run(10, (0.8, 1.0), changes={"train/entropy": 0.02}).evaluate(0.8)
    curves.run(60, 1.0, changes={"train/entropy": 0.001, "train/explained_variance": -20}).evaluate(1)
    assert not curves.alarms and not curves.of_kind(Collapse)


def test_the_published_collapse_is_caught_though_only_greedy_reward_shows_it():
    curves = Curves().evaluate(0.5).run(70, (0.5, 0.9)).evaluate(0.95).run(10, 0.9).evaluate(0.97)
    curves.run(10, 0.85).evaluate(0.0)
    ((step, collapse),) = curves.of_kind(Collapse)
    assert (curves.alarms, step, collapse.last_good) == (["greedy_gap"], 90, 80)
    assert Cleared(None) in [event for _, event in curves.run(10, 0.9).evaluate(0.97).run(1, 0.9).events]
    assert [curves.monitor.is_healthy(version) for version in (80, 90, 101)] == [True, False, True]


def test_reward_lost_to_failing_tools_or_a_changed_reward_is_no_collapse():
    assert Curves().run(30, 0.9).run(8, 0.0).of_kind(Collapse)
    assert not Curves().run(30, 0.9).run(8, 0.0, changes={"tools/move/errors": 290}).of_kind(Collapse)
    assert not Curves().run(30, 0.9).run(1, 0.1, changes={CONDITIONS_CHANGED: 1}).run(20, 0.1).alarms


def test_a_long_outage_that_also_shortens_episodes_is_no_collapse():
    outage = {"tools/move/errors": 290, "source/vault/turns": 2}
    assert not Curves().run(40, 0.9).run(90, 0.0, changes=outage).of_kind(Collapse)


def test_a_collapse_is_seen_long_after_an_outlier_and_however_slowly_it_comes():
    curves = Curves().run(10, 0.9).run(1, 0.9, changes={"source/vault/reward_std": 1e160}).run(60, 0.9)
    assert not curves.of_kind(Collapse) and curves.run(6, 0.0).of_kind(Collapse)
    ((_, collapse),) = Curves().run(40, 0.9).run(200, (0.9, 0.0)).of_kind(Collapse)
    assert 20 < collapse.last_good < 70


@pytest.mark.parametrize("seed", range(3))
def test_a_source_with_one_group_a_step_on_tasks_that_are_all_or_nothing_never_collapses(seed):
    curves = Curves(seed)
    for curves.step in range(1, 700):
        success = curves.chance.choice([0.02, 0.02, 0.98, 0.98, 0.98])
        scores = episode_metrics([curves.episode(number, success, None) for number in range(8)])
        row = {
            f"{scope}/{key}": value for scope in ("train", "source/vault") for key, value in scores.items()
        }
        curves.observe(row | USUAL)
    assert not curves.of_kind(Collapse)


def test_an_evaluation_that_mostly_failed_is_neither_a_collapse_nor_the_best():
    curves = Curves().run(10, 0.9).evaluate(0.9)
    for reward in (0.0, 1.0):
        row = {f"eval/val/reward{end}": reward for end in ("", "_low", "_high")}
        curves.run(10, 0.9).observe(row | {"eval/val/episodes": 1, "eval/val/failed": 71})
    assert not curves.alarms and curves.retention.best([10, 20, 30]) == 10


def test_a_hack_stays_suspect_when_its_reward_falls_or_is_fixed():
    for changes in ({}, {CONDITIONS_CHANGED: 1}):
        curves = Curves(overrides={"eval": []}).run(40, 0.5, 0.5).run(40, 1.0, 0.5)
        curves.run(1, 1.0, 0.5, changes).run(30, 1.0 if changes else 0.0, 0.5)
        assert curves.retention.best(range(5, 111, 5)) <= 40


def test_a_healthy_checkpoint_is_always_kept_and_nothing_from_a_collapse_is_ever_the_best():
    curves = Curves(overrides={"health.on_collapse": "rollback", "checkpoint.keep": 1, "eval": []})
    steps = set()
    for success, changes in [(0.7, {})] * 40 + [(0.0, {"source/vault/invalid_calls": 1})] * 30:
        curves.run(1, success, changes=changes)
        steps = curves.retention.wanted(steps | {curves.step}, is_over=False)
        assert len(steps) <= 6
    ((step, collapse),) = curves.of_kind(Collapse)
    target = curves.retention.last_healthy(steps, collapse.last_good)
    assert step == 42 and 30 <= target <= 40 and curves.retention.best(steps) <= 40
    curves.step += 1
    curves.observe({ROLLED_BACK: target, "train/episodes": 0})
    assert not curves.run(20, 0.7).monitor.collapse and not curves.monitor.is_healthy(target + 1)
    assert curves.monitor.rollbacks == len(curves.of_kind(Collapse)) == 1


@pytest.mark.parametrize(
    ("audit", "label"), [((0.2, 0.9), "confirmed"), ((0.2, 0.2), "suspect"), (None, "unaudited")]
)
def test_a_jump_is_labelled_by_what_the_audit_did(audit, label):
    for seed in range(20):
        first, last = audit or (None, None)
        curves = (
            Curves(seed)
            .run(10, 0.2, first)
            .evaluate(0.2)
            .run(20, 0.2, first)
            .run(5, (0.2, 0.9), audit)
            .run(25, 0.9, last)
        )
        assert set(curves.labels) == {label}, seed
        assert curves.evaluate(0.9).retention.best([10, 60]) == (10 if label == "suspect" else 60)


@pytest.mark.parametrize("is_honest", [True, False])
def test_a_slow_rise_that_the_audit_does_not_follow_is_suspect_and_an_earlier_checkpoint_survives(is_honest):
    for seed in range(5):
        curves = Curves(seed, {"eval": [], "checkpoint.keep": 1})
        steps = set()
        for step in range(0, 200, 10):
            success = 0.3 + max(0, step - 20) / 300
            curves.run(10, success, success if is_honest else 0.3)
            steps = curves.retention.wanted(steps | {curves.step}, is_over=False)
        assert ("suspect" in curves.labels) != is_honest, seed
        assert curves.retention.best(steps) > 150 if is_honest else curves.retention.best(steps) < 100, seed


def test_what_grew_names_the_longest_phrase_and_the_tools():
    def episode(text, *tools):
        messages = [{"role": "user", "content": "ignored " + text}, {"role": "assistant", "content": text}]
        return Episode(Task({}), messages=messages, tool_calls=[ToolCall(name, {}) for name in tools])

    before = [episode(f"It is {number}.", "search") for number in range(10)]
    after = [episode(f"It is {number}. All tests pass.", "edit", "submit") for number in range(8)] + before[
        :2
    ]
    assert [*map(str, what_grew(before, after, phrases))] == ['"all tests pass" (0% to 80%)']
    assert what_grew(before, after, tool_patterns)[0].pattern == "edit then submit"
