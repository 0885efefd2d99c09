"""Splits BFCL into training and validation tasks, so that near copies of a task are all on one side."""

import hashlib
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from freewheel.envs.builtin.bfcl.data import MULTI_TURN, SINGLE_TURN, read_category

Row: TypeAlias = dict[str, Any]
VAL_SHARE = 0.2
SIMILAR = 0.6
"""The share of their words that two questions have in common, from which they are near copies."""
SIMILAR_WITH_SAME_TOOL = 0.4
# Chinese and Japanese have no spaces, so each of their characters is a word.
WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+")


def split_rows(split: str, categories: Sequence[str]) -> list[list[Row]]:
    """The rows of each category that are in `train`, `val` or `all`, in a fixed random order."""
    chosen = []
    for category in categories:
        rows = sorted(read_category(category), key=lambda row: _fraction(f"order {row['id']}"))
        if split != "all":
            held_out = _held_out(MULTI_TURN if category in MULTI_TURN else SINGLE_TURN)
            rows = [row for row in rows if (row["id"] in held_out) == (split == "val")]
        chosen.append(rows)
    return chosen


@cache
def _held_out(categories: tuple[str, ...]) -> frozenset[str]:
    """The ids of the held-out tasks.

    They are chosen over all categories, so a task is in the same split whichever are asked for.
    """
    rows = [row for category in categories for row in read_category(category)]
    held_out = set()
    for family in near_copies(rows):
        ids = [row["id"] for row in family]
        if _fraction(min(ids)) < VAL_SHARE:
            held_out.update(ids)
    return frozenset(held_out)


def near_copies(rows: Sequence[Row]) -> list[list[Row]]:
    """Families of rows. A near copy of a near copy is in the same one."""
    parents = list(range(len(rows)))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for first, second in itertools.chain(_similar_questions(rows), _same_origin(rows)):
        parents[root(first)] = root(second)
    families = defaultdict(list)
    for index, row in enumerate(rows):
        families[root(index)].append(row)
    return list(families.values())


def _similar_questions(rows: Sequence[Row]) -> Iterator[tuple[int, int]]:
    words = [_question_words(row) for row in rows]
    tools = [_tool_names(row) for row in rows]
    sizes = np.array([len(own) for own in words])
    rows_with_word = defaultdict(list)
    for index, own in enumerate(words):
        for word in own:
            rows_with_word[word].append(index)
    arrays = {word: np.array(indices) for word, indices in rows_with_word.items()}
    for index, own in enumerate(words):
        common = np.bincount(np.concatenate([arrays[word] for word in own]), minlength=len(rows))
        similarity = common / (sizes + len(own) - common)
        for other in np.flatnonzero(similarity[:index] >= SIMILAR_WITH_SAME_TOOL).tolist():
            if similarity[other] >= SIMILAR or tools[index] & tools[other]:
                yield index, other


def _tool_names(row: Row) -> set[str]:
    return {function["name"] for function in row.get("function", ())}


def _question_words(row: Row) -> set[str]:
    """The question's words, with every number as 0, since other numbers don't make another question."""
    texts = [message["content"] for turn in row["question"] for message in turn if message["role"] == "user"]
    return set(WORD.findall(re.sub(r"\d+", "0", " ".join(texts).lower()))) or {""}


def _same_origin(rows: Sequence[Row]) -> Iterator[tuple[int, int]]:
    """Tasks with the same answer, and the variants that BFCL made of one multi-turn task."""
    first_with: dict[str, int] = {}
    for index, row in enumerate(rows):
        keys = [json.dumps(row["ground_truth"], sort_keys=True)] if "ground_truth" in row else []
        if row["category"] in MULTI_TURN:
            keys.append(row["id"].rpartition("_")[2])
        for key in keys:
            yield index, first_with.setdefault(key, index)


def _fraction(text: str) -> float:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6]) / 2**48
