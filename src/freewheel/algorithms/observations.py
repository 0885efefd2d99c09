"""Finds the turns of a group that answer the same messages, so that their returns can be compared."""

import hashlib
import json
from collections.abc import Hashable, Sequence

from freewheel.records import Episode, is_trained_turn


def label_observations(episodes: Sequence[Episode]) -> list[int]:
    """A number for each turn, episode after episode. Turns share one if group and observation are equal."""
    numbers: dict[Hashable, int] = {}
    labels = []
    for episode in episodes:
        for observation in observation_hashes(episode):
            labels.append(numbers.setdefault((episode.group, observation or object()), len(numbers)))
    return labels


def observation_hashes(episode: Episode) -> list[bytes | None]:
    """For each turn, a hash of the messages since the turn before it, or None if those are unknown.

    The ids of calls differ, and so are left out.
    """
    if episode.brief:
        return episode.brief.observations
    found: list[bytes | None] = []
    unanswered: list[tuple[str, object]] = []
    for message in episode.messages:
        if is_trained_turn(message):
            found.append(hashlib.sha256(json.dumps(unanswered, sort_keys=True).encode()).digest()[:16])
            unanswered.clear()
        else:
            unanswered.append((message["role"], message.get("content")))
    if episode.branches or len(found) < episode.turns:
        # An agent's messages may repeat or make up turns, so their order doesn't say which turn saw what.
        return [None] * episode.turns
    return found[len(found) - episode.turns :]  # any before them are examples in the prompt
