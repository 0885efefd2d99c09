"""How `freewheel play` prints an episode as it happens."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from rich.console import Console
from rich.text import Text

from freewheel.cli.transcripts import print_failure, print_labelled, print_message, print_sub_episode
from freewheel.commands.play.observer import Observer
from freewheel.jsonable import as_json
from freewheel.records import FINAL_PART, Episode, Message
from freewheel.terminal import printable

ENDINGS = {
    "answered": "The assistant's last turn called no tool.",
    "finished": "The environment ended the episode.",
    "max_turns": "The episode reached max_turns, or its player had no more turns.",
    "max_tokens": "A turn reached max_turn_tokens, or the context reached max_episode_tokens.",
}
NOT_IN_JSON = ("traces", "proposed_tasks", "exceeded", "brief")


class LiveTranscript(Observer):
    """Prints in the layout of `freewheel episodes`."""

    def __init__(self) -> None:
        # The stream is fixed here, since the one that a running episode prints to drops what a pager leaves
        # unread. In a notebook, rich would give each line an output area of its own.
        self._console = Console(file=sys.stdout, highlight=False, soft_wrap=True, force_jupyter=False)

    def on_start(self, episode: Episode) -> None:
        self._console.print(Text(printable(f"Playing task {episode.task.id} of {episode.source}"), "bold"))

    def on_messages(self, messages: Sequence[Message]) -> None:
        for message in messages:
            print_message(self._console, message)

    def on_tools(self, schemas: Sequence[dict[str, Any]]) -> None:
        if schemas:
            lines = [json.dumps(schema["function"], ensure_ascii=False) for schema in schemas]
            print_labelled(self._console, "tools", "\n".join(lines), "dim")

    def on_rendered_prompt(self, text: str, tokens: int, kept_tokens: int) -> None:
        change = f", which differ from the last context after the first {kept_tokens}" if kept_tokens else ""
        print_labelled(self._console, "prompt", f"({tokens} tokens{change})\n{text}", "dim")

    def on_intermediate_reward(self, name: str, value: float) -> None:
        print_labelled(self._console, "reward", f"{name} {value:+g}", "yellow")

    def on_sub_episode(self, episode: Episode, number: int) -> None:
        print_sub_episode(self._console, episode_as_json(episode), str(number))
        self._console.print(Text(f"End of sub-episode {number}", "bold"))

    def on_hint(self, text: str) -> None:
        print_labelled(self._console, "", text, "dim")

    def on_warning(self, text: str) -> None:
        print_labelled(self._console, "warning", text, "yellow")

    def on_end(self, episode: Episode, weights: Mapping[str, float]) -> None:
        if episode.error:
            print_failure(self._console, vars(episode))
            return
        ending = f"{episode.ending}. {ENDINGS.get(str(episode.ending), '')}"
        print_labelled(self._console, "ending", ending, "bold")
        if episode.info:
            print_labelled(self._console, "info", json.dumps(episode.info, ensure_ascii=False), "bold")
        if episode.reward is not None:
            lines = [f"{episode.reward:g}", *_part_lines(episode.reward_parts, weights)]
            print_labelled(self._console, "reward", "\n".join(lines), "bold")


def episode_as_json(episode: Episode) -> dict[str, Any]:
    row = {field.name: getattr(episode, field.name) for field in fields(episode)}
    row = {name: value for name, value in row.items() if name not in NOT_IN_JSON}
    row["task"] = dict(episode.task)
    row["task_id"] = episode.task.id
    row["tool_calls"] = [vars(call) for call in episode.tool_calls]
    row["added_tools"] = [vars(tool) for tool in episode.added_tools]
    row["sub_episodes"] = [episode_as_json(sub_episode) for sub_episode in episode.sub_episodes]
    return dict(as_json(row))


def _part_lines(parts: Mapping[str, float], weights: Mapping[str, float]) -> list[str]:
    if list(parts) == [FINAL_PART] and FINAL_PART not in weights:
        return []
    width = max(map(len, parts), default=0)
    return [f"{name:{width}}  {value:g} x {weights.get(name, 1.0):g}" for name, value in parts.items()]
