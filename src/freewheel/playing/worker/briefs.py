"""Takes out of a written episode all that grows with its tokens."""

from collections.abc import Iterable
from dataclasses import replace

from freewheel.algorithms.observations import observation_hashes
from freewheel.records import Brief, Episode, FileLocation
from freewheel.rewards.answers import answer_hash
from freewheel.trainer.prefixes import summarize


def may_be_penalized(root: Episode) -> bool:
    """The controller decides that, and it changes the episode."""
    return bool(root.exceeded) or any(episode.exceeded == "time" for episode in root.tree())


def shorten(
    episodes: Iterable[Episode], location: FileLocation, secrets: list[str], *, needs_observations: bool
) -> None:
    """In place, for the episodes of one tree."""
    for episode in episodes:
        observations = observation_hashes(episode) if needs_observations else []
        episode.brief = Brief(location, secrets, answer_hash(episode), observations)
        episode.traces = list(summarize(episode.traces))
        # The last role tells which limit ended it.
        episode.messages = [{"role": message["role"]} for message in episode.messages[-1:]]
        episode.tool_calls = [replace(call, arguments={}, result="") for call in episode.tool_calls]
        episode.final_text = ""
        episode.traceback = None
        episode.tools = None
        episode.branches = []
        episode.context_edits = []
