"""The mismatch between a bf16 engine and a LoRA trainer, with and without routing replay.

The engine samples one batch and is freed. A trainer then makes a step on that batch in both ways.
"""

import argparse
import gc
from copy import deepcopy
from pathlib import Path

import torch
from measure import print_header, print_row
from plain_path import one_update
from transformers import AutoTokenizer

from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.config.sections.model import LoraSettings
from freewheel.config.sections.workers import InferenceSettings, TrainerSettings
from freewheel.engines.embedded.engine import EmbeddedEngine
from freewheel.engines.protocol import Completion, Request
from freewheel.model.folder import find_model
from freewheel.model.policy import Policy
from freewheel.records import Trace
from freewheel.trainer.trainer import Trainer

QUESTIONS = (
    "A train covers 84 km in 35 minutes. How fast is it? Explain.",
    "Write a Python function that merges two sorted lists.",
    "Why is the sea salty?",
    "Tell a short story about a lighthouse keeper.",
)
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def sample_batch(folder: Path, samples: int, tokens: int) -> list[list[Trace]]:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompts = []
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        prompts += [
            tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        ] * samples
    policy = Policy(folder, DEVICE, torch.bfloat16, LoraSettings())
    capacity = sum(len(prompt) + tokens + 16 for prompt in prompts)
    engine = EmbeddedEngine(policy, InferenceSettings(), capacity, 0, torch.bfloat16)
    batch = []
    for request_id, prompt in enumerate(prompts):

        def keep(completion: Completion, prompt: list[int] = prompt) -> None:
            batch.append([completion.as_trace(prompt)])

        request = Request(prompt, tokens, 1.0, frozenset([tokenizer.eos_token_id]), routes_from=0)
        engine.submit(request_id, request, keep)
    while engine.busy:
        engine.step()
    return batch


def measure(folder: Path, dtype_name: str, batch: list[list[Trace]]) -> None:
    dtype = getattr(torch, dtype_name)
    policy = Policy(folder, DEVICE, dtype, LoraSettings())
    trainer = Trainer(policy, TrainerSettings(), AlgorithmSettings(name="grpo"), dtype)
    without_routes = deepcopy(batch)
    for (trace,) in without_routes:
        del trace.own_routes[:]
    rewards = [float(index % 2) for index in range(len(batch))]
    for replay, traces in {"off": without_routes, "on": batch}.items():
        metrics = trainer.step(one_update(traces, rewards, lr_scale=0.0), traces).metrics
        names = ("mismatch_kl", "mismatch_max", "route_disagreement", "grad_norm")
        print_row(dtype_name, replay, *(f"{metrics[name]:.3g}" if name in metrics else "" for name in names))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--samples", type=int, default=2, help="for each of four questions")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--trainer-dtype", choices=["bfloat16", "float32"], default="bfloat16")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    folder = find_model(arguments.model)
    batch = sample_batch(folder, arguments.samples, arguments.tokens)
    print(f"{sum(trace.action_tokens for (trace,) in batch)} sampled tokens")
    print_header("Trainer", "Replay", "Mismatch KL", "Largest gap", "Route disagreement", "Gradient norm")
    gc.collect()  # the engine's model, whose hooks refer to it
    measure(folder, arguments.trainer_dtype, batch)


if __name__ == "__main__":
    main()
