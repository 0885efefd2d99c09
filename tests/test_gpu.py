"""The CUDA paths, against plain transformers in fp32 on the same device."""

import pytest
import torch
from models import (
    Bench,
    action_logprobs,
    branching_traces,
    make_record,
    make_trainer,
    plain_model,
    random_tokens,
    step_with_gradients,
    worst_gap,
)
from runs import RunFiles, freewheel, write_recipe

from freewheel.model.attention import Layout

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda:0")
SHARED = random_tokens(300, 0)
PROMPTS = [SHARED + random_tokens(count, count) for count in (1, 5, 5, 140)] + [random_tokens(1, 9)]


@pytest.fixture
def varlen_calls(monkeypatch):
    calls, original = [], Layout._attend_varlen
    monkeypatch.setattr(Layout, "_attend_varlen", lambda *args: calls.append(1) or original(*args))
    return calls


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.3)])
def test_the_engine_matches_plain_transformers(each_model, dtype, tolerance, varlen_calls):
    bench = Bench(each_model, capacity=600, device=CUDA, dtype=dtype, prefill_tokens=128)
    completions = bench.generate(PROMPTS, 40)
    assert worst_gap(plain_model(each_model, CUDA), PROMPTS, completions) < tolerance
    assert bool(varlen_calls) == (dtype == torch.bfloat16)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.08)])
def test_packed_gradients_match_plain_transformers(each_model, dtype, tolerance, checkpointing, varlen_calls):
    traces, plain = branching_traces(), plain_model(each_model, CUDA)
    (-torch.cat([action_logprobs(plain, episode[0]) for episode in traces]).mean()).backward()
    trainer = make_trainer(each_model, None, CUDA, dtype, activation_checkpointing=checkpointing)
    _, gradients = step_with_gradients(trainer, make_record(traces, [0.0] * 8), traces)
    for name, parameter in plain.named_parameters():
        assert gradients[name].dtype == torch.float32
        assert (gradients[name] - parameter.grad).norm() < tolerance * parameter.grad.norm(), name
    assert bool(varlen_calls) == (dtype == torch.bfloat16)


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_a_run_finds_the_gpu_and_learns(tmp_path, algorithm):
    recipe = write_recipe(
        tmp_path,
        run={"steps": 40},
        algorithm={"name": algorithm},
        trainer={"devices": [], "batch_size": 32},
        engine={"devices": []},
        eval=[{"temperature": 1.0, "samples": 4, "every": 20}],
    )
    freewheel("train", recipe)
    run = RunFiles(tmp_path / "run")
    run.assert_counts_add_up()
    assert run.evaluations[-1]["eval/val/reward"] > run.evaluations[0]["eval/val/reward"] + 0.2
    # bf16 leaves a mismatch that fp32 on a CPU would not.
    assert 1e-9 < max(row["train/mismatch_kl"] for row in run.steps) < 5e-3
