"""Whole runs on one GPU."""

import os
import shutil
import signal

import pytest

from support.runs import RunFiles, after_more_steps, freewheel, in_background, write_recipe
from support.waiting import eventually

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("algorithm", "overrides"),
    [
        ("ppo", []),
        ("grpo", ["schedule.mode=hybrid", "trainer.activation_checkpointing=true"]),
        ("grpo", ["schedule.mode=sync", "rollout.top_k=50", "trainer.micro_batch_tokens=32"]),
        ("ppo", ["engine.workers=0", "trainer.offload_optimizer=true"]),
    ],
)
def test_a_run_finds_the_gpu_and_learns(tmp_path, algorithm, overrides):
    recipe = write_recipe(
        tmp_path,
        run={"steps": 40},
        algorithm={"name": algorithm},
        trainer={"devices": [], "batch_size": 32},
        engine={"devices": []},
        eval=[{"temperature": 1.0, "samples": 4, "every": 20}],
    )
    freewheel("train", recipe, *overrides)
    run = RunFiles(tmp_path / "run")
    run.assert_counts_add_up()
    assert run.evaluations[-1]["eval/val/reward"] > run.evaluations[0]["eval/val/reward"] + 0.2
    # bf16 leaves a mismatch that fp32 on a CPU would not.
    assert 1e-9 < max(row["train/mismatch_kl"] for row in run.steps) < 5e-3


@pytest.mark.parametrize(
    "sections",
    [
        {"algorithm": {"name": "ppo-ewma", "advantage": "gae", "kl_weight": 0.01, "entropy_bonus": 0.001}},
        {"algorithm": {"name": "m2po"}, "model": {"name": "tiny-moe"}, "rollout": {"top_p": 0.9}},
        {"algorithm": {"name": "gspo", "correction": "truncate", "kl_weight": 0.01}, "lora": {"rank": 8}},
    ],
    ids=["average", "experts", "adapters"],
)
def test_a_run_on_the_gpu_is_rebuilt_from_its_log_and_learns(tmp_path, sections):
    run = RunFiles(tmp_path / "run")
    workers = {"trainer": {"devices": [], "batch_size": 32}, "engine": {"devices": []}}
    freewheel("train", write_recipe(tmp_path, run={"steps": 15}, **workers, **sections))
    shutil.rmtree(run.checkpoints.path(15))
    freewheel("resume", run.path, "run.steps=40")
    run.assert_each_step_was_done_once()
    assert run.events("replayed") and run.steps[-1]["train/reward"] > run.steps[0]["train/reward"] + 0.2
    assert max(row["train/mismatch_kl"] for row in run.steps) < 5e-3


def test_a_killed_trainer_and_engine_are_replaced_while_checkpoints_are_written(tmp_path):
    workers = {"trainer": {"devices": [], "batch_size": 32}, "engine": {"devices": []}}
    run = RunFiles(tmp_path / "run")
    recipe = write_recipe(tmp_path, run={"steps": 10_000}, checkpoint={"every": 3}, **workers)
    with in_background(recipe) as controller:
        eventually(lambda: len(run.steps) > 3)
        for count, role in enumerate(["trainer", "engine"], start=1):
            os.kill(run.pids(role)[-1], signal.SIGKILL)
            eventually(lambda count=count: len(run.events("restart")) == count)
            after_more_steps(run, controller, 4)
        controller.terminate()
        controller.wait()
    freewheel("resume", run.path, f"run.steps={len(run.steps) + 3}")
    run.assert_each_step_was_done_once()
    assert run.worst_mismatch < 5e-3
