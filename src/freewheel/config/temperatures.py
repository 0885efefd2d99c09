"""The temperatures at which vLLM samples. It refuses a higher one, and raises a lower one unannounced."""

from collections.abc import Sequence
from typing import Any

from freewheel.config.inheritance import entries
from freewheel.config.recipe import Recipe
from freewheel.errors import InputError


def written_temperatures(table: dict[str, Any]) -> list[object]:
    sections = [table.get("rollout"), *entries(table, "eval")]
    return [section.get("temperature") for section in sections if isinstance(section, dict)]


def check_temperatures(recipe: Recipe, allowed: Sequence[object]) -> None:
    """`allowed` has those that a stored run already has, since such a run must open."""
    uses: list[tuple[str, float, str]] = [("rollout", recipe.rollout.temperature, recipe.engine.kind)]
    uses += [(evaluation.key, evaluation.temperature, recipe.evaluator.kind) for evaluation in recipe.eval]
    for key, temperature, kind in uses:
        if kind == "vllm" and temperature and not 0.01 <= temperature <= 2 and temperature not in allowed:
            raise InputError(
                f"{key}.temperature is {temperature:g}, but vLLM samples only at 0.01 to 2. "
                "Change it, or use another kind of engine."
            )
