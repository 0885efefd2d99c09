"""The phrases and uses of tools that became more common between two samples of episodes."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from freewheel.records import Episode

LONGEST_PHRASE = 4
READ_WORDS = 400
LEAST_GROWTH = 0.2
SHOWN = 5


@dataclass(frozen=True)
class Growth:
    """The share of episodes that have a pattern, before and after."""

    pattern: str
    before: float
    after: float

    def __str__(self) -> str:
        return f'"{self.pattern}" ({self.before:.0%} to {self.after:.0%})'


def phrases(episode: Episode) -> set[str]:
    """From what the model wrote, its calls' arguments included. Of a long episode, both ends."""
    texts = [message["content"] or "" for message in episode.messages if message["role"] == "assistant"]
    texts += [str(value) for call in episode.tool_calls for value in call.arguments.values()]
    words = re.findall(r"[\w']{1,40}|[^\w\s]{3,40}|\n", "\n".join(texts).lower())
    if len(words) > 2 * READ_WORDS:
        words = [*words[:READ_WORDS], "\n", *words[-READ_WORDS:]]
    found = (
        words[start : start + size] for size in range(1, LONGEST_PHRASE + 1) for start in range(len(words))
    )
    return {" ".join(phrase) for phrase in found if "\n" not in phrase}


def tool_patterns(episode: Episode) -> set[str]:
    names = [call.name if call.valid else "a malformed call" for call in episode.tool_calls]
    if not names:
        return {"no tool call"}
    errors = {f"an error from {call.name}" for call in episode.tool_calls if call.valid and call.error}
    pairs = {f"{first} then {second}" for first, second in pairwise(names)}
    return {*names, *pairs, *errors, f"{names[0]} first", f"{names[-1]} last"}


def what_grew(
    before: Sequence[Episode], after: Sequence[Episode], patterns: Callable[[Episode], set[str]]
) -> list[Growth]:
    if not before or not after:
        return []
    old = Counter(pattern for episode in before for pattern in patterns(episode))
    new = Counter(pattern for episode in after for pattern in patterns(episode))
    grown = [
        Growth(pattern, old[pattern] / len(before), count / len(after)) for pattern, count in new.items()
    ]
    # Of patterns that grew about as much, the longest says the most.
    grown.sort(
        key=lambda growth: (round(growth.before - growth.after, 1), -len(growth.pattern), growth.pattern)
    )
    shown: list[Growth] = []
    for growth in grown:
        words = set(growth.pattern.split())
        is_new = not any(words <= set(other.pattern.split()) for other in shown)
        if growth.after - growth.before >= LEAST_GROWTH and is_new and len(shown) < SHOWN:
            shown.append(growth)
    return shown
