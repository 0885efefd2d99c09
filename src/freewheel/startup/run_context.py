"""All that is made ready before a run writes to its folder."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass

from freewheel.assistants.second_models import SecondModels
from freewheel.config.recipe import Recipe
from freewheel.envs.runtime.host import EnvHost
from freewheel.rollout.runner import RolloutRunner
from freewheel.runtime.protocol import Runtime
from freewheel.runtime.worker import WorkerDied
from freewheel.startup.score_conditions import ScoreConditions
from freewheel.startup.starting_model import ModelInfo
from freewheel.teaching.teachers import Teachers
from freewheel.trainer.algorithm_inputs import AlgorithmInputs
from freewheel.workers.manager import WorkerManager
from freewheel.workers.supervised import Workers


@dataclass(frozen=True)
class RunContext:
    """A run's checked inputs and running environments. They outlast its attempts, which only read them."""

    recipe: Recipe
    manager: WorkerManager
    model: ModelInfo
    starts_at_zero: bool
    """Whether the model's weights are those that the run started from, and not a checkpoint's."""
    model_lock: ExitStack
    """Keeps retention off the model's folder, for as long as a worker may have to start from it."""
    algorithm_inputs: AlgorithmInputs
    hosts: list[EnvHost]
    second_models: SecondModels
    teachers: Teachers
    runners: dict[str, RolloutRunner]
    eval_runners: dict[str, RolloutRunner]
    resources: dict[str, list[str]]
    """For each source, the files or documents that its episodes can touch."""
    conditions: ScoreConditions
    rollout_runtime: Runtime | None
    """Where rollout workers run, if the recipe has any."""

    @property
    def token_limit(self) -> int:
        """The most tokens in any training episode."""
        return max(runner.longest_context for runner in self.runners.values())

    @property
    def eval_token_limit(self) -> int:
        return max(runner.longest_context for runner in self.eval_runners.values())

    async def start_workers(self) -> Workers:
        recipe = self.recipe
        manager = self.manager
        folder = self.model.folder
        placement = await manager.placement(folder)
        ranks_generate = recipe.colocates and not placement.colocated_servers
        trainer = await manager.start_trainer(
            folder,
            recipe.trainer,
            recipe.algorithm,
            self.algorithm_inputs,
            max_episode_tokens=self.token_limit if ranks_generate else 0,
        )
        engines = await manager.start_engines(folder, self.token_limit)
        if placement.colocated_servers:
            with suppress(WorkerDied):  # a server sizes its cache by the memory that is free as it starts
                await trainer.ping()
        colocated_servers = await manager.start_colocated_servers(folder, self.token_limit)
        return Workers(trainer, engines, colocated_servers)
