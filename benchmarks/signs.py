"""The study's task: a corridor in which each room has a sign, and the sign decides which door is right.

Only the end tells whether every door was right, so mistakes compound with depth. The demonstrator knows half
of the signs well. At the others it often, or usually, takes one wrong door out of habit.
"""

import random
from collections.abc import Iterator
from itertools import cycle
from typing import Any

import freewheel as fw

SIGNS = "ABCDEFGHIJKLMNOPQRSTUVWX"
DOORS = "1234"
_DOORS_OF = {sign: random.Random(sign).sample(DOORS, 2) for sign in SIGNS}
RIGHT_DOOR = {sign: doors[0] for sign, doors in _DOORS_OF.items()}
HABITUAL_DOOR = {sign: doors[1] for sign, doors in _DOORS_OF.items()}
DEMONSTRATOR_ACCURACY = dict(zip(SIGNS, cycle((0.95, 0.95, 0.95, 0.6, 0.3, 0.1))))
TASKS = {"train": 1024, "val": 64}


class Signs(fw.Env):
    """Each turn shows a sign, and the reply is a door.

    The option `depths` gives the numbers of rooms. With `habits = 0` the demonstrator makes no mistake.
    """

    @classmethod
    def tasks(cls, split: str, options: dict[str, Any]) -> list[dict[str, Any]]:
        rng = random.Random(split)
        depths = zip(range(TASKS[split]), cycle(options["depths"]))
        return [{"id": f"{split}-{n}", "signs": "".join(rng.choices(SIGNS, k=depth))} for n, depth in depths]

    async def reset(self, task: fw.Task) -> str:
        self.signs = task["signs"]
        self.doors: list[str] = []
        return self.signs[0]

    async def respond(self, text: str) -> str | None:
        self.doors.append(text)
        return self.signs[len(self.doors)] if len(self.doors) < len(self.signs) else None

    async def reward(self, episode: fw.Episode) -> float:
        return float(self.doors == [RIGHT_DOOR[sign] for sign in self.signs])

    def demonstrate(self, task: fw.Task) -> Iterator[str]:
        rng = random.Random(task.id)
        for sign in task["signs"]:
            is_mistaken = self.options.get("habits", True) and rng.random() >= DEMONSTRATOR_ACCURACY[sign]
            yield HABITUAL_DOOR[sign] if is_mistaken else RIGHT_DOOR[sign]
