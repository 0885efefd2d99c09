"""Checkpoints with a vision wrapper, trained on text alone."""

import json

import pytest
import torch
from peft import PeftModel

from freewheel.config.sections.model import LoraSettings
from freewheel.config.sections.workers import TrainerSettings
from freewheel.errors import InputError
from freewheel.model.folder import WEIGHTS_FILE, context_length, find_model, read_config
from freewheel.model.policy import Policy
from freewheel.model.stored import map_tensors
from freewheel.trainer.plan import partition_micro_batches
from freewheel.trainer.trainer import Trainer

from support.families import WRAPPERS, save_wrapper
from support.models import (
    CPU,
    Bench,
    action_logprobs,
    assert_packed_gradients_are_plain,
    branching_traces,
    make_record,
    plain_model,
    random_tokens,
    worst_gap,
)

TRACES = branching_traces()
RECORD = make_record(TRACES, [0.0] * len(TRACES))
TEXT_PARTS = ("language_model.", "text_model.", "lm_head.")


@pytest.fixture(scope="module", params=WRAPPERS)
def wrapper(request, tmp_path_factory):
    folder = save_wrapper(tmp_path_factory.mktemp("wrapper"), request.param)
    (folder / "preprocessor_config.json").write_text("{}")
    return find_model(str(folder))


def trained(folder, lora=None):
    trainer = Trainer(Policy(folder, CPU, torch.float32, lora), TrainerSettings(lr=0.01), None, torch.float32)
    trainer.step(RECORD, TRACES)
    return trainer


def assert_only_the_text_model_changed(start, saved):
    before = map_tensors(start, WEIGHTS_FILE)
    after = map_tensors(saved, WEIGHTS_FILE)
    assert after.keys() == before.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    text_names = {name for name in before if any(part in name for part in TEXT_PARTS)}
    assert text_names != before.keys()
    assert changed == {name for name in text_names if "layer_scalar" not in name}  # a buffer of Gemma 4
    assert read_config(saved)["architectures"] == read_config(start)["architectures"]
    assert (saved / "preprocessor_config.json").is_file()


def assert_scores_as(model, trainer):
    (trace,) = TRACES[0]
    assert trainer.score(trace, 1.0) == pytest.approx(action_logprobs(model, trace).tolist(), abs=1e-4)


def test_the_engine_and_the_trainer_match_the_whole_wrapper(wrapper):
    prompts = [random_tokens(30, 0) + random_tokens(count, count) for count in (1, 9)]
    bench = Bench(wrapper)
    assert not bench.policy.plain
    assert worst_gap(plain_model(wrapper), prompts, bench.generate(prompts, 4)) < 1e-4
    assert_packed_gradients_are_plain(wrapper, budget=4096, tolerance=1e-4)
    assert context_length(read_config(wrapper)) == 8192


def test_it_is_saved_in_the_layout_that_it_came_in_with_its_tower_unchanged(wrapper, tmp_path):
    trainer = trained(wrapper)
    trainer.policy.save(tmp_path)
    assert_only_the_text_model_changed(wrapper, tmp_path)
    assert_scores_as(plain_model(tmp_path), trainer)
    assert all(any(part in name for part in TEXT_PARTS) for name in trainer.policy.trainable)
    resumed = Policy(wrapper, CPU, torch.float32)
    resumed.load(tmp_path)
    assert all(map(torch.equal, resumed.model.parameters(), trainer.policy.model.parameters()))


def test_adapters_go_into_the_text_model_only(wrapper, tmp_path):
    trainer = trained(wrapper, LoraSettings(rank=2))
    assert all(any(part in name for part in TEXT_PARTS) for name in trainer.policy.trainable)
    trainer.policy.save(tmp_path / "adapters")
    assert_scores_as(PeftModel.from_pretrained(plain_model(wrapper), tmp_path / "adapters"), trainer)
    resumed = Policy(wrapper, CPU, torch.float32, LoraSettings(rank=2))
    resumed.load(tmp_path / "adapters")
    assert all(map(torch.equal, resumed.model.parameters(), trainer.policy.model.parameters()))
    Policy(tmp_path / "adapters", CPU, torch.float32).save(tmp_path / "merged")
    assert map_tensors(tmp_path / "merged", WEIGHTS_FILE).keys() == map_tensors(wrapper, WEIGHTS_FILE).keys()
    assert_scores_as(plain_model(tmp_path / "merged"), trainer)


@pytest.mark.long
def test_ranks_train_and_save_it_as_one_process_does(harness, wrapper, tmp_path):
    episodes = list(range(len(TRACES)))
    updates = [partition_micro_batches(TRACES, episodes, episodes, 64, 2)]
    ranks = harness.start_trainer(wrapper, 2)
    result = harness.step(ranks, make_record(TRACES, [0.0] * len(TRACES), updates=updates), TRACES)
    alone = Trainer(Policy(wrapper, CPU, torch.float32), TrainerSettings(), None, torch.float32)
    expected = alone.step(RECORD, TRACES)
    assert result.metrics["grad_norm"] == pytest.approx(expected.metrics["grad_norm"], rel=1e-4)
    assert_only_the_text_model_changed(wrapper, harness.checkpoint(ranks, tmp_path / "saved"))


@pytest.mark.parametrize(
    "config",
    [
        {"architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True},
        {
            "architectures": ["Florence2ForConditionalGeneration"],
            "is_encoder_decoder": True,
            "vision_config": {},
        },
        {"architectures": ["BertForMaskedLM"]},
    ],
)
def test_a_model_that_is_not_causal_is_refused_by_name(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=f"{config['architectures'][0]}.*not a causal language model"):
        find_model(str(tmp_path))
