"""`gem:<id>`: an environment of GEM, with its reward for each turn."""

import logging
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar

import numpy as np

from freewheel.envs.builtin.question import seeds_of
from freewheel.envs.env import Env
from freewheel.errors import InputError, suggest
from freewheel.extras import import_extra
from freewheel.records import Episode, Task

# GEM draws from the process's own generators, which every episode's thread shares.
_RANDOM_STATE_LOCK = threading.Lock()


class Gem(Env):
    """Plays one of GEM's games. Its options go to `gem.make`, but for `train_tasks`."""

    id: ClassVar[str]
    shared: list[Any]
    """Idle games. They are used again, since making one may load a word list."""
    _game: Any = None

    @classmethod
    def tasks(cls, split: str, options: dict[str, Any]) -> list[dict[str, int]]:
        return [{"seed": seed} for seed in seeds_of(split, options)]

    @classmethod
    def setup(cls, options: dict[str, Any]) -> Iterator[list[Any]]:
        yield [cls._make(options)]

    def reset(self, task: Task) -> str:
        self._random_states: tuple[Any, Any] | None = None
        self._steps = 0
        with self._own_random_state():
            self._game = self.shared.pop() if self.shared else self._make(self.options)
            return _with_suffix(*self._game.reset(seed=int(task["seed"])))

    def respond(self, text: str) -> str | None:
        # Only games draw as they step. The others may run code, which must not hold up their neighbours.
        with self._own_random_state() if self.id.startswith("game:") else nullcontext():
            observation, reward, terminated, truncated, info = self._game.step(text)
        self._steps += 1
        self.add_reward(float(reward))
        if terminated or truncated:
            self.finish()
        return _with_suffix(observation, {} if terminated or truncated else info)

    def reward(self, episode: Episode) -> dict[str, float]:
        if self._steps < episode.turns and episode.ending == "max_tokens":
            self.respond(episode.final_text)  # or running out of tokens would dodge the cost of a bad move
        return {}

    def close(self) -> None:
        if self._game is not None:
            self.shared.append(self._game)

    @classmethod
    def _make(cls, options: dict[str, Any]) -> Any:
        return make_game(cls.id, {key: value for key, value in options.items() if key != "train_tasks"})

    @contextmanager
    def _own_random_state(self) -> Iterator[None]:
        with _RANDOM_STATE_LOCK:
            process_states = _swap_random_states(self._random_states)
            try:
                yield
            finally:
                self._random_states = _swap_random_states(process_states)


def make_game(id: str, options: dict[str, Any]) -> Any:
    if id.startswith("rg:"):  # one seed is not always one question there, and answers run as code
        raise InputError(f'Write env = "reasoning-gym:{id.removeprefix("rg:")}" for this one')
    if id == "math:Geometry3K":
        raise InputError(f"The questions of {id} are about images, and this adapter passes on only text")
    root = logging.getLogger()
    level = root.level
    handlers = root.handlers[:]
    gem = import_extra("gem", "gem", f"gem:{id}")
    root.level = level  # importing it turns on every library's logging
    root.handlers = handlers
    known = gem.envs.registration.ENV_REGISTRY
    if id not in known:
        raise InputError(f"GEM has no environment '{id}'. {suggest(id, known):.200}")
    return gem.make(id, **options)


def _swap_random_states(states: tuple[Any, Any] | None) -> tuple[Any, Any]:
    before = random.getstate(), np.random.get_state()
    if states:
        random.setstate(states[0])
        np.random.set_state(states[1])
    return before


def _with_suffix(observation: object, info: dict[str, Any]) -> str:
    return "\n".join(filter(None, [str(observation).rstrip(), info.get("suffix")]))
