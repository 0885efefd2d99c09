"""Models wide enough for the CPU's own kernels, and for bf16."""

import json

import pytest
import torch

import freewheel as fw
from freewheel.config.sections.model import LoraSettings
from freewheel.config.sections.workers import EngineSettings
from freewheel.engines.embedded.engine import EmbeddedEngine
from freewheel.model.cpu_linear import has_fast_bf16
from freewheel.model.loading import load_model
from freewheel.model.policy import Policy
from freewheel.startup.pinned_model import PinnedModel
from freewheel.store.folder import RunFolder
from freewheel.workers.placement import gains_from_cpu_bf16

from support.models import (
    CPU,
    Bench,
    assert_packed_gradients_are_plain,
    branching_traces,
    plain_model,
    random_tokens,
    rounding_error,
    save_model,
    worst_gap,
)
from support.runs import RunFiles, freewheel, write_recipe

WIDE = {"hidden_size": 512, "head_dim": 128, "intermediate_size": 256, "initializer_range": 0.04}
PROMPTS = [random_tokens(70, 0), random_tokens(9, 1)]
needs_bf16 = pytest.mark.skipif(not has_fast_bf16(), reason="this CPU has no bf16 instructions")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("wide"), "qwen2", **WIDE)  # its attention has biases


@pytest.mark.parametrize("budget", [40, 4096])
def test_gradients_in_fp32_are_plain(wide, budget):
    assert_packed_gradients_are_plain(wide, budget, 1e-3)


def test_gradients_in_bf16_are_as_near_as_those_of_plain_transformers(wide):
    error = rounding_error(wide, branching_traces(), CPU)
    assert_packed_gradients_are_plain(wide, 4096, 2 * error, dtype=torch.bfloat16)


@pytest.mark.parametrize("lora", [None, LoraSettings(rank=4)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_an_engine_follows_the_weights_when_they_change(wide, tmp_path, dtype, tolerance, lora):
    bench = Bench(wide)
    bench.policy = Policy(wide, CPU, dtype if lora else torch.float32, lora)
    bench.engine = EmbeddedEngine(bench.policy, EngineSettings(), 4096, 0, dtype)
    assert worst_gap(plain_model(wide), PROMPTS, bench.generate(PROMPTS, 4)) < tolerance

    torch.manual_seed(0)
    for parameter in bench.policy.trainable.values():
        parameter.detach().add_(0.02 * torch.randn_like(parameter))
    bench.engine.drop_cache()
    completions = bench.generate(PROMPTS, 4)
    bench.policy.save(tmp_path)
    assert worst_gap(load_model(tmp_path, torch.float32), PROMPTS, completions) < tolerance
    assert worst_gap(plain_model(wide), PROMPTS, completions) > 0.2


def test_only_a_wide_model_gains_from_bf16(wide, tmp_path):
    Policy(wide, CPU, torch.float32, LoraSettings()).save(tmp_path / "adapters")
    assert gains_from_cpu_bf16(wide) and gains_from_cpu_bf16(tmp_path / "adapters")
    assert not gains_from_cpu_bf16(save_model(tmp_path / "narrow", "qwen2"))


def write_wide_recipe(folder, **sections):
    tiny = {"width": 512, "layers": 1}
    return write_recipe(folder, model={"tiny": tiny}, check={"enabled": False}, **sections)


def trained_dtype(run):
    return json.loads((run / "resolved.json").read_text())["dtype"]


@needs_bf16
@pytest.mark.long
def test_a_run_chooses_bf16_and_its_engine_follows_syncs_that_keep_the_cache(tmp_path):
    fw.train(
        write_wide_recipe(
            tmp_path, engine={"keep_cache_syncs": 8}, schedule={"mode": "async", "max_staleness": 0}
        )
    )
    assert trained_dtype(tmp_path / "run") == "bfloat16"
    assert 0 < RunFiles(tmp_path / "run").worst_mismatch < 0.02


@needs_bf16
@pytest.mark.long
def test_a_run_that_began_in_fp32_resumes_in_fp32(tmp_path):
    run = tmp_path / "run"
    freewheel("train", write_wide_recipe(tmp_path, run={"steps": 1}))
    PinnedModel("float32").write(RunFolder(run))
    freewheel("resume", run, "run.steps=2")
    assert trained_dtype(run) == "float32"
