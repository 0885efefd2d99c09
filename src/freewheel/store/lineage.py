"""Finds how to rebuild a version: a whole checkpoint, and the recorded steps that lead on from it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from freewheel.errors import RunError
from freewheel.store.checkpoints import Checkpoints, held
from freewheel.store.steps import StepLog


@dataclass(frozen=True)
class Lineage:
    checkpoint: Path | None
    """None for the model that the run started from."""
    steps: list[int]


@asynccontextmanager
async def trace_back(
    version: int, checkpoints: Checkpoints, log: StepLog, on_damage: Callable[[str], None]
) -> AsyncIterator[Lineage]:
    """The checkpoint is held during the block. Damaged ones on the way are set aside."""
    steps: list[int] = []
    with ExitStack() as holds:
        while True:
            if checkpoints.path(version).is_dir():
                holds.enter_context(held(checkpoints.path(version)))
                if await is_whole(version, checkpoints, on_damage):
                    yield Lineage(checkpoints.path(version), steps[::-1])
                    return
            if version == 0:
                yield Lineage(None, steps[::-1])
                return
            if (record := log.find(version)) is None or not log.has_episodes(record):
                raise RunError(
                    f"No whole checkpoint is left from step {version} on, and store.keep_steps has deleted "
                    "what led up to it. Put back a copy of a checkpoint, or export an older one."
                )
            if record.restores is None:
                steps.append(version)
            version = version - 1 if record.restores is None else record.restores


async def is_whole(step: int, checkpoints: Checkpoints, on_damage: Callable[[str], None]) -> bool:
    if damage := await asyncio.to_thread(checkpoints.damage, step):
        on_damage(
            f"The checkpoint of step {step} is damaged: {damage}. It is now {checkpoints.set_aside(step)}."
        )
    return damage is None
