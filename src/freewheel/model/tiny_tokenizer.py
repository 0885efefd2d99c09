"""The tiny model's tokenizer and chat template."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

PADDING = "<|endoftext|>"
TURN_START = "<|im_start|>"
TURN_END = "<|im_end|>"
SPECIAL_TOKENS = (PADDING, TURN_START, TURN_END)
TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
# The generation prompt is always encoded apart from the reply, so no token may span the two.
_BOUNDARY = re.compile("|".join([*map(re.escape, SPECIAL_TOKENS), r"(?<=<\|im_start\|>assistant\n)"]))


def save_tiny_tokenizer(folder: Path, conversations: Iterable[str] = (), size: int = 0) -> None:
    """Learn a byte-level BPE from rendered conversations. With none, the tokens are bytes."""
    texts = (part for conversation in conversations for part in _BOUNDARY.split(conversation))
    train_tokenizer(texts, size, SPECIAL_TOKENS).save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": TURN_END, "pad_token": PADDING}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def train_tokenizer(texts: Iterable[str], size: int, special_tokens: Iterable[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    # Single digits make numbers copyable; leaving the rest unsplit lets whole phrases become tokens.
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Digits(individual_digits=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=list(special_tokens),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer
