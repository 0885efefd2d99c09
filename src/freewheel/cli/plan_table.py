"""How `freewheel plan` prints the splits that it simulated."""

from dataclasses import asdict
from typing import Any

from freewheel.commands.plan.ranking import MEASURED_ERROR, Ranking
from freewheel.commands.plan.splits import Option

HEADER = (
    "mode",
    "trainers",
    "engines",
    "steps/hour",
    "trainer busy",
    "engine busy",
    "staleness",
    "discarded",
    "communicating",
)


def option_as_json(option: Option, ranking: Ranking) -> dict[str, Any]:
    memory = {
        "trainer_gb": option.memory.trainer,
        "engine_gb": option.memory.engine,
        "lent_gb": option.memory.colocated,
    }
    verdict = {
        "fits": option.too_large is None,
        "fastest": option is ranking.fastest,
        "too_close_to_rank": option in ranking.too_close,
    }
    return asdict(option.split) | asdict(option.forecast) | memory | verdict


def format_options(options: list[Option], ranking: Ranking) -> str:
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
                f"{forecast.communicating:.0%}",
                f"{option.memory.trainer:.0f}",
                f"no room for the {option.too_large}" if option.too_large else "fits",
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:]), row[-1]]) for row in rows
    ]
    return "\n".join([*lines, "", *_advice(ranking)])


def _advice(ranking: Ranking) -> list[str]:
    fastest = ranking.fastest
    if fastest is None:
        return [
            "None fits. Try trainer.activation_checkpointing, trainer.context_parallel, "
            "trainer.expert_parallel, [lora] or a lower max_episode_tokens."
        ]
    lines = [f"The fastest that fits: {_settings(fastest)}"]
    if ranking.too_close:
        lines.append("Too close to it to rank, so try a few steps of each:")
        for option in ranking.too_close:
            loss = 1 - option.forecast.steps_per_hour / fastest.forecast.steps_per_hour
            lines.append(f"  {_settings(option)} ({loss:.0%} slower)")
        lines.append(
            f"A lead must exceed the plan's measured error of {MEASURED_ERROR:.0%}, "
            "and the simulation's noise, which more --steps reduce."
        )
    return lines


def _settings(option: Option) -> str:
    split = option.split
    return f"schedule.mode={split.mode} trainer.workers={split.trainers} engine.workers={split.engines}"
