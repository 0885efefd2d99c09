"""The tiny model: a Qwen3, or a Qwen3-MoE, small enough to train from scratch on a CPU."""

from pathlib import Path

import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

from freewheel.config.sections.model import TinySettings
from freewheel.model.tiny_tokenizer import PADDING, TURN_END


def save_tiny_weights(folder: Path, shape: TinySettings, seed: int, has_experts: bool) -> None:
    """Add a configuration and random weights to a folder that holds the tiny tokenizer."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    sizes = shape.as_config(has_experts=has_experts) | {"vocab_size": tokenizer.get_vocab_size()}
    config = AutoConfig.for_model(
        "qwen3_moe" if has_experts else "qwen3",
        **sizes,
        # A large base leaves most of a head's dimensions nearly still, which copying from far back needs.
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        # At the usual 0.02 a model this narrow takes many times longer to learn to copy.
        initializer_range=0.1,
        eos_token_id=tokenizer.token_to_id(TURN_END),
        pad_token_id=tokenizer.token_to_id(PADDING),
    )
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
