"""Rebuilds a trainer from a checkpoint and the redo log. It runs in the calling process, with torch."""

import tomllib
from contextlib import closing

import torch

from freewheel.model.policy import Policy
from freewheel.recipe.recipe import Recipe
from freewheel.run.placement import Hardware, place_workers, usable_cores
from freewheel.store.episodes import EpisodeReader
from freewheel.store.folder import RunFolder
from freewheel.trainer.trainer import Trainer


def replay(folder: RunFolder, checkpoint_step: int) -> Trainer:
    """Train again on every step recorded since a checkpoint. On a CPU the weights match bit for bit."""
    recipe = Recipe.model_validate(tomllib.loads(folder.recipe.read_text(encoding="utf-8")))
    place = place_workers(recipe, Hardware(usable_cores(), torch.cuda.device_count())).trainer
    policy = Policy(folder.checkpoint(checkpoint_step), torch.device(place.device), torch.float32)
    trainer = Trainer(policy, recipe.trainer, recipe.algorithm, getattr(torch, place.dtype))
    trainer.restore()
    with closing(EpisodeReader(folder.episodes)) as log:
        for record in log.steps(after=checkpoint_step):
            trainer.step(record, log.traces(record.episodes))
    return trainer
