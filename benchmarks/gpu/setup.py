"""Random models of real shapes, and the limits of the device that they run on."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from freewheel.model.tiny_tokenizer import save_tiny_tokenizer
from freewheel.store.files import atomic_folder

QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}
SHAPES: dict[str, dict[str, Any]] = {
    "0.6B": QWEN3
    | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16},
    "4B": QWEN3
    | {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32},
}
# 1.4B parameters, of which a token uses 0.5B.
SHAPES["mixture"] = SHAPES["0.6B"] | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 22,
    "num_experts": 32,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "norm_topk_prob": True,
}
# Qwen3.5 0.8B's text model: three Gated DeltaNet layers to each one of attention.
SHAPES["hybrid"] = SHAPES["0.6B"] | {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}
SMALL = {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
SMALL_PARTS = {
    "qwen3_moe": {"moe_intermediate_size": 16},
    "qwen3_5_text": {
        "num_hidden_layers": 4,
        "head_dim": 32,
        "linear_key_head_dim": 4,
        "linear_value_head_dim": 4,
    },
}
DATASHEET_TFLOPS = {"NVIDIA H100 80GB HBM3": 989.4, "NVIDIA H200": 989.4, "NVIDIA A100-SXM4-80GB": 312.0}
"""Dense bf16."""


@dataclass
class Setup:
    """Lets each measurement run at full size on a GPU, or in a small form on a CPU."""

    scratch: Path
    is_small: bool
    """Tiny models and workloads on the CPU, which show only that the report runs."""

    def __post_init__(self) -> None:
        if self.is_small:
            torch.set_num_threads(1)  # for models this small, more only get in each other's way

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if self.is_small else "cuda:0")

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.is_small else torch.bfloat16

    def scaled(self, count: int) -> int:
        return max(2, count // 64) if self.is_small else count

    def model(self, shape: str) -> Path:
        folder = self.scratch / shape
        if not folder.is_dir():
            with atomic_folder(folder) as partial:
                self._save_model(SHAPES[shape], partial)
        return folder

    def seconds(self, work: Callable[[], object]) -> float:
        self._wait()
        started = time.perf_counter()
        work()
        self._wait()
        return time.perf_counter() - started

    @cached_property
    def peak_flops(self) -> float:
        """The maker's figure where it is known. Else that of one large matrix product, which is lower."""
        name = "" if self.is_small else torch.cuda.get_device_name()
        if name in DATASHEET_TFLOPS:
            return DATASHEET_TFLOPS[name] * 1e12
        matrix = torch.randn(self.scaled(8192), self.scaled(8192), device=self.device, dtype=self.dtype)
        return 2 * len(matrix) ** 3 / median(self.seconds(lambda: matrix @ matrix) for _ in range(9))

    @cached_property
    def bandwidth(self) -> float:
        """Bytes a second, read and written, of one large copy."""
        source = torch.randn(self.scaled(2**15) ** 2, device=self.device)
        target = torch.empty_like(source)
        return 2 * source.nbytes / median(self.seconds(lambda: target.copy_(source)) for _ in range(9))

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def _save_model(self, shape: dict[str, Any], folder: Path) -> None:
        if self.is_small:
            shape = shape | SMALL | SMALL_PARTS.get(shape["model_type"], {})
        torch.manual_seed(0)
        with self.device:
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=self.dtype)
        model.save_pretrained(folder)
        save_tiny_tokenizer(folder)
        # Prompts are read a byte at a time. Every other token is a word, so that whatever is sampled is text.
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary |= {f"Ġw{token}": token for token in range(len(vocabulary), shape["vocab_size"])}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
