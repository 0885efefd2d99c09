"""The tiny model: a Qwen3 small enough to train from scratch on a CPU."""

from pathlib import Path

import torch
from tokenizers import Tokenizer
from transformers import Qwen3Config, Qwen3ForCausalLM

from freewheel.model.tiny_tokenizer import PADDING, TURN_END
from freewheel.recipe.model import TinySettings


def save_tiny_weights(folder: Path, shape: TinySettings, seed: int) -> None:
    """Add a configuration and random weights to a folder that holds the tiny tokenizer."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    config = Qwen3Config(
        vocab_size=tokenizer.get_vocab_size(),
        num_hidden_layers=shape.layers,
        hidden_size=shape.width,
        intermediate_size=shape.mlp_width,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.heads,
        head_dim=shape.width // shape.heads,
        max_position_embeddings=shape.context,
        # A large base leaves most of a head's dimensions nearly still, which copying from far back needs.
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        # At the usual 0.02 a model this narrow takes many times longer to learn to copy.
        initializer_range=0.1,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.token_to_id(TURN_END),
        pad_token_id=tokenizer.token_to_id(PADDING),
    )
    torch.manual_seed(seed)
    Qwen3ForCausalLM(config).save_pretrained(folder)
