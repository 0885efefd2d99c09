"""`freewheel plan`: its flags, and its table."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from freewheel.errors import InputError

if TYPE_CHECKING:
    from freewheel.commands.plan.splits import Option

NEEDED_COSTS = ("decode_seconds", "token_seconds", "prefill_seconds", "train_seconds")
HEADER = (
    "mode",
    "trainers",
    "engines",
    "steps/hour",
    "trainer busy",
    "engine busy",
    "staleness",
    "discarded",
)


def _cost(meaning: str) -> Any:
    return typer.Option(min=0, max=1e6, help=meaning, show_default=False)


def plan(
    recipe: Annotated[str, typer.Argument(help="A recipe, or a run folder, which also gives the costs.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Settings to change.", show_default=False)
    ] = None,
    devices: Annotated[int, typer.Option(min=1, max=2**16, help="How many devices there are.")] = 8,
    device_gb: Annotated[float, typer.Option(min=0, help="Each device's memory, in GB.")] = 80.0,
    trainers: Annotated[
        list[int] | None, typer.Option(help="Try only this many trainers. It can be repeated.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="How many steps to simulate.")] = 100,
    run: Annotated[Path | None, typer.Option(help="Take the costs and the episodes from this run.")] = None,
    decode_seconds: Annotated[float | None, _cost("The fixed time of an engine's decode step.")] = None,
    token_seconds: Annotated[
        float | None, _cost("The time that each sequence adds to a decode step.")
    ] = None,
    prefill_seconds: Annotated[float | None, _cost("An engine's time per prompt token.")] = None,
    train_seconds: Annotated[float | None, _cost("One device's time to train on a token.")] = None,
    sync_seconds: Annotated[float | None, _cost("The pause for a weight sync. Default: 0.")] = None,
    switch_seconds: Annotated[
        float | None, _cost("The time to switch a trainer to generating and back. Default: 0.")
    ] = None,
    overhead_seconds: Annotated[float | None, _cost("All other time in a training step. Default: 0.")] = None,
    turn_seconds: Annotated[float | None, _cost("The controller's time per turn. Default: 0.")] = None,
    turn_tokens: Annotated[
        int | None, typer.Option(min=1, help="Simulate synthetic episodes, with this mean turn length.")
    ] = None,
    turns: Annotated[int, typer.Option(min=1, help="Turns per synthetic episode.")] = 4,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="Tokens per synthetic prompt.")] = 1000,
    result_tokens: Annotated[int, typer.Option(min=0, help="Tokens per synthetic tool result.")] = 200,
    tool_seconds: Annotated[float, typer.Option(min=0, help="The time of a synthetic tool call.")] = 1.0,
    spread: Annotated[
        float,
        typer.Option(min=0, max=5, help="The standard deviation of the log of synthetic episodes' lengths."),
    ] = 0.5,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the costs and every figure as JSON.")
    ] = False,
) -> None:
    """Simulate each way to split devices between trainers and engines, and estimate what fits in memory."""
    from freewheel.commands.plan.costs import Costs, measure
    from freewheel.commands.plan.splits import compare_splits
    from freewheel.commands.plan.workload import Workload
    from freewheel.config.loading import load_recipe
    from freewheel.store.folder import RunFolder

    loaded = load_recipe(recipe, overrides or (), plays=False)
    run = run or (Path(recipe) if RunFolder(Path(recipe)).is_run else None)
    costs, workload = measure(RunFolder.existing(run)) if run else ({}, None)
    flags = {
        "decode_seconds": decode_seconds,
        "token_seconds": token_seconds,
        "prefill_seconds": prefill_seconds,
        "train_seconds": train_seconds,
        "sync_seconds": sync_seconds,
        "switch_seconds": switch_seconds,
        "overhead_seconds": overhead_seconds,
        "turn_seconds": turn_seconds,
    }
    costs |= {name: value for name, value in flags.items() if value is not None}
    if not all(map(math.isfinite, (*costs.values(), device_gb, tool_seconds, spread))):
        raise InputError("Costs and sizes must be finite numbers.")
    if turn_tokens:
        workload = Workload.synthetic(
            loaded.rollout.group_size, prompt_tokens, turns, turn_tokens, result_tokens, tool_seconds, spread
        )
    missing = [name for name in NEEDED_COSTS if name not in costs]
    if workload is None or missing:
        if workload is None:
            missing.append("turn_tokens")
        names = ", ".join(f"--{name.replace('_', '-')}" for name in missing)
        raise InputError(f"A plan needs costs. Name a run of a few steps with --run, or give {names}.")
    if not costs["decode_seconds"] + costs["token_seconds"]:
        raise InputError("Sampling can't be free. Give --decode-seconds or --token-seconds above 0.")
    options = compare_splits(
        loaded,
        Costs(**costs),
        workload,
        devices=devices,
        device_gb=device_gb,
        trainers=trainers or [],
        steps=steps,
    )
    if as_json:
        rows = [_as_json(option) for option in options]
        print(json.dumps({"simulated": True, "costs": asdict(Costs(**costs)), "splits": rows}, indent=2))
    else:
        print(f"Simulated, not measured: {steps} steps on {devices} devices of {device_gb:g} GB.\n")
        print(_table(options))


def _as_json(option: "Option") -> dict[str, Any]:
    memory = {
        "trainer_gb": option.memory.trainer,
        "engine_gb": option.memory.engine,
        "lent_gb": option.memory.colocated,
    }
    return asdict(option.split) | asdict(option.forecast) | memory | {"fits": option.too_large is None}


def _table(options: list["Option"]) -> str:
    rows = [(*HEADER, "trainer GB", "memory")]
    for option in options:
        split = option.split
        forecast = option.forecast
        rows.append(
            (
                split.mode,
                str(split.trainers),
                str(split.engines),
                f"{forecast.steps_per_hour:,.1f}",
                f"{forecast.trainer_busy:.0%}",
                "" if forecast.engine_busy is None else f"{forecast.engine_busy:.0%}",
                f"{forecast.staleness_mean:.1f}",
                f"{forecast.discarded:.0%}",
                f"{option.memory.trainer:.0f}",
                f"no room for the {option.too_large}" if option.too_large else "fits",
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:]), row[-1]]) for row in rows
    ]
    fitting = [option for option in options if not option.too_large]
    if not fitting:
        advice = "None fits. Try trainer.activation_checkpointing, [lora] or a lower max_episode_tokens."
    else:
        best = max(fitting, key=lambda option: option.forecast.steps_per_hour).split
        advice = f"The fastest that fits: schedule.mode={best.mode} "
        advice += f"trainer.workers={best.trainers} engine.workers={best.engines}"
    return "\n".join([*lines, "", advice])
