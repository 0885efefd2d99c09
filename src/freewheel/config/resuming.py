"""A run's own recipe, with the changes that a resume allows."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from freewheel.config.loading import load_recipe
from freewheel.config.overrides import Overrides
from freewheel.config.recipe import Recipe
from freewheel.config.sections.algorithm import is_plugin
from freewheel.config.sharing import flatten, shareable_settings, with_shown_keys
from freewheel.config.stored import written_table
from freewheel.errors import InputError
from freewheel.redaction import HIDDEN


def load_resumed(path: Path, overrides: Overrides) -> Recipe:
    stored = load_recipe(path, runs_episodes=False)
    changed = load_recipe(path, overrides)
    for (key, old), (_, new) in zip(_fixed_settings(stored), _fixed_settings(changed), strict=True):
        if not _is_unchanged(old, new):
            raise InputError(
                f"A resume can't change {key}: the run's checkpoints and log depend on it. "
                "Export the run, and start a new one from that."
            )
    return changed


def describe_changes(old: Recipe, new: Recipe) -> list[str]:
    """A sentence for each setting that differs, with its values only if they may be shown."""
    tables = [written_table(old), written_table(new)]
    before, after = (dict(flatten(table)) for table in tables)
    shown_before, shown_after = map(shareable_settings, tables)
    shown_keys = {}
    for table in tables:
        for (key, _), (shown_key, _) in zip(flatten(table), flatten(with_shown_keys(table)), strict=True):
            shown_keys[key] = shown_key
    sentences = []
    for key in sorted((before.keys() | after.keys()) - {"run.dir"}):
        if before.get(key) != after.get(key):
            was = repr(shown_before.get(key))
            now = repr(shown_after.get(key))
            if was != now and HIDDEN not in was + now:
                sentences.append(f"{key} is {now}, and was {was}.")
            else:
                sentences.append(f"{shown_keys[key]} has changed.")
    return sentences


def _is_unchanged(old: Any, new: Any) -> bool:
    """Whether it is the same, or differs only in where to find a file or folder that has gone."""
    if isinstance(old, BaseModel) and isinstance(new, BaseModel):
        return all(_is_unchanged(value, getattr(new, key)) for key, value in old)
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) == len(new) and all(map(_is_unchanged, old, new))
    if isinstance(old, str) and isinstance(new, str) and os.path.isabs(old) and os.path.isabs(new):
        return old == new or not os.path.exists(old.rpartition(":")[0] if is_plugin(old) else old)
    return bool(old == new)


def _fixed_settings(recipe: Recipe) -> Iterator[tuple[str, Any]]:
    algorithm = recipe.algorithm
    yield "run.dir", recipe.run.dir
    yield "run.seed", recipe.run.seed
    yield "[model]", recipe.model
    yield "[warm_start]", recipe.warm_start
    yield "the sources' names", sorted(source.name for source in recipe.source)
    yield "[lora]", recipe.lora
    yield "rollout.temperature", recipe.rollout.temperature
    yield "trainer.routing_replay", recipe.trainer.routing_replay
    yield "trainer.optimizer", recipe.trainer.optimizer
    yield "whether the algorithm has a critic", algorithm.has_critic
    yield "whether there is a KL term, or its reference", (algorithm.kl_weight > 0, algorithm.reference)
    yield "a plug-in", [part for part in (algorithm.advantage, algorithm.objective) if is_plugin(part)]
