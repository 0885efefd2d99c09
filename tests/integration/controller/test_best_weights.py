"""Real runs keep their best weights through collapses, edits and resumes."""

import json
import shlex

import pytest
import torch
from safetensors.torch import load_file

import freewheel as fw
from freewheel.config.loading import load_recipe
from freewheel.config.metric_names import check_best_metric
from freewheel.errors import InputError
from freewheel.monitoring.health.history import CONDITIONS_CHANGED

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
            all(torch.equal(run.weights(0)[name], weight) for name, weight in first.weights(1).items())
            != again
        )
