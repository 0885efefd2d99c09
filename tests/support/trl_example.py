"""Runs the manual's example of TRL's real `SFTTrainer` on what `freewheel episodes` prints."""

import json
import runpy
import shutil
from contextlib import closing
from importlib.resources import files
from pathlib import Path

from transformers import AutoTokenizer
from typer.testing import CliRunner

from freewheel.cli.app import app
from freewheel.records import Episode, Task, ToolCall
from freewheel.store.folder import RunFolder
from freewheel.store.run_store import RunStore

from support.models import save_model


def schema(name, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    return {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}


def episode_of(number, tool, **arguments):
    function = {"name": tool["function"]["name"], "arguments": json.dumps(arguments)}
    messages = [
        {"role": "user", "content": f"Question {number}"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "a", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "a", "content": "3.5"},
        {"role": "assistant", "content": "It is 3.5."},
    ]
    episode = Episode(Task(arguments), number, "shop", number, messages, tools=[tool], info=arguments)
    episode.tool_calls = [ToolCall(function["name"], arguments)]
    episode.turn_rewards = [0.0, 1.0]
    episode.reward = 1.0
    episode.ending = "answered"
    return episode


def run_trl_example(block, monkeypatch):
    """The rows differ in their tools and in the types of their arguments, which Arrow's columns resist."""
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("datasets").absolute())
    episodes = [
        episode_of(0, schema("price", item="string"), item="tea"),
        episode_of(1, schema("order", item="integer", count="integer"), item=7, count=2),
    ]
    Path("run").mkdir()
    with closing(RunStore(RunFolder(Path("run")))) as run_store:
        run_store.ledger.start(episodes)
        run_store.ledger.end([(episode, "trained") for episode in episodes], 0)
    model = save_model(Path("shop-model"), "qwen3")
    shutil.copy(files("trl") / "chat_templates" / "qwen3.jinja", model / "chat_template.jinja")
    tokenizer = AutoTokenizer.from_pretrained(model)
    for form in ("--chat", "--jsonl"):
        Path("solved.jsonl").write_text(CliRunner().invoke(app, ["episodes", "run", form]).stdout)
        trainer = runpy.run_path(block.file_name)["trainer"]
        assert trainer.state.global_step > 0
        for episode, row in zip(episodes, trainer.train_dataset, strict=True):
            wanted = tokenizer.apply_chat_template(episode.messages, tools=episode.tools, tokenize=False)
            assert episode.tool_calls[0].name in wanted.partition("Question")[0]
            assert tokenizer.decode(row["input_ids"]) == wanted, form
