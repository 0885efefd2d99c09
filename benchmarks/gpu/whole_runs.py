"""`freewheel train` on one device: episodes a second in each mode, on larger shapes, and beside TRL.

A step has 64 episodes in groups of 8, each with a prompt of 512 tokens and a reply of 128. A run is timed in
its middle, after compiling and before it stops sampling ahead.
"""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomli_w
from measure import train

from gpu import random_text
from gpu.setup import Setup

GROUP = 8
BATCH = 64
PROMPT = 512
REPLY = 128
WARM_STEPS = 6
TIMED_STEPS = 10
LAST_STEPS = 4
TRL_WARM_STEPS = 1
TRL_TIMED_STEPS = 3
TRL_MICRO_BATCH = 32
MAX_MISMATCH = 5e-3


def run_freewheel(setup: Setup, shape: str, *overrides: str) -> tuple[float, str]:
    """Episodes a second that got a backward pass, and a note on the run."""
    devices = {"devices": [str(setup.device)], "compile": not setup.is_small}
    recipe = {
        "run": {"steps": WARM_STEPS + TIMED_STEPS + LAST_STEPS},
        "model": {"name": str(setup.model(shape))},
        "source": [
            {
                "name": "text",
                "env": f"{random_text.__file__}:RandomText",
                "options": {"length": setup.scaled(PROMPT)},
            }
        ],
        "rollout": {"group_size": GROUP, "max_turn_tokens": setup.scaled(REPLY), "max_episode_tokens": 1024},
        "algorithm": {"name": "grpo"},
        "trainer": devices | {"batch_size": BATCH},
        "engine": devices,
        "check": {"enabled": False},
    }
    path = setup.scratch / f"{shape}.toml"
    path.write_text(tomli_w.dumps(recipe))
    with train(str(path), overrides) as run:
        rows = run.rows()
    before, *timed = rows[WARM_STEPS - 1 : WARM_STEPS + TIMED_STEPS]
    speed = sum(row["train/backward_episodes"] for row in timed) / (timed[-1]["time"] - before["time"])
    mismatch = max(row.get("train/mismatch_kl", 0) for row in rows)
    if mismatch > MAX_MISMATCH:
        raise SystemExit(f"The engine and the trainer disagree: their KL is {mismatch:.2g}.")
    return (
        speed,
        f"{speed:.1f} episodes a second; mismatch KL {mismatch:.1e}; {run.wall_seconds:.0f} s in all",
    )


def run_trl(setup: Setup, model: Path) -> float:
    """With fp32 weights that compute in bf16, as ours do, and with transformers' own `generate`."""
    from datasets import Dataset
    from huggingface_hub import constants
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    constants.HF_HUB_DISABLE_TELEMETRY = True
    step_ends = []

    class Timer(TrainerCallback):
        """Notes when each of TRL's steps ends."""

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            step_ends.append(time.perf_counter())

    def reward(completions: list[list[dict[str, str]]], **columns: Any) -> list[float]:
        return [random_text.score(turns[-1]["content"]) for turns in completions]

    config = GRPOConfig(
        output_dir=str(setup.scratch / "trl"),
        max_steps=TRL_WARM_STEPS + TRL_TIMED_STEPS,
        use_cpu=setup.is_small,
        bf16=not setup.is_small,
        model_init_kwargs={"dtype": "float32"},
        num_generations=GROUP,
        per_device_train_batch_size=TRL_MICRO_BATCH,
        gradient_accumulation_steps=BATCH // TRL_MICRO_BATCH,
        max_completion_length=setup.scaled(REPLY),
        generation_kwargs={"use_cache": True},
        activation_checkpointing=False,
        pad_to_multiple_of=None,
        optim="adamw_torch_fused",
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
    )
    questions = random_text.questions(setup.scaled(PROMPT))
    dataset = Dataset.from_list(
        [{"prompt": [{"role": "user", "content": question}]} for question in questions]
    )
    GRPOTrainer(str(model), reward, config, dataset, callbacks=[Timer()]).train()
    return BATCH * TRL_TIMED_STEPS / (step_ends[-1] - step_ends[TRL_WARM_STEPS - 1])


def measure_against_trl(setup: Setup) -> Iterator[tuple[str, str]]:
    ours, note = run_freewheel(setup, "0.6B")
    yield "A run in the default mode, 0.6B", note
    theirs = run_trl(setup, setup.model("0.6B"))
    yield (
        "TRL's GRPOTrainer, 0.6B",
        f"{theirs:.1f} episodes a second, so ours is {ours / theirs:.1f} times as fast",
    )


def measure_modes(setup: Setup) -> Iterator[tuple[str, str]]:
    for overrides in (
        ["schedule.mode=sync"],
        ["schedule.mode=hybrid"],
        ["schedule.mode=hybrid", "engine.workers=0"],
    ):
        yield f"A run with {' and '.join(overrides)}, 0.6B", run_freewheel(setup, "0.6B", *overrides)[1]


def measure_larger(setup: Setup) -> Iterator[tuple[str, str]]:
    yield "A run with LoRA, 4B", run_freewheel(setup, "4B", "lora.rank=16")[1]
    yield "A run with routing replay, mixture", run_freewheel(setup, "mixture")[1]
