"""Engines that disagree with the trainer."""

import asyncio
from dataclasses import replace

import pytest
import torch

from freewheel.errors import RunError
from freewheel.monitoring.mismatch import MismatchCheck

from support.models import Bench, make_trainer, random_tokens, save_model
from support.runs import RunFiles, freewheel, write_recipe


class FaultyEngine:
    """A real engine, with one of the faults that servers are known for."""

    def __init__(self, folder, fault, dtype=torch.float32):
        self.bench = Bench(folder, dtype=dtype)
        self.fault = fault

    async def generate(self, request):
        (completion,) = self.bench.generate([request.prompt], request.max_tokens, request.temperature)
        if self.fault == "untempered":
            self.bench.engine.submit_scoring(
                -1,
                [*request.prompt, *completion.tokens],
                len(completion.tokens),
                1.0,
                lambda scored: setattr(completion, "logprobs", scored.logprobs),
            )
            self.bench.drain()
        if self.fault == "shifted":
            completion.logprobs = [-1.0, *completion.logprobs[:-1]]
        if self.fault == "truncated":
            completion.logprobs = [logprob + 0.35 for logprob in completion.logprobs]
        return completion


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (None, None),
        ("untempered", "before the temperature"),
        ("shifted", "out of line"),
        ("truncated", "top-p"),
        ("weights", "other weights"),
        ("bfloat16", "rounding"),
    ],
)
def test_the_check_at_start_up_names_the_cause_of_a_mismatch(model, tmp_path, fault, cause):
    async def scorer(trace, temperature):
        return trainer.score(trace, temperature)

    trainer = make_trainer(model)
    check = MismatchCheck(random_tokens(20, 0), 100, 0.7, ("float32",) * 2, None)
    engine = FaultyEngine(save_model(tmp_path, "qwen3", seed=1) if fault == "weights" else model, fault)
    if fault == "bfloat16":
        engine = FaultyEngine(model, fault, torch.bfloat16)
        check = replace(check, dtypes=("bfloat16", "float32"))
        assert asyncio.run(check.run("engine", engine, scorer)) > 0
        check = replace(check, limit=1e-7)
    if cause is None:
        assert asyncio.run(check.run("engine", engine, scorer)) < 1e-9
    else:
        with pytest.raises(RunError, match=cause):
            asyncio.run(check.run("engine", engine, scorer))


def test_a_run_refuses_to_train_on_a_mismatch(tmp_path):
    recipe = write_recipe(tmp_path, engine={"dtype": "bfloat16"}, health={"max_mismatch": 1e-12})
    assert "the engine computes in bfloat16" in freewheel("train", recipe, status=1).stderr
    assert RunFiles(tmp_path / "run").summary["episodes"]["started"] == 0
