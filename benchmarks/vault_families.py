"""Trains a tiny Qwen3.5 and a tiny gpt-oss on the vault, from random weights, each in its own chat format.

Each gets the recipe `vault-grpo` and its family's published template, read from where TRL is installed. A run
ends at the first evaluation that reaches the target.
"""

import argparse
import asyncio
import importlib.util
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from measure import Measured, print_header, print_row, train
from transformers import AutoConfig, AutoModelForCausalLM

from freewheel.chat.renderer import Renderer
from freewheel.chat.transcript import transcribe
from freewheel.config.loading import load_recipe
from freewheel.config.sections.model import TinySettings
from freewheel.model.tiny_tokenizer import train_tokenizer
from freewheel.rollout.demonstrations import Conversation, demonstrate_all
from freewheel.rollout.task_source import TaskSources

RECIPE = "vault-grpo"
SCORE = "eval/val/reward"
TARGET = 0.95
TOKENIZER_CONVERSATIONS = 300


@dataclass(frozen=True)
class Family:
    """What a tiny model has of its family. Its size is that of `model.name = "tiny"`."""

    template: str
    special_tokens: list[str]
    """The first ends an answer."""
    vocabulary: int
    config: dict[str, Any]


FAMILIES = {
    "qwen3_5_text": Family(
        "qwen3_5_nothink",
        ["<|im_end|>", "<|im_start|>"],
        512,
        {
            "layer_types": ["linear_attention", "full_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
        },
    ),
    "gpt_oss": Family(
        "gptoss",
        ["<|return|>", "<|call|>", "<|start|>", "<|end|>", "<|channel|>", "<|message|>"],
        704,  # more, for the words of its system prompt
        {
            "layer_types": ["sliding_attention", "full_attention", "full_attention"],
            "sliding_window": 32,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "intermediate_size": 64,
        },
    ),
}


async def demonstrations() -> list[Conversation]:
    task_sources = TaskSources()
    task_source = await task_sources.load(load_recipe(RECIPE).source[0])
    async with AsyncExitStack() as cleanup:
        await task_sources.start(cleanup, trial=False)
        return await demonstrate_all(task_source, TOKENIZER_CONVERSATIONS)


def save_tokenizer(folder: Path, family: Family, texts: Iterable[str], size: int) -> Renderer:
    train_tokenizer(texts, size, family.special_tokens).save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": family.special_tokens[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Renderer.from_folder(folder, {}, family.template)


def pieces(renderer: Renderer, conversations: list[Conversation]) -> Iterator[str]:
    """The texts that are encoded on their own. No token may span two of them."""
    special = re.compile("|".join(map(re.escape, renderer.vocabulary.special)))
    for conversation in conversations:
        for trace in transcribe(renderer, conversation.messages, (), 10**6):
            tokens = zip(trace.tokens, trace.action_mask, strict=True)
            for _, span in groupby(tokens, key=lambda pair: pair[1]):
                yield from special.split(renderer.vocabulary.decode([token for token, _ in span]))


def save_model(folder: Path, kind: str, conversations: list[Conversation], seed: int) -> Renderer:
    family = FAMILIES[kind]
    shape = TinySettings(vocabulary=family.vocabulary)
    trl = importlib.util.find_spec("trl")
    assert trl and trl.origin, "install trl, which has the chat templates"
    template = Path(trl.origin).parent / "chat_templates" / f"{family.template}.jinja"
    folder.mkdir()
    (folder / "chat_template.jinja").write_text(template.read_text())
    over_bytes = save_tokenizer(folder, family, (), 0)
    renderer = save_tokenizer(folder, family, pieces(over_bytes, conversations), shape.vocabulary)
    config = AutoConfig.for_model(
        kind,
        **shape.as_config(has_experts=False) | family.config,
        # As in the tiny model, these two let it learn to copy.
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        initializer_range=0.1,
        eos_token_id=sorted(renderer.stop_tokens),
    )
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return renderer


def has_learned(run: Measured) -> bool:
    return any(row[SCORE] >= TARGET for row in run.rows(SCORE))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*", help="more settings, as KEY=VALUE")
    arguments = parser.parse_args()
    conversations = asyncio.run(demonstrations())
    print_header("Architecture", "Call format", "Step 0", "Last evaluation", "Its step")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("FREEWHEEL_CACHE", scratch)
        for kind in arguments.families:
            folder = Path(scratch) / kind
            renderer = save_model(folder, kind, conversations, arguments.seed)
            overrides = [f"model.name={folder}", f"run.seed={arguments.seed}", *arguments.overrides]
            with train(RECIPE, overrides, until=has_learned) as run:
                rows = run.rows(SCORE)
            scores = (f"{row[SCORE]:.3f}" for row in (rows[0], rows[-1]))
            print_row(f"`{kind}`", f"`{renderer.template.tool_format}`", *scores, rows[-1]["step"])


if __name__ == "__main__":
    main()
