"""Finds how to rebuild a version: an intact checkpoint, and the recorded steps that follow it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from freewheel.errors import RunError
from freewheel.store.checkpoints import Checkpoints, keep_checkpoint
from freewheel.store.steps import StepLog


@dataclass(frozen=True)
class Lineage:
    """How to rebuild a version of the weights: load `checkpoint`, and replay `steps` in order."""

    checkpoint: Path | None
    """None for the model that the run started from."""
    steps: list[int]


@asynccontextmanager
async def trace_back(
    version: int, checkpoints: Checkpoints, log: StepLog, on_damage: Callable[[str], None]
) -> AsyncIterator[Lineage]:
    """The checkpoint can't be deleted during the block. Damaged ones found on the way are renamed."""
    steps: list[int] = []
    with ExitStack() as locks:
        while True:
            if checkpoints.path(version).is_dir():
                locks.enter_context(keep_checkpoint(checkpoints.path(version)))
                if await is_intact(version, checkpoints, on_damage):
                    yield Lineage(checkpoints.path(version), steps[::-1])
                    return
            if version == 0:
                yield Lineage(None, steps[::-1])
                return
            record = log.find(version)
            if record is None or not log.has_episodes(record):
                raise RunError(
                    f"No whole checkpoint is left from step {version} on, and the log of what led up to it "
                    "was deleted by store.keep_steps, or is in the run that this one was forked from. "
                    "Put back a copy of a checkpoint, or export an older one."
                )
            if record.restores is None:
                steps.append(version)
                version -= 1
            else:
                version = record.restores


async def is_intact(step: int, checkpoints: Checkpoints, on_damage: Callable[[str], None]) -> bool:
    damage = await asyncio.to_thread(checkpoints.find_damage, step)
    if damage:
        on_damage(
            f"The checkpoint of step {step} is damaged: {damage}. It is now {checkpoints.mark_damaged(step)}."
        )
    return damage is None
