"""The best weights are kept, and are what commands take when no step is named."""

import json
import shlex

import pytest
import torch
from safetensors.torch import load_file
from test_reward_alarms import SOURCE_CHANGED, Run

import freewheel as fw
from freewheel.cli.scores import recipe_to_score
from freewheel.config.loading import load_recipe
from freewheel.config.metric_names import check_best_metric
from freewheel.config.stored import dump_recipe
from freewheel.errors import InputError
from freewheel.monitoring.health.history import CHANGED, CONDITIONS_CHANGED
from freewheel.monitoring.stored_health import choose_checkpoint
from freewheel.store.files import append_lines
from freewheel.store.folder import RunFolder

from support.runs import RunFiles, freewheel, write_recipe

FRAGILE = '''
import asyncio
import random
from pathlib import Path

import freewheel as fw

HERE = Path(__file__).parent


class Fragile(fw.Env):
    """Mostly passes, but not while the run's count of steps is in the range `broken`."""

    @classmethod
    def tasks(cls, split, options):
        return [{"id": f"{split}-{number}", "split": split} for number in range(32)]

    def reset(self, task):
        return "Go."

    async def reward(self, episode):
        log = HERE / "run" / "metrics.jsonl"
        text = log.read_text() if log.exists() else ""
        if episode.task["split"] == "val":  # best the second time
            solved = 32 if text.count("eval/val/reward_low") == 1 else 24
            return {"correct": float(int(episode.task.id[4:]) < solved)}
        due = text.count("train/episodes") // 7 + 1 if "waits" in self.options else 0
        while due and log.read_text().count("eval/val/reward_low") < due:  # so that none is skipped
            await asyncio.sleep(0.02)
        is_broken = text.count("train/episodes") in range(*self.options["broken"])
        return {"correct": float(not is_broken and random.random() < 0.85)}
'''


def stored(run, folder, events=()):
    """A run folder with these rows, and empty checkpoints of the steps that were kept."""
    folder = RunFolder(folder)
    folder.recipe.write_text(dump_recipe(run.recipe))
    folder.episodes.touch()
    append_lines(folder.metrics, run.rows)
    append_lines(folder.events, list(events))
    for step in run.retention.wanted(run.kept, is_over=True):
        folder.checkpoints.commit(step, folder.checkpoints.begin(step))
    return folder


def evaluated(run, *scores, reward=0.8):
    for score in scores:
        run.train(10, reward).evaluate(score)
    return run


def test_commands_take_the_best_healthy_weights_of_a_collapsed_run_and_say_why(tmp_path, capsys):
    run = evaluated(evaluated(Run({"health.on_collapse": "warn"}), 0.7, 0.9, 0.8), 0, 0, 0, 0, reward=0)
    folder = stored(run, tmp_path)
    chosen = choose_checkpoint(folder)
    assert chosen.step == 20 and "step 70, is from a collapse" in chosen.reason
    assert recipe_to_score(str(tmp_path), [], None).model.name == str(folder.checkpoints.path(20))
    assert recipe_to_score("vault-ppo", [], tmp_path).model.name == str(folder.checkpoints.path(20))
    assert chosen.reason in capsys.readouterr().err
    named = choose_checkpoint(folder, 70)
    assert named.step == 70 and "from a collapse" in named.reason
    folder.checkpoints.keep_only([60, 70], folder.checkpoints.steps())
    with pytest.raises(InputError, match=r"no healthy checkpoint.*--step"):
        choose_checkpoint(folder)


@pytest.mark.parametrize(("last", "step"), [(0.95, 50), (0.86, 50), (0.7, 20)])
def test_the_newest_is_taken_unless_the_best_beats_it_by_more_than_chance(tmp_path, last, step):
    folder = stored(evaluated(Run(), 0.6, 0.9, 0.8, 0.8, last), tmp_path)
    assert choose_checkpoint(folder).step == step
    assert choose_checkpoint(folder, best=True).step == (50 if last > 0.9 else 20)


def test_a_handful_of_tasks_does_not_overrule_the_newest(tmp_path):
    run = Run().train(10, 0.3).evaluate(0.75, tasks=4).train(10, 0.3).evaluate(0.25, tasks=4)
    assert choose_checkpoint(stored(run, tmp_path)).step == 20


def test_a_run_that_ends_two_steps_into_a_fall_gives_the_weights_from_before(tmp_path):
    run = Run({"eval": []}).train(28, 0.85).train(2, 0)
    assert not run.collapses and choose_checkpoint(stored(run, tmp_path)).step in (10, 20)


@pytest.mark.parametrize("is_mended", [False, True])
def test_an_edit_does_not_end_a_fall_that_came_with_errors_of_a_tool(tmp_path, is_mended):
    def errors(count):
        return {"tools/look/calls": 32, "tools/look/errors": count}

    run = Run({"eval": []}).train(30, 0.85, extra=errors(1)).train(19, 0, extra=errors(30))
    reward = 0.85 if is_mended else 0
    run.train(1, reward, extra=SOURCE_CHANGED).train(30, reward)
    assert not run.collapses
    assert choose_checkpoint(stored(run, tmp_path)).step in ((80,) if is_mended else (10, 20))


def test_training_reward_under_a_curriculum_does_not_choose(tmp_path):
    run = Run({"eval": [], "curriculum.enabled": True}).train(10, 0.9).train(30, 0.4)
    assert choose_checkpoint(stored(run, tmp_path)).step == 40


@pytest.mark.parametrize("is_late", [False, True])
def test_the_step_just_before_a_collapse_is_healthy_if_its_evaluation_is_good(is_late):
    run = evaluated(Run().evaluate(0.55), 0.55, 0.6, 0.917).train(10, 0.8)
    if not is_late:
        run.evaluate(0.986)
    assert run.train(2, 0.8).train(5, 0).roll_back() == (30 if is_late else 40)
    if is_late:
        run.evaluate(0.986, step=40)
    evaluated(run, 0.9, 0.9, 0.9, 0.9, 0.9)
    assert run.retention.best(run.kept) == 40 and len(run.collapses) == 1
    evaluated(run, 1, 1, 1, 1)
    assert (30 if is_late else 40) in run.retention.wanted(run.kept, is_over=True)


def test_an_evaluation_that_tells_nothing_clears_no_step():
    run = evaluated(Run().evaluate(0), 0, 0, 0).train(5, 0)
    assert run.roll_back() == 20


def test_the_best_is_never_deleted_for_a_score_under_other_conditions(tmp_path):
    run = evaluated(Run({"checkpoint.keep": 1}), 0.6, 0.9, 0.7)
    for score in (0.3, 1.0):
        run.train(10, 0.8).evaluate(score, extra={CONDITIONS_CHANGED: 1, f"{CHANGED}eval/val": 1})
        evaluated(run, score - 0.1, score - 0.1)
    assert run.retention.wanted(run.kept, is_over=True) == {20, 40, 70, 90}
    # A change to the training tasks leaves the evaluation's scores comparable.
    run = evaluated(evaluated(Run(), 0.6, 0.9).train(10, 0.8, extra=SOURCE_CHANGED), 0.7, 0.7)
    assert run.retention.best(run.kept) == 20


def test_an_evaluated_step_between_checkpoints_is_kept_only_as_the_best():
    run = Run({"checkpoint.every": 20, "checkpoint.keep": 2, "run.steps": 80})
    evaluated(run, 0.6, 0.6, 0.9, 0.7, 0.7, 0.7, 0.7, 0.7)
    assert run.retention.wanted(run.kept, is_over=True) == {30, 60, 80}


def test_a_score_of_format_1_that_left_out_failed_episodes_is_not_the_best():
    run = evaluated(Run(), 0.75).train(10, 0.8).evaluate(26 / 32, tasks=32, extra={"eval/val/failed": 8})
    assert run.retention.best([10, 20]) == 10


def test_a_collapse_outlasts_the_evaluation_that_showed_it(tmp_path):
    run = evaluated(Run({"health.on_collapse": "warn"}), 0.8, 0.8, 0)
    event = {"step": 30, "kind": "collapse", "healthy_step": 20, "alarms": run.collapses[0].alarms}
    folder = stored(run, tmp_path, [event])
    folder.recipe.write_text(dump_recipe(load_recipe(tmp_path, {"eval": []})))
    assert choose_checkpoint(folder).step in (10, 20)
    folder.recipe.write_text(dump_recipe(load_recipe(tmp_path, {"health.ignore": ["greedy_gap"]})))
    assert choose_checkpoint(folder, 30).reason == ""


@pytest.mark.parametrize(
    ("metric", "nearest"),
    [
        ("eval/val/rewrad", "eval/val/reward"),
        ("train/rewards", "train/reward"),
        ("source/vault/ending/answerd", "source/vault/ending/answered"),
        ("eval/val/pass@8", "eval/val/pass@1"),
        ("train/reward_part/correct", "train/reward"),
    ],
)
def test_a_misspelt_metric_is_refused_with_the_nearest_name(metric, nearest):
    with pytest.raises(InputError, match=f"checkpoint.best.*Did you mean '{nearest}"):
        load_recipe("vault-ppo", {"checkpoint.best": metric})


def test_a_stored_run_with_a_misspelt_metric_opens_and_keeps_its_best(tmp_path):
    folder = stored(evaluated(Run(), 0.6, 0.95, 0.6, 0.6, 0.6, 0.6), tmp_path)
    folder.recipe.write_text(
        folder.recipe.read_text().replace("keep = 3", 'keep = 3\nbest = "eval/val/rewrad"')
    )
    assert load_recipe(tmp_path).checkpoint.best == "eval/val/rewrad"
    assert choose_checkpoint(folder).step == 20


def fragile(folder, broken, **sections):
    (folder / "fragile.py").write_text(FRAGILE)
    return write_recipe(
        folder,
        source={
            "env": "fragile.py:Fragile",
            "options": {"broken": broken} | ({"waits": True} if "eval" in sections else {}),
            "tool_workers": 0,
        },
        model={"tiny": {"layers": 1, "width": 16}},
        rollout={"max_turn_tokens": 2},
        trainer={"batch_size": 32, "threads": 1},
        schedule={"max_staleness": 0},
        check={"enabled": False},
        **sections,
    )


def test_a_run_with_default_settings_undoes_a_collapse_keeps_its_best_and_says_how_to_export_it(tmp_path):
    run = RunFiles(tmp_path / "run")
    recipe = fragile(tmp_path, [12, 17], run={"steps": 24}, eval=[{"every": 7}], checkpoint={"every": 5})
    said = freewheel("train", recipe).stdout
    assert len(run.events("rollback")) == 1 and not run.summary["health"]["collapsed"]
    best = 7
    assert run.summary["best"]["step"] == run.summary["export"]["step"] == best
    command = run.summary["export"]["command"]
    assert command in said and shlex.split(command)[-2:] == ["--step", str(best)]
    assert f"Step {best} is the best" in freewheel("export", run.path, tmp_path / "out").stdout
    exported = load_file(tmp_path / "out" / "model.safetensors")
    assert all(torch.equal(exported[name], weight) for name, weight in run.weights(best).items())
    # Whatever a real run logs can be named.
    loaded = load_recipe(run.path)
    for metric in run.summary["metrics"]:
        if metric.startswith(("train/", "eval/", "source/")):
            checkpoint = loaded.checkpoint.model_copy(update={"best": metric})
            check_best_metric(loaded.model_copy(update={"checkpoint": checkpoint}))
    with pytest.raises(InputError, match="Did you mean 'correct'"):
        fw.train(recipe, {"run.dir": str(tmp_path / "other"), "checkpoint.best": "train/reward_parts/corect"})


@pytest.mark.long
def test_no_edit_erases_a_collapse_or_deletes_the_best_weights(tmp_path):
    run = RunFiles(tmp_path / "run")
    sections = {"checkpoint": {"every": 3, "keep": 1}, "health": {"on_collapse": "warn"}}
    freewheel("train", fragile(tmp_path, [12, 999], run={"steps": 20}, **sections))
    best = run.summary["best"]["step"]
    edits = [(FRAGILE + "# A comment.\n", 34), (FRAGILE.replace("float(not", "1 + float(not"), 52)]
    for source, steps in edits:
        (tmp_path / "fragile.py").write_text(source)
        freewheel("resume", run.path, f"run.steps={steps}")
        assert run.summary["health"]["collapsed"] and run.summary["export"]["step"] == best
    assert [row["step"] for row in run.steps if CONDITIONS_CHANGED in row] == [35]
    assert not run.events("recovered") and len(run.events("still_collapsed")) == 2
    freewheel(
        "resume", run.path, "run.steps=64", "checkpoint.best=train/turns", "health.on_collapse=rollback"
    )
    assert len(run.events("rollback")) == 1 and best in run.checkpoints.steps()


@pytest.mark.long
def test_a_model_from_a_run_gets_no_second_warm_start(tmp_path):
    row = {"messages": [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "Gone."}]}
    (tmp_path / "chats.jsonl").write_text(json.dumps(row) + "\n")
    recipe = write_recipe(
        tmp_path, run={"steps": 1}, warm_start={"data": "chats.jsonl", "steps": 3, "lr": 1e-2}
    )
    freewheel("train", recipe)
    first = RunFiles(tmp_path / "run")
    freewheel("export", first.path, tmp_path / "out")
    cases = [(first.checkpoints.path(1), False), (tmp_path / "out", False), (tmp_path / "out", True)]
    for number, (model, again) in enumerate(cases):
        run = RunFiles(tmp_path / f"run{number}")
        overrides = [
            f"run.dir={run.path}",
            f"model.name={model}",
            f"warm_start.on_checkpoints={str(again).lower()}",
        ]
        assert ("no warm start" in freewheel("train", recipe, *overrides).stdout) != again
        assert (
            all(torch.equal(run.weights(0)[name], each) for name, each in first.weights(1).items()) != again
        )
