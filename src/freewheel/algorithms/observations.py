"""Finds the turns of a group that answer the same messages, so that their returns can be compared."""

import json
from collections.abc import Hashable, Sequence

from freewheel.records import Episode


def label_observations(episodes: Sequence[Episode]) -> list[int]:
    """A number for each turn, episode after episode. Turns share one if group and observation are equal."""
    numbers: dict[Hashable, int] = {}
    labels = []
    for episode in episodes:
        for observation in _observations(episode):
            labels.append(numbers.setdefault((episode.group, observation), len(numbers)))
    return labels


def _observations(episode: Episode) -> list[Hashable]:
    """For each turn, the messages since the turn before it. The ids of calls differ, and so are left out."""
    found: list[Hashable] = []
    unanswered: list[tuple[str, object]] = []
    for message in episode.messages:
        if message["role"] == "assistant":
            found.append(json.dumps(unanswered, sort_keys=True))
            unanswered.clear()
        else:
            unanswered.append((message["role"], message.get("content")))
    if episode.branches or len(found) < episode.turns:
        # An agent's messages may repeat or make up turns, so their order doesn't say which turn saw what.
        return [object() for _ in range(episode.turns)]
    return found[len(found) - episode.turns :]  # any before them are examples in the prompt
