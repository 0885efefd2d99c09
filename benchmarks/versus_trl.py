"""Episodes a second that get a backward pass, in Freewheel and in TRL's GRPOTrainer, as paired runs.

Both start from the same weights and are timed from their first sampled token to their last update.
TRL runs GRPO whatever the recipe. Under `vault-ppo` Freewheel too gives every episode a backward pass.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from measure import print_header, print_row, run_watching_memory, train

from freewheel.chat.renderer import Renderer
from freewheel.config.loading import load_recipe
from freewheel.model.folder import find_model, read_config

# Steps to time, and the micro-batch with which TRL was fastest.
WORKLOADS = {"calculator": (6, 4), "vault-grpo": (10, 16), "vault-ppo": (10, 16)}


def starting_weights(recipe: str, scratch: Path) -> Path:
    """The published model, or the tiny one after its warm start."""
    name = load_recipe(recipe).model.name
    if name != "tiny":
        return find_model(name)
    with train(recipe, ["run.steps=1", "eval=[]"]) as run:
        return (run.folder / "checkpoints" / "step_0").rename(scratch / "start")


def flops_per_token(model: Path) -> float:
    """Of the matrix products in one forward pass, the output head included."""
    config = read_config(model)
    width = config["hidden_size"]
    heads = config["num_attention_heads"]
    attention = 2 * (heads + config["num_key_value_heads"]) * config.get("head_dim", width // heads)
    layer = width * (attention + 3 * config["intermediate_size"])
    return 2.0 * (config["num_hidden_layers"] * layer + width * config["vocab_size"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=WORKLOADS, nargs="?", default="calculator")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--gflops", type=float, default=130, help="what all the cores multiply matrices at")
    arguments = parser.parse_args()
    recipe = arguments.recipe
    steps, micro_batch = WORKLOADS[recipe]
    episodes = steps * load_recipe(recipe).trainer.batch_size
    print_header(
        *("Seed", "Freewheel", "FLOP ceiling", "TRL", "Ratio", "Ratio, all episodes"),
        *("With a backward pass", "Peak GB", "TRL's GB"),
    )
    ratios = []
    whole_ratios = []
    with tempfile.TemporaryDirectory() as scratch:
        model = starting_weights(recipe, Path(scratch))
        report = Path(scratch) / "trl.json"
        for seed in range(arguments.pairs):
            same_start = ["warm_start.seed=0"] if load_recipe(recipe).warm_start else []
            with train(
                recipe,
                [f"run.steps={steps}", f"run.seed={seed}", "eval=[]", *same_start],
                measure_memory=True,
            ) as run:
                backward = run.total("train/backward_episodes")
                ours = backward / run.summary["training_seconds"]
                # Each distinct token is sampled or prefilled once, and trained on at three times that cost.
                least_seconds = (
                    4 * run.total("train/packed_tokens") * flops_per_token(model) / arguments.gflops / 1e9
                )
            flags = [f"--model={model}", f"--steps={steps}", f"--seed={seed}", f"--micro-batch={micro_batch}"]
            script = str(Path(__file__).with_name("trl_baseline.py"))
            their_gb = run_watching_memory([sys.executable, script, recipe, *flags, f"--out={report}"])
            trl = json.loads(report.read_text())
            prompt = Renderer.from_folder(model, {}, recipe).prompt(trl["first_prompt"], ())
            if prompt != trl["first_prompt_tokens"] or not trl["tool_call_share"]:
                raise SystemExit(
                    "TRL was given other prompt tokens, or ran no tool: the runs can't be compared."
                )
            theirs = episodes / sum(trl["step_seconds"])
            ratios.append(ours / theirs)
            whole_ratios.append(ratios[-1] * episodes / backward)
            speeds = (
                f"{x:.4g}" for x in (ours, backward / least_seconds, theirs, ratios[-1], whole_ratios[-1])
            )
            print_row(seed, *speeds, f"{backward:.0f} of {episodes}", f"{run.peak_gb:.1f}", f"{their_gb:.1f}")
    print(f"Median ratio: {median(ratios):.2f}, or {median(whole_ratios):.2f} counting all episodes")


if __name__ == "__main__":
    main()
