"""The control for the recipe `boxes`: each episode is shown the pictures of another task.

    freewheel train boxes source.boxes.env=benchmarks/shuffled_boxes.py:ShuffledBoxes

The words, the tool and the reward are unchanged, in training and in the evaluation. So whatever this run
gains, the recipe could have gained without looking.
"""

import freewheel as fw
from freewheel.envs.builtin.boxes import Boxes, task_of
from freewheel.records import Message


class ShuffledBoxes(Boxes):
    """The reward reads the episode's own task, and the pictures are drawn from the one given to `reset`."""

    async def reset(self, task: fw.Task) -> list[Message]:
        return await super().reset(fw.Task(task_of(-1 - task["seed"])))
