"""Every command of the tutorial runs, in order and in a shell, and does what the page says."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from urllib.request import urlopen

import pytest
import torch

import freewheel as fw
from freewheel.chat.renderer import Renderer
from freewheel.chat.transcript import transcribe
from freewheel.model.tiny_tokenizer import save_tiny_tokenizer
from freewheel.store.files import read_lines, write_lines

from support import manual
from support.models import plain_model, save_model
from support.paths import ROOT
from support.runs import COMMAND, RunFiles

PAGE = ROOT / "docs" / "tutorial.md"
SERVER = "http://127.0.0.1:8000/v1"
PUBLISHED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIENTS_TASK = {"question": "How much is the red kettle?", "item": "red kettle", "price": 120}
CHATTED_TASK = {"question": "What does the small kettle cost?", "item": "small kettle", "price": 489}
VOCABULARY = 400


class Reader:
    """Does what the page says in a folder. Servers take a free port, and stay up until `cleanup` closes."""

    def __init__(self, folder, cleanup):
        self.folder = folder
        self.outputs = {}
        self._cleanup = cleanup
        self._server = SERVER
        programs = folder / "bin"
        programs.mkdir()
        for name, command in {"freewheel": COMMAND, "python": [sys.executable]}.items():
            (programs / name).write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
            (programs / name).chmod(0o755)
        path = f"{programs}{os.pathsep}{os.environ['PATH']}"
        self._options = {"shell": True, "cwd": folder, "text": True, "env": os.environ | {"PATH": path}}

    def follow_page(self, after_init, added_flags):
        blocks = manual.blocks(pages=[PAGE])
        for block, following in zip(blocks, [*blocks[1:], blocks[-1]], strict=True):
            if block.file_name == "shop/ask.py":
                (self.folder / block.file_name).write_text(block.text)
            for line in block.text.splitlines() if block.language == "sh" else ():
                name = line.split()[1]
                if name in ("dashboard", "serve"):
                    self._start_server(name, line)
                else:
                    typed = re.findall(r"^(?:assistant|user)> (.*\n)", following.text, re.MULTILINE)
                    self._run(line + added_flags.get(name, ""), "".join(typed))
                if name == "init":
                    after_init(self.folder / "shop")

    def output_of(self, words):
        (output,) = [output for line, output in self.outputs.items() if words in line]
        return output

    def _run(self, line, typed):
        command = line.replace(SERVER, self._server)
        done = subprocess.run(command, input=typed, capture_output=True, **self._options)
        self.outputs[line] = done.stdout + done.stderr
        assert done.returncode == line.endswith("# fails"), f"{line}\n{self.outputs[line]}"

    def _start_server(self, name, line):
        process = self._cleanup.enter_context(self._running(f"exec {line} --port 0"))
        url = re.search(r"http://\S+", process.stdout.readline())[0]
        if name == "serve":
            self._server = url
        else:
            with urlopen(url) as page:
                self.outputs[line] = page.read().decode()

    @contextmanager
    def _running(self, command):
        with subprocess.Popen(command, stdout=subprocess.PIPE, **self._options) as process:
            try:
                yield process
            finally:
                process.terminate()


def use_a_tiny_model(shop):
    """It has learned a few tasks by heart, so that it calls the tool and earns rewards without a download."""
    tasks = [CLIENTS_TASK, CHATTED_TASK]
    for name, count in {"train.jsonl": 4, "val.jsonl": 2}.items():
        rows = list(read_lines(shop / name))[:count]
        write_lines(shop / name, rows)
        tasks += rows
    recipe = shop / "recipe.toml"
    chats = [fw.play(recipe, task=task, demonstrate=True, show=False).messages for task in tasks]
    folder = save_model(shop / "model", "qwen3", vocab_size=VOCABULARY, initializer_range=0.05)
    template = Renderer.from_folder(folder, {}, "tiny").template
    save_tiny_tokenizer(folder, [template.render(chat, [], prompt=False) for chat in chats], VOCABULARY)
    renderer = Renderer.from_folder(folder, {}, "tiny")
    traces = [trace for chat in chats for trace in transcribe(renderer, chat, [], 1024)]
    tokens = pad([list(trace.tokens) for trace in traces])
    labels = tokens.where(pad([list(trace.action_mask) for trace in traces]) == 1, -100)
    model = plain_model(folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-3)
    for _ in range(120):
        optimizer.zero_grad()
        model(tokens, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    model.save_pretrained(folder)
    recipe.write_text(recipe.read_text().replace(PUBLISHED_MODEL, "./model"))


def pad(rows):
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)


def assert_it_went_as_the_page_says(reader):
    said = reader.output_of
    for player in ("--demonstrate", "--human"):
        played = reader.outputs[f"freewheel play shop/recipe.toml {player}"]
        assert re.search(r"^tool +489\n.*^reward +1$", played, re.MULTILINE | re.DOTALL)
    assert "<|im_start|>assistant" in reader.outputs["freewheel play shop/recipe.toml"]
    assert "Passed" in said("freewheel check")

    run, fork, tuned = (RunFiles(reader.folder / "runs" / name) for name in ("shop", "slow", "sft"))
    assert run.summary["episodes"]["trained"] == 160
    assert "train/reward_parts/looked_up" in run.steps[0]
    assert "<html" in said("freewheel dashboard")
    assert "price" in said("--last 3")
    assert f"mean reward {run.evaluations[-1]['eval/val/reward']:.3f}" in said("--out evals/trained")
    assert "95% interval" in said("compare runs/shop@0")

    assert fork.steps[:5] == run.steps[:5]
    assert [row["train/lr"] for row in fork.steps[5:]] == [3e-6] * 5
    assert "95% interval" in said("compare runs/shop@10")

    rows = (reader.folder / "solved.jsonl").read_text().splitlines()
    assert rows
    assert all(json.loads(row)["messages"][-1]["role"] == "assistant" for row in rows)
    assert tuned.summary["steps"] == 0
    assert "The warm start took the validation loss" in said("run.dir=runs/sft")

    assert "No difference" in said("compare evals/trained")
    assert "so do 2 of 2 whole episodes" in said("compare evals/trained")
    assert re.search(r"^tool +489\nassistant +489$", said("--chat --url"), re.MULTILINE)
    assert said("shop/ask.py") == "120\n"
    for command in ("tracebacks.log", "--episode 0"):
        assert "in price" in said(command)
        assert "ValueError" in said(command)


@pytest.mark.long
@pytest.mark.timeout(900)
def test_its_commands_run_on_a_tiny_model(tmp_path):
    with ExitStack() as cleanup:
        reader = Reader(tmp_path, cleanup)
        reader.follow_page(use_a_tiny_model, {"check": " --seconds 0.2"})
    assert_it_went_as_the_page_says(reader)
