"""Tells whether episodes gave the same answer, without knowing the right one."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence

from freewheel.records import Episode
from freewheel.rewards.markup import given_answers


def commonest_answer(episodes: Sequence[Episode]) -> tuple[str | None, float]:
    """A hash of the answer that most of them gave, and the share that gave it. None if none gave any."""
    counts = Counter(filter(None, map(answer_hash, episodes)))
    if not counts:
        return None, 0.0
    ((commonest, count),) = counts.most_common(1)
    return commonest, count / len(episodes)


def answer_hash(episode: Episode) -> str | None:
    if episode.brief:
        return episode.brief.answer_hash
    answer = _answer(episode)
    return hashlib.sha256(answer.encode()).hexdigest()[:16] if answer else None


def _answer(episode: Episode) -> str | None:
    """The call that ended it, or else what its last text gives as the answer. A limit leaves it without."""
    if episode.ending not in ("answered", "finished"):
        return None
    turns = (message for message in reversed(episode.messages) if message["role"] == "assistant")
    if episode.tool_calls and next(turns, {}).get("tool_calls"):
        call = episode.tool_calls[-1]
        return json.dumps([call.name, call.arguments], sort_keys=True) if call.valid else None
    answers = [answer.casefold() for answer in given_answers(episode.final_text) if answer]
    return json.dumps(answers) if answers else None
