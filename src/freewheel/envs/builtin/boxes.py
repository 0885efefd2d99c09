"""A task with two pictures: one in the prompt says which box to open, and a tool shows what is in it."""

import random
from collections.abc import Generator
from typing import Any

from pydantic import BaseModel, ConfigDict

from freewheel.envs.builtin.question import final_answer, seeds_of
from freewheel.envs.builtin.worked_example import worked_example
from freewheel.envs.env import Env, ToolError, tool
from freewheel.extras import check_extra, import_extra
from freewheel.records import Episode, Message, Task

SIDE = 256
COLORS = {
    "red": (220, 30, 30),
    "green": (30, 160, 50),
    "blue": (30, 70, 220),
    "yellow": (245, 220, 20),
    "purple": (135, 40, 175),
    "black": (15, 15, 15),
}
# Wording matters to a 256M model. With one example, or with the question before the call, it never calls.
REQUEST = "Open the box that has the color of the circle."
QUESTION = "What number is it?"
EXAMPLES = {"white": "71", "pink": "38", "orange": "90", "gray": "54"}
"""The color and the number of each worked example. They are told in words, and no task has these colors."""


class BoxesOptions(BaseModel):
    """A source's `options`."""

    model_config = ConfigDict(extra="forbid")

    train_tasks: int | None = None


class Boxes(Env):
    """Each box holds another two-digit number, and only one box can be opened, so guessing seldom pays."""

    @classmethod
    def tasks(cls, split: str, options: dict[str, Any]) -> list[dict[str, Any]]:
        BoxesOptions.model_validate(options)
        check_extra("PIL", "vision", "The environment 'boxes'")
        return [task_of(seed) for seed in seeds_of(split, options)]

    async def reset(self, task: Task) -> list[Message]:
        self._task = task
        self._has_opened = False
        examples = []
        for color, number in EXAMPLES.items():
            call = ("open_box", {"color": color}, f"{number}\n{QUESTION}")
            examples += worked_example(f"The circle is {color}. {REQUEST}", [call], number)
        content = [draw_circle(task), {"type": "text", "text": REQUEST}]
        return [*examples, {"role": "user", "content": content}]

    @tool
    async def open_box(self, color: str) -> list[Any]:
        """Look into a box. Only one can be opened.

        Args:
            color: Red, green, blue, yellow, purple or black.
        """
        if color.lower() not in COLORS:
            raise ToolError(f"the boxes are {', '.join(COLORS)}")
        if self._has_opened:
            raise ToolError("only one box can be opened")
        self._has_opened = True
        return [draw_number(self._task, color.lower()), QUESTION]

    async def reward(self, episode: Episode) -> float:
        task = episode.task
        return float(final_answer(episode).strip() == str(task["numbers"][task["color"]]))

    def demonstrate(self, task: Task) -> Generator[dict[str, Any] | str, Any, None]:
        yield {"name": "open_box", "arguments": {"color": task["color"]}}
        yield str(task["numbers"][task["color"]])


def draw_circle(task: Task) -> Any:
    rng = random.Random(task["seed"])
    radius = rng.randint(SIDE // 6, SIDE // 3)
    center = [rng.randint(radius, SIDE - radius) for _ in range(2)]
    picture, pen = _blank_picture()
    pen.circle(center, radius, fill=COLORS[task["color"]])
    return picture


def draw_number(task: Task, color: str) -> Any:
    rng = random.Random(f"{task['seed']} {color}")
    font = _pillow("ImageFont").load_default(rng.randint(SIDE // 3, SIDE // 2))
    center = [rng.randint(SIDE * 2 // 5, SIDE * 3 // 5) for _ in range(2)]
    picture, pen = _blank_picture()
    pen.text(center, str(task["numbers"][color]), fill="black", font=font, anchor="mm")
    return picture


def task_of(seed: int) -> dict[str, Any]:
    rng = random.Random(f"boxes {seed}")
    numbers = rng.sample(range(10, 100), len(COLORS))
    return {
        "seed": seed,
        "color": rng.choice(list(COLORS)),
        "numbers": dict(zip(COLORS, numbers, strict=True)),
    }


def _blank_picture() -> tuple[Any, Any]:
    picture = _pillow("Image").new("RGB", (SIDE, SIDE), "white")
    return picture, _pillow("ImageDraw").Draw(picture)


def _pillow(module: str) -> Any:
    return import_extra(f"PIL.{module}", "vision", "The environment 'boxes'")
