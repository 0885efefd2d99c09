"""`freewheel plan`: its flags, and how they combine with the costs that a run measured."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from freewheel.errors import InputError

NEEDED_COSTS = ("decode_seconds", "token_seconds", "prefill_seconds", "train_seconds")


def _cost(meaning: str) -> Any:
    return typer.Option(min=0, max=1e6, help=meaning, show_default=False)


def plan(
    recipe: Annotated[str, typer.Argument(help="A recipe, or a run folder, which also gives the costs.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Settings to change.", show_default=False)
    ] = None,
    devices: Annotated[int, typer.Option(min=1, max=2**16, help="How many devices there are.")] = 8,
    device_gb: Annotated[float, typer.Option(min=0, help="Each device's memory, in GB.")] = 80.0,
    node_devices: Annotated[int, typer.Option(min=1, help="How many devices a node has.")] = 8,
    link_gb: Annotated[
        float, typer.Option(min=1e-6, help="The GB a second that a device can receive within its node.")
    ] = 200.0,
    network_gb: Annotated[
        float, typer.Option(min=1e-6, help="The GB a second that a node can receive from other nodes.")
    ] = 50.0,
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
    turn_seconds: Annotated[
        float | None, _cost("The controller's time per turn, without rollout workers. Default: 0.")
    ] = None,
    controller_share: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="The share of that which rollout workers leave it. Default: 0.2."),
    ] = None,
    teacher_seconds: Annotated[float | None, _cost("A local teacher's time to score a token.")] = None,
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
    from freewheel.cli.plan_table import format_options, option_as_json
    from freewheel.commands.plan.costs import Costs, measure
    from freewheel.commands.plan.ranking import rank
    from freewheel.commands.plan.splits import compare_splits
    from freewheel.commands.plan.teacher import local_teachers
    from freewheel.commands.plan.traffic import Links
    from freewheel.commands.plan.workload import Workload
    from freewheel.config.loading import load_recipe
    from freewheel.store.folder import RunFolder

    loaded = load_recipe(recipe, overrides or (), runs_episodes=False)
    run = run or (Path(recipe) if RunFolder(Path(recipe)).is_run else None)
    links = Links(node_devices, link_gb, network_gb)
    costs, workload = measure(RunFolder.existing(run), links) if run else ({}, None)
    flags = {
        "decode_seconds": decode_seconds,
        "token_seconds": token_seconds,
        "prefill_seconds": prefill_seconds,
        "train_seconds": train_seconds,
        "sync_seconds": sync_seconds,
        "switch_seconds": switch_seconds,
        "overhead_seconds": overhead_seconds,
        "turn_seconds": turn_seconds,
        "controller_share": controller_share,
        "teacher_seconds": teacher_seconds,
    }
    costs |= {name: value for name, value in flags.items() if value is not None}
    if not all(map(math.isfinite, (*costs.values(), device_gb, link_gb, network_gb, tool_seconds, spread))):
        raise InputError("Costs and sizes must be finite numbers.")
    if turn_tokens:
        workload = Workload.synthetic(
            loaded.rollout.group_size, prompt_tokens, turns, turn_tokens, result_tokens, tool_seconds, spread
        )
    needed = (*NEEDED_COSTS, "teacher_seconds") if local_teachers(loaded) else NEEDED_COSTS
    missing = [name for name in needed if name not in costs]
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
        links,
        devices=devices,
        device_gb=device_gb,
        trainers=trainers or [],
        steps=steps,
    )
    ranking = rank(options)
    if as_json:
        rows = [option_as_json(option, ranking) for option in options]
        inputs = {"costs": asdict(Costs(**costs)), "links": asdict(links)}
        print(json.dumps({"simulated": True, **inputs, "splits": rows}, indent=2))
    else:
        print(
            f"Simulated, not measured: {steps} steps on {devices} devices of {device_gb:g} GB, "
            f"at {link_gb:g} GB/s in a node of {node_devices} and {network_gb:g} GB/s between nodes.\n"
        )
        print(format_options(options, ranking))
