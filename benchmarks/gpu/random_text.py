"""A task for random models: they never stop, so every episode is as long, and no two rewards tie."""

import random
import string
import zlib
from collections.abc import Mapping
from typing import Any

import freewheel as fw


def questions(length: int) -> list[str]:
    rng = random.Random(0)
    return ["".join(rng.choices(string.ascii_lowercase, k=length)) for _ in range(512)]


def score(text: str) -> float:
    return zlib.crc32(text.encode()) / 2**32


class RandomText(fw.Env):
    """Gives every episode the same length and a different reward, so that each step has the same work."""

    @classmethod
    def tasks(cls, split: str, options: Mapping[str, Any]) -> list[dict[str, Any]]:
        return [{"question": question} for question in questions(options["length"])]

    def reset(self, task: fw.Task) -> str:
        return str(task["question"])

    def reward(self, episode: fw.Episode) -> float:
        return score(episode.final_text)
