"""Fills in what sources take from `[rollout]` and `[tools]`, and evaluations from their source."""

import re
from pathlib import Path
from typing import Any

from freewheel.config.sections.algorithm import PRESETS, AlgorithmSettings
from freewheel.config.sections.rollout import PlaySettings, RolloutSettings, ToolSettings
from freewheel.errors import InputError, suggest


def name_entries(table: dict[str, Any]) -> None:
    """Name the sources after their environments, and the evaluations `val`, where the file doesn't."""
    for source in entries(table, "source"):
        reference = "agent" if source.get("agent") else str(source.get("env", "source"))
        last_word = Path(reference).name.rpartition(":")[2]
        source.setdefault("name", re.sub(r"^\d|[^\w-]", "_", last_word.lower()) or "source")
    for evaluation in entries(table, "eval"):
        evaluation.setdefault("name", "val")


def drop_inherited(table: dict[str, Any]) -> None:
    """Drop what a resolved recipe only inherited, so that an override reaches all that it did before."""

    def drop(own: dict[str, Any], inherited: dict[str, Any]) -> None:
        for key in [key for key in own if key in inherited and own[key] == inherited[key]]:
            del own[key]

    sources = {str(source["name"]): source for source in entries(table, "source")}
    for evaluation in entries(table, "eval"):
        inherited = _from_source(dict(evaluation), sources)
        drop(_section(evaluation, "options"), _section(inherited, "options"))
        drop(evaluation, inherited_limits(table) | inherited)
    for source in sources.values():
        drop(source, inherited_limits(table))
    algorithm = _section(table, "algorithm")
    if algorithm.get("name") in PRESETS:
        drop(algorithm, AlgorithmSettings(name=algorithm["name"]).model_dump(exclude={"name"}))


def inherit(table: dict[str, Any]) -> None:
    limits = inherited_limits(table)
    sources = {}
    for source in entries(table, "source"):
        source.update(limits | source)
        sources[str(source["name"])] = source
    if not sources:
        return
    for evaluation in entries(table, "eval"):
        if "source" not in evaluation and not (evaluation.get("env") or evaluation.get("agent")):
            if len(sources) > 1:
                raise InputError(
                    f"eval.{evaluation['name']}: the recipe has several sources, so set 'source' or 'env'."
                )
            evaluation["source"] = next(iter(sources))
        evaluation.update(limits | _from_source(evaluation, sources) | evaluation)


def inherited_limits(table: dict[str, Any]) -> dict[str, Any]:
    rollout = RolloutSettings().model_dump() | _section(table, "rollout")
    tools = ToolSettings().model_dump() | _section(table, "tools")
    limits = rollout | {f"tool_{key}": value for key, value in tools.items()}
    return {key: value for key, value in limits.items() if key in PlaySettings.model_fields}


def _from_source(evaluation: dict[str, Any], sources: dict[str, dict[str, Any]]) -> dict[str, Any]:
    if "source" not in evaluation:
        return {}
    wanted = str(evaluation["source"])
    if wanted not in sources:
        raise InputError(
            f"eval.{evaluation['name']}.source: no source is named '{wanted}'. {suggest(wanted, sources)}"
        )
    source = sources[wanted]
    # Tasks are never inherited: an evaluation would then score the training set by accident.
    inherited = set(PlaySettings.model_fields) - {"name", "tasks", "split"}
    if any(evaluation.get(key) and evaluation[key] != source.get(key) for key in ("env", "agent")):
        inherited -= {"options", "columns", "reward", "env", "agent", "variables", "mcp"}
    elif isinstance(source.get("options"), dict) and isinstance(evaluation.get("options"), dict):
        evaluation["options"] = source["options"] | evaluation["options"]
    return {key: value for key, value in source.items() if key in inherited}


def entries(table: dict[str, Any], section: str) -> list[dict[str, Any]]:
    found = table.get(section, [])
    if not isinstance(found, list) or not all(isinstance(entry, dict) for entry in found):
        raise InputError(f"'{section}' is a list of tables. Write [[{section}]], with double brackets.")
    return found


def _section(table: dict[str, Any], name: str) -> dict[str, Any]:
    section = table.get(name)
    return section if isinstance(section, dict) else {}
