"""Training, syncing, resuming and exporting only adapters."""

import json
import shutil
from statistics import fmean

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from pytest import approx
from safetensors.torch import load_file

import freewheel as fw
from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.config.sections.model import LoraSettings
from freewheel.config.sections.workers import TrainerSettings
from freewheel.model.policy import Policy
from freewheel.store.episodes import EpisodeReader
from freewheel.trainer.trainer import Trainer
from freewheel.weight_sync.flat_file import FlatFiles

from support.models import (
    CPU,
    action_logprobs,
    branching_traces,
    make_record,
    plain_model,
    save_model,
    step_with_gradients,
)
from support.runs import RunFiles, freewheel, write_recipe
from support.training import GROUPS, REWARDS

LORA = LoraSettings(rank=4)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_only_adapters_train_and_sync_and_the_reference_is_the_same_model_without_them(
    each_model, tmp_path, checkpointing
):
    traces = branching_traces()
    policy = Policy(each_model, CPU, torch.float32, LORA)
    settings = TrainerSettings(lr=0.01, activation_checkpointing=checkpointing)
    trainer = Trainer(policy, settings, AlgorithmSettings(name="ppo-ewma", kl_weight=0.1), torch.float32)
    record = make_record(traces, REWARDS, GROUPS)
    assert trainer.step(record, traces).metrics["reference_kl"] == 0
    policy.save(tmp_path)
    adapted = AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    base = plain_model(each_model)
    gaps = torch.cat([action_logprobs(base, trace) - action_logprobs(adapted, trace) for (trace,) in traces])
    FlatFiles(policy, torch.float32).write(str(tmp_path / "snapshot"), 1)
    engine = Policy(each_model, CPU, torch.float32, LORA)
    FlatFiles(engine, torch.float32).read(str(tmp_path / "snapshot"))
    assert all(map(torch.equal, engine.model.parameters(), policy.model.parameters()))
    assert (tmp_path / "snapshot").stat().st_size < (each_model / "model.safetensors").stat().st_size / 10

    result, gradients = step_with_gradients(trainer, record, traces)
    assert result.metrics["reference_kl"] == approx((gaps.exp() - 1 - gaps).mean().item(), rel=1e-3)
    assert trainer._reference is policy and len(gradients) == 2 * 7 * 2
    assert all("lora_" in name and gradient.any() for name, gradient in gradients.items())


def test_an_unknown_target_is_refused_with_the_nearest(model):
    with pytest.raises(fw.InputError, match="Did you mean 'q_proj'"):
        Policy(model, CPU, torch.float32, LoraSettings(targets=["qproj"]))


@pytest.mark.long
def test_a_lora_run_learns_resumes_without_its_cache_and_exports_merged_or_not(tmp_path, monkeypatch):
    monkeypatch.setenv("FREEWHEEL_CACHE", str(tmp_path / "cache"))
    (tmp_path / "own.py").write_text("def centred(rewards):\n    return rewards - rewards.mean()\n")
    recipe = write_recipe(
        tmp_path,
        run={"steps": 20},
        lora={"rank": 8},
        algorithm={"kl_weight": 0.001, "advantage": "own.py:centred"},
        trainer={"batch_size": 32, "threads": 1},
        schedule={"max_staleness": 1},
        curriculum={"enabled": True},
        eval=[{"max_tasks": 2}],
    )
    freewheel("train", recipe)
    shutil.rmtree(tmp_path / "cache")
    run = RunFiles((tmp_path / "run").rename(tmp_path / "moved"))
    shutil.rmtree(run.checkpoints.path(20))
    fw.resume(run.path, {"run.steps": 24})
    run.assert_each_step_was_done_once()
    assert run.events("replayed") and not run.events("inputs_changed")
    # A batch is 32 noisy episodes, and which tasks it has depends on timing, so means are compared.
    rewards = [row["train/reward"] for row in run.steps]
    assert fmean(rewards[-10:]) > fmean(rewards[:3]) + 0.08
    assert (
        max(row["train/mismatch_max"] for row in run.steps) < 1e-3
        and run.steps[-1]["train/reference_kl"] > 0.01
    )
    assert {"adapter_model.safetensors", "optimizer.safetensors"} == {
        file.name for file in run.checkpoints.find().glob("*.safetensors")
    }

    freewheel("export", run.path, tmp_path / "adapters")
    freewheel("export", run.path, tmp_path / "merged", "--merge")
    exported = [*(tmp_path / "merged").iterdir(), *(tmp_path / "adapters").iterdir()]
    assert {file.stat().st_mode for file in exported} == {recipe.stat().st_mode}
    assert not any("lora" in name for name in load_file(tmp_path / "merged" / "model.safetensors"))
    reader = EpisodeReader(run.path / "episodes.db")
    trace = next(reader.rows(evaluation="val", step=24))["traces"][0]
    reader.close()
    for model in (
        plain_model(tmp_path / "merged"),
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapters"),
    ):
        logprobs = model(torch.tensor([trace["tokens"]])).logits[0, -2].log_softmax(-1)
        assert logprobs[trace["tokens"][-1]].item() == approx(trace["logprobs"][-1], abs=1e-3)

    tasks = [json.loads(line) for line in freewheel("tasks", run.path, "--jsonl").stdout.splitlines()]
    passed = [episode for episode in run.episodes(state="trained") if episode["reward"] >= 1]
    first = {
        episode["task_id"]: episode["trained_step"]
        for episode in sorted(passed, key=lambda episode: -episode["trained_step"])
    }
    assert (
        len(tasks) == 16 and {row["task_id"]: row["first_solved"] for row in tasks if row["passes"]} == first
    )
    assert sum(row["train/tasks_first_solved"] for row in run.steps) == len(first)


@pytest.mark.parametrize("published_in", [torch.bfloat16, torch.float32])
def test_generation_from_frozen_weights_gives_the_trainers_logits(tmp_path, published_in):
    folder = save_model(tmp_path, "llama", intermediate_size=2048, mlp_bias=True, initializer_range=0.05)
    plain_model(folder).to(published_in).save_pretrained(folder)
    layer = Policy(folder, CPU, torch.float32, LORA).model.model.layers[0].mlp.up_proj.base_layer
    inputs = torch.randn(1, 5, layer.in_features, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.linear(inputs.double(), layer.weight.double(), layer.bias.double())
    with torch.inference_mode():
        # Rounding fp32 weights to 16 bits would be off by 1e-4 or so.
        assert (layer(inputs) - expected).abs().max() < 5e-6
