"""A user's own advantage or objective, given as `file.py:function`.

Loading one tries it out, so that a mistake is found before the run starts.
"""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from freewheel.algorithms.advantages import GroupAdvantage
from freewheel.algorithms.objectives import Objective, ObjectiveInputs
from freewheel.config.sections.algorithm import AlgorithmSettings, is_plugin
from freewheel.errors import InputError, suggest
from freewheel.trainer.algorithm_inputs import AlgorithmInputs

PARAMETERS = {"advantage": "rewards", "objective": "logprobs, old_logprobs, advantages"}
TRIAL_VALUES = [-1.0, -0.5, -2.0]


def load_advantage(settings: AlgorithmSettings, inputs: AlgorithmInputs) -> GroupAdvantage | None:
    """None if the settings name a built-in one."""
    if not is_plugin(settings.advantage):
        return None
    plugin = Plugin("advantage", settings.advantage, inputs.plugins[settings.advantage])
    plugin(torch.tensor(TRIAL_VALUES))

    def advantage(rewards_G: Tensor, settings: AlgorithmSettings) -> Tensor:
        return plugin(rewards_G.float()).detach()

    return advantage


def load_objective(settings: AlgorithmSettings, inputs: AlgorithmInputs) -> Objective | None:
    """None if the settings name a built-in one."""
    if not is_plugin(settings.objective):
        return None
    plugin = Plugin("objective", settings.objective, inputs.plugins[settings.objective])
    trial = torch.tensor(TRIAL_VALUES, requires_grad=True)
    if not plugin(trial, trial.detach(), torch.ones(len(trial))).requires_grad:
        raise plugin.error("returned a tensor with no gradient. Compute it from `logprobs`")

    def objective(tokens: ObjectiveInputs, settings: AlgorithmSettings) -> tuple[Tensor, Tensor]:
        # It is called for one sequence at a time, so that it may take means over it.
        counts = tokens.sequences.counts
        by_sequence = zip(
            tokens.logprobs_A.split(counts),
            tokens.old_logprobs_A.split(counts),
            tokens.advantages_A.split(counts),
            strict=True,
        )
        objective_A = torch.cat([plugin(*arguments) for arguments in by_sequence])
        return objective_A, torch.zeros_like(objective_A, dtype=torch.bool)

    return objective


class Plugin:
    """A user's function, wrapped so that whatever goes wrong in it is reported with its file and line."""

    def __init__(self, key: str, reference: str, source: bytes) -> None:
        """`key` is the recipe's key, and `reference` its value."""
        self._key = key
        self._file, _, self._name = reference.rpartition(":")
        module = ModuleType(f"freewheel_{key}")
        module.__file__ = self._file
        sys.modules[module.__name__] = module
        sys.path.append(str(Path(self._file).parent))  # for the modules beside it
        with self._reporting_errors():
            exec(compile(source, self._file, "exec", dont_inherit=True), vars(module))
        functions = {name: value for name, value in vars(module).items() if callable(value)}
        if self._name not in functions:
            raise InputError(
                f"algorithm.{key}: {self._file} has no function '{self._name}'. "
                f"{suggest(self._name, functions)}"
            )
        self._function: Callable[..., Any] = functions[self._name]

    def __call__(self, *arguments: Tensor) -> Tensor:
        with self._reporting_errors():
            result = self._function(*arguments)
        advice = "Return a tensor of its arguments' shape"
        if not isinstance(result, Tensor):
            raise self.error(f"returned a {type(result).__name__}. {advice}")
        if result.shape != arguments[0].shape:
            raise self.error(f"returned shape {list(result.shape)}. {advice}")
        return result

    def error(self, problem: str) -> InputError:
        return InputError(f"algorithm.{self._key}: {self._file}:{self._name} {problem}.")

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == self._file]
            hint = f"line {lines[-1]}" if lines else f"it is called as {self._name}({PARAMETERS[self._key]})"
            raise self.error(f"raised {type(error).__name__}: {error} ({hint})") from None
