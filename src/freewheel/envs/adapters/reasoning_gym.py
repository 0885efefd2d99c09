"""`reasoning-gym:<name>`: generated questions of Reasoning Gym, scored by its own verifier."""

import re
import threading
from collections.abc import Iterator
from typing import Any, ClassVar

from freewheel.envs.builtin.question import final_answer, seeds_of
from freewheel.envs.env import Env
from freewheel.errors import InputError, suggest
from freewheel.extras import import_extra
from freewheel.records import Episode, Message, Task

SYSTEM = "Solve the problem. End with your answer alone between <answer> and </answer>."
ANSWER = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_GRID = re.compile(r"""[A-Z0-9_\s\[\],'"-]*""")
_SUM = re.compile(r"(?!.*\*\*)[0-9\s+\-*/()]*", re.DOTALL)
_FORMULA = re.compile(
    r"(?:[0-9]\.(?=[0-9])|[0-9\s+\-*/()^]|(?:[A-Za-z]|a?(?:sin|cos|tan)h?|sec|csc|cot|exp|log|ln|sqrt|Abs|pi)\b)*"
)
HARMLESS = {
    **dict.fromkeys(("binary_matrix", "n_queens", "spiral_matrix", "string_insertion"), _GRID),
    **dict.fromkeys(("countdown", "puzzle24"), _SUM),
    **dict.fromkeys(
        ("intermediate_integration", "polynomial_multiplication", "simple_integration"), _FORMULA
    ),
}
"""These data sets' verifiers run the answer as Python, so they get only one that can't name or call code."""
_RANDOM_STATE_LOCK = threading.Lock()  # a few of its generators seed the process's own


class ReasoningGym(Env):
    """Asks one data set's questions. Its options are the data set's configuration, but for `train_tasks`."""

    id: ClassVar[str]

    @classmethod
    def tasks(cls, split: str, options: dict[str, Any]) -> list[dict[str, int]]:
        return [{"index": index} for index in seeds_of(split, options)]

    @classmethod
    def setup(cls, options: dict[str, Any]) -> Iterator[Any]:
        gym = import_extra("reasoning_gym", "reasoning-gym", f"reasoning-gym:{cls.id}")
        known = gym.factory.DATASETS
        if cls.id not in known:
            raise InputError(f"Reasoning Gym has no data set '{cls.id}'. {suggest(cls.id, known):.200}")
        config = {key: value for key, value in options.items() if key != "train_tasks"}
        yield gym.create_dataset(cls.id, **{"seed": 0, "size": seeds_of("train", options).stop} | config)

    def reset(self, task: Task) -> list[Message]:
        return [
            {"role": "system", "content": SYSTEM},
            {"role": "user", "content": self._entry(task)["question"]},
        ]

    def reward(self, episode: Episode) -> float:
        answers = ANSWER.findall(final_answer(episode))
        entry = self._entry(episode.task)
        self.info["answer"] = entry["answer"]
        harmless = HARMLESS.get(entry["metadata"].get("source_dataset", self.id))  # `composite` has several
        if not answers or (harmless and not harmless.fullmatch(answers[-1])):
            return 0.0
        return float(self.shared.score_answer(answers[-1].strip(), entry))

    def _entry(self, task: Task) -> Any:
        """Made again, and not kept in the task, since an entry holds more than JSON can."""
        with _RANDOM_STATE_LOCK:
            return self.shared[int(task["index"])]
