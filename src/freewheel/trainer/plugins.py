"""A user's own advantage or objective, given as `file.py:function`."""

import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from freewheel.algorithms.objectives import Tokens
from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.errors import InputError, suggest

SIGNATURES = {"advantage": "rewards", "objective": "logprobs, old_logprobs, advantages"}


class Plugin:
    """Making one tries it out, so that a mistake is found before the run starts."""

    def __init__(self, key: str, reference: str, source: bytes) -> None:
        self._key, (self._file, _, self._name) = key, reference.rpartition(":")
        module = sys.modules[f"freewheel_{key}"] = ModuleType(f"freewheel_{key}")
        module.__file__ = self._file
        sys.path.append(str(Path(self._file).parent))  # for the modules beside it
        self._guard(lambda: exec(compile(source, self._file, "exec", dont_inherit=True), vars(module)))
        functions = {name: each for name, each in vars(module).items() if callable(each)}
        if self._name not in functions:
            raise InputError(
                f"algorithm.{key}: {self._file} has no function '{self._name}'. "
                f"{suggest(self._name, functions)}"
            )
        self._function: Callable[..., Any] = functions[self._name]
        trial = torch.tensor([-1.0, -0.5, -2.0], requires_grad=key == "objective")
        if key == "advantage":
            self.advantages(trial)
        elif not self._call(trial, trial.detach(), torch.ones(3)).requires_grad:
            raise self._error("returned a tensor with no gradient. Compute it from `logprobs`")

    def advantages(self, rewards_G: Tensor) -> Tensor:
        return self._call(rewards_G.float()).detach().float()

    def objective(self, tokens: Tokens, settings: AlgorithmSettings) -> tuple[Tensor, Tensor]:
        """It is called for one sequence at a time, so that it may take means over it."""
        columns = (tokens.logprobs_A, tokens.centre_A, tokens.advantages_A)
        pieces = zip(*(column.split(tokens.sequences.counts) for column in columns), strict=True)
        gain_A = torch.cat([self._call(*piece) for piece in pieces])
        return gain_A, torch.zeros_like(gain_A, dtype=torch.bool)

    def _call(self, *arguments: Tensor) -> Tensor:
        result = self._guard(lambda: self._function(*arguments))
        if not isinstance(result, Tensor) or result.shape != arguments[0].shape:
            found = (
                f"shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            )
            raise self._error(f"returned {found}. Return a tensor of its arguments' shape")
        return result

    def _guard(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except (Exception, SystemExit) as error:
            lines = [
                each.lineno
                for each in traceback.extract_tb(error.__traceback__)
                if each.filename == self._file
            ]
            advice = (
                f"line {lines[-1]}" if lines else f"it is called as {self._name}({SIGNATURES[self._key]})"
            )
            raise self._error(f"raised {type(error).__name__}: {error} ({advice})") from None

    def _error(self, problem: str) -> InputError:
        return InputError(f"algorithm.{self._key}: {self._file}:{self._name} {problem}.")
