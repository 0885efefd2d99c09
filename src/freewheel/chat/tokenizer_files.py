"""Reads a model folder's tokenizer and special tokens, if possible without importing torch."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer


def read_tokenizer(folder: Path) -> Tokenizer:
    if (folder / "tokenizer.json").is_file():
        try:
            return Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # tokenizers raises nothing more specific
            raise ValueError(f"tokenizer.json is damaged ({error})") from None
    if not any((folder / name).is_file() for name in ("vocab.json", "tokenizer.model")):
        raise ValueError("the folder has no tokenizer.json; save the tokenizer beside the weights")
    from transformers import AutoTokenizer  # it imports torch, which takes seconds

    converted: Any = AutoTokenizer.from_pretrained(folder)
    tokenizer: Tokenizer = converted.backend_tokenizer
    return tokenizer


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    return _read_json(folder / "tokenizer_config.json")


def read_special_tokens(folder: Path, tokenizer_config: dict[str, Any]) -> dict[str, Any]:
    """The texts of `eos_token` and the like, which a chat template gets as variables."""
    settings = _read_json(folder / "special_tokens_map.json") | tokenizer_config
    return {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }


def read_eos_tokens(folder: Path, tokenizer: Tokenizer, special_tokens: dict[str, Any]) -> list[int]:
    """The end-of-sequence tokens of the generation config, and then the tokenizer's own."""
    configured = _read_json(folder / "generation_config.json").get("eos_token_id")
    tokens = list(configured) if isinstance(configured, list) else [configured]
    tokens.append(tokenizer.token_to_id(special_tokens.get("eos_token", "")))
    return [token for token in tokens if token is not None]


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text(encoding="utf-8"))) if path.is_file() else {}
