"""A warm start runs alone, reports its loss on conversations that it didn't see, and can be exported."""

import json

import pytest
import torch

import freewheel as fw
from freewheel.chat.transcript import transcribe
from freewheel.commands.export.run import export_policy
from freewheel.config.loading import load_recipe
from freewheel.config.resuming import load_resumed
from freewheel.rollout.demonstrations import Conversation, read_conversations
from freewheel.startup.starting_model import ModelInfo, StartingModel
from freewheel.startup.warm_start_validation import describe_validation, hold_out
from freewheel.store.files import read_lines

from support.models import plain_model
from support.runs import RunFiles, write_recipe

QUICK = {"engine": {"workers": 0}, "tools": {"workers": 0}, "check": {"enabled": False}}


def chat(prompt, answer):
    return [{"role": "user", "content": f"Say {prompt}."}, {"role": "assistant", "content": answer}]


def write_project(folder, model, **warm_start):
    rows = [json.dumps({"messages": chat(number // 2, "ab" * (1 + number % 3))}) for number in range(20)]
    (folder / "rows.jsonl").write_text("\n".join(rows))
    warm_start |= {"data": "rows.jsonl", "steps": 12, "lr": 1e-2, "batch_size": 4, "threads": 1}
    return write_recipe(folder, run={"steps": 0}, model={"name": str(model)}, warm_start=warm_start, **QUICK)


def test_it_runs_alone_and_its_export_has_the_loss_that_it_reported(tmp_path, model, capsys):
    path = write_project(tmp_path, model)
    summary = fw.train(path)
    assert (summary["status"], summary["steps"], summary["export"]["step"]) == ("finished", 0, 0)
    log = list(read_lines(tmp_path / "run" / "warm_start.jsonl"))
    assert [row["step"] for row in log if "loss" in row] == list(range(1, 13))
    assert [row["step"] for row in log if "validation_loss" in row] == list(range(0, 13, 2))
    assert "The warm start took the validation loss from" in capsys.readouterr().out

    export_policy(tmp_path / "run", tmp_path / "export", None)
    assert "by supervised fine-tuning" in (tmp_path / "export" / "README.md").read_text()
    recipe = load_recipe(path)
    _, held_out = hold_out(read_conversations(tmp_path / "rows.jsonl"), recipe.warm_start, 0)
    renderer = ModelInfo.read(model, recipe).renderer
    reported = (log[0]["validation_loss"], summary["metrics"]["warm_start/validation_loss"])
    for folder, loss in zip((model, tmp_path / "export"), reported, strict=True):
        losses = []
        for conversation in held_out:
            (trace,) = transcribe(renderer, conversation.messages, (), 256)
            tokens = torch.tensor(list(trace.tokens))
            logits = plain_model(folder)(tokens[None]).logits[0, :-1]
            by_token = torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")
            losses += by_token[torch.tensor(list(trace.action_mask))[1:] == 1].tolist()
        assert loss == pytest.approx(sum(losses) / len(losses), rel=1e-4)
    assert reported[1] < reported[0] / 2
    assert load_resumed(tmp_path / "run" / "recipe.toml", ["run.steps=5"]).warm_start == recipe.warm_start


@pytest.mark.long
def test_it_is_evaluated_and_goes_on_to_reinforcement_learning(tmp_path, model):
    path = write_project(tmp_path, model, validation_data="rows.jsonl")
    fw.train(path, {"eval": [{"max_tasks": 2}]})
    run = RunFiles(tmp_path / "run")
    assert [row["step"] for row in run.evaluations] == [0]
    fw.fork(run.path, tmp_path / "fork", ["run.steps=1", "algorithm.kl_weight=0.1"])
    assert (tmp_path / "fork" / "warm_start.jsonl").read_text() == (run.path / "warm_start.jsonl").read_text()
    assert "warm_start/validation_loss" in fw.resume(run.path, ["run.steps=2"])["metrics"]
    run.assert_each_step_was_done_once()


@pytest.mark.parametrize(
    ("share", "most", "count"), [(0.1, 256, 4), (0.5, 256, 16), (0.5, 6, 6), (0.99, 256, 28)]
)
def test_a_prompt_is_never_on_both_sides(tmp_path, model, share, most, count):
    recipe = load_recipe(write_project(tmp_path, model, validation_share=share, validation_episodes=most))
    conversations = [Conversation(chat(number % 8, str(number)), []) for number in range(32)]
    training, held_out = hold_out(conversations, recipe.warm_start, seed=1)
    prompts = [{row.messages[0]["content"] for row in side} for side in (training, held_out)]
    assert len(held_out) == count and len(training) == 4 * len(prompts[0]) > 0
    assert not prompts[0] & prompts[1] and len(prompts[0] | prompts[1]) == 8
    with pytest.raises(fw.InputError, match="every conversation has the same prompt"):
        hold_out(conversations[::8], recipe.warm_start, seed=1)


def test_before_reinforcement_learning_nothing_is_held_out_and_the_cache_knows(tmp_path, model):
    path = write_project(tmp_path, model)
    recipes = [load_recipe(path, overrides) for overrides in ([], ["run.steps=5"], ["run.steps=9"])]
    assert hold_out(read_conversations(tmp_path / "rows.jsonl"), recipes[1].warm_start, 0)[1] == []
    alone, before_five, before_nine = (StartingModel(recipe, [])._cache_key() for recipe in recipes)
    assert alone != before_five == before_nine


def test_a_rising_validation_loss_is_pointed_out():
    rows = [{"step": step, "validation_loss": loss} for step, loss in enumerate([3.0, 1.0, 1.04, 1.5])]
    assert "lowest at step 1" in describe_validation(rows) and "lowest" not in describe_validation(rows[:3])


def test_no_steps_and_no_warm_start_is_refused(tmp_path):
    with pytest.raises(fw.InputError, match="runs only the warm start"):
        fw.train(write_recipe(tmp_path, run={"steps": 0}))
