"""Finds a model's files, and refuses early what can't be trained."""

import hashlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

from freewheel.config.stored import starting_folder
from freewheel.errors import InputError
from freewheel.model.hub import MODEL_KEY, HubModel

CHAT_FILES = (
    "tokenizer*",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "generation_config.json",
    "chat_template.json",
    "*processor_config.json",
)
POLICY_FILES = ("config.json", "model*.safetensors", "model.safetensors.index.json", *CHAT_FILES)
WEIGHTS_FILE = "model.safetensors"
VALUE_HEAD_FILE = "value_head.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
CAUSAL_SUFFIXES = ("ForCausalLM", "LMHeadModel", "WithLMHead", "Decoder")
BLOCK_BYTES = 2**16
HASHED_BLOCKS = 1024
BASE_FOLDER = "base"
"""In a run folder: its starting model, if the run needs that for good and only the cache had it."""


def find_model(name: str, revision: str = "", key: str = MODEL_KEY) -> Path:
    """The local folder of a model, downloaded if `name` is a hub name. Errors name the recipe's `key`."""
    if Path(name).is_absolute():
        folder = Path(name)
        base = base_of(folder, key)
        if base:
            if not (folder / ADAPTER_WEIGHTS).is_file():
                raise InputError(f"{key}: {name} has no {ADAPTER_WEIGHTS}. Save it with save_pretrained().")
            find_model(str(base), key=key)
            return folder
        if not (folder / "config.json").is_file():
            problem = "has no config.json" if folder.is_dir() else "does not exist"
            raise InputError(f"{key}: {name} {problem}. Name a Hugging Face model folder.")
        _check_weights(read_config(folder), name)
    else:
        folder = _download_config(name, revision, key)
        HubModel(name, revision).fetch(folder, POLICY_FILES, key)
    if not any(folder.glob("model*.safetensors")):
        raise InputError(f"{key}: {name} has no model.safetensors. Save it with save_pretrained().")
    return folder


def base_of(folder: Path, key: str = MODEL_KEY) -> Path | None:
    """For a folder of LoRA adapters, the model that they adapt."""
    if not (folder / ADAPTER_CONFIG).is_file():
        return None
    if folder.parent.name == "checkpoints":
        run = folder.parent.parent
        if (run / BASE_FOLDER).is_dir():
            return run / BASE_FOLDER
        start = starting_folder(run)  # the checkpoint only knows where that was
        if start:
            return start
    name = str(read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path"))
    if Path(name).is_absolute() and Path(name).is_dir():
        return find_model(name, key=key)
    published = adapted_model(folder)
    if not published:
        raise InputError(f"{folder} holds adapters for {name}, which is gone. Correct its {ADAPTER_CONFIG}.")
    return find_model(published.name, published.revision, key)


def adapted_model(folder: Path) -> HubModel | None:
    """For a folder of LoRA adapters, the model that they adapt, if that is from the hub."""
    if not (folder / ADAPTER_CONFIG).is_file():
        return None
    config = read_json(folder / ADAPTER_CONFIG)
    name = str(config.get("base_model_name_or_path"))
    if Path(name).is_absolute():
        return HubModel.cached_in(Path(name))
    return HubModel(name, config.get("revision") or "")


def refuse_adapters(folder: Path, user: str) -> None:
    if base_of(folder):
        raise InputError(
            f"{user} can't start from the LoRA adapters in {folder}. Merge them first: "
            "`freewheel export RUN OUT --merge`."
        )


def read_config(folder: Path) -> dict[str, Any]:
    """With the keys of a wrapper's text model at the top, where other models have them."""
    base = base_of(folder)
    if base:
        return read_config(base)
    config = read_json(folder / "config.json")
    return dict(config.get("text_config") or {}) | config


def has_vision_wrapper(config: dict[str, Any]) -> bool:
    is_causal = any(name.endswith(CAUSAL_SUFFIXES) for name in config.get("architectures") or [])
    return "vision_config" in config and not is_causal


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}.") from None


def fingerprint(folder: Path) -> str:
    """A hash that changes whenever any of a model's files does."""
    stats = sorted((str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in _model_files(folder))
    return hashlib.sha256(json.dumps(stats).encode()).hexdigest()[:24]


def content_hash(folder: Path) -> str:
    """The same for a copy of a model. Of a large file it reads evenly spread blocks, 64 MB in all."""
    digest = hashlib.sha256()
    base = base_of(folder)
    if base:  # new adapters are the same on any model of one shape
        alpha = read_json(folder / ADAPTER_CONFIG).get("lora_alpha")
        digest.update(f"{content_hash(base)} {alpha}".encode())
    for file in sorted(set(_model_files(folder))):
        if file.is_file():
            size = file.stat().st_size
            digest.update(f"{file.name} {size}".encode())
            with file.open("rb") as stream:
                for offset in range(0, size, max(BLOCK_BYTES, size // HASHED_BLOCKS)):
                    digest.update(os.pread(stream.fileno(), BLOCK_BYTES, offset))
    return digest.hexdigest()[:24]


def _model_files(folder: Path) -> list[Path]:
    return [file for pattern in (*POLICY_FILES, ADAPTER_WEIGHTS) for file in folder.glob(pattern)]


def context_length(config: dict[str, Any]) -> int:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    original = rope.get("original_max_position_embeddings") or config.get("original_max_position_embeddings")
    if original and "long_factor" in rope:
        # Past this length LongRoPE changes every position's encoding, so nothing cached would hold.
        return int(original)
    return int(config.get("max_position_embeddings") or config.get("n_positions") or 2**31)


def copy_files(patterns: tuple[str, ...], origin: Path, destination: Path) -> None:
    for pattern in patterns:
        for file in origin.glob(pattern):
            if file.is_file():
                copy = destination / file.relative_to(origin)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(file, copy)


def unsupported_model(name: str, architecture: str, reason: str) -> InputError:
    return InputError(
        f"{name} ({architecture}) is not supported: {reason}. "
        "Use a causal language model of transformers, such as Llama or Qwen3 (see docs/models.md)."
    )


def find_config(name: str, revision: str = "") -> dict[str, Any]:
    """A model's configuration, found without downloading its weights."""
    folder = find_model(name) if Path(name).is_absolute() else _download_config(name, revision, MODEL_KEY)
    return read_config(folder)


def _download_config(name: str, revision: str, key: str) -> Path:
    """The configuration is fetched first, so that no weights are downloaded for a model that is refused."""
    folder = HubModel(name, revision).fetch_config(key)
    _check_weights(read_config(folder), name)
    return folder


def _check_weights(config: dict[str, Any], name: str) -> None:
    """What kind of weights the files hold. The layers are judged once transformers has built them."""
    architecture = (config.get("architectures") or [config.get("model_type", "unknown")])[0]
    is_causal = architecture.endswith(CAUSAL_SUFFIXES) or has_vision_wrapper(config)
    if config.get("is_encoder_decoder") or (config.get("architectures") and not is_causal):
        raise unsupported_model(name, architecture, "it is not a causal language model")
    if config.get("quantization_config"):
        raise InputError(
            f"{name} ({architecture}) is not supported: it has quantised weights. "
            "Use a bf16 copy of it (see docs/models.md#quantised-weights)."
        )
