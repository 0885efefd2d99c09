"""The text that a teacher is shown and the student is not."""

import json
from collections.abc import Sequence

from freewheel.chat.formats.hermes import format_turn
from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.config.sections.rollout import PlaySettings
from freewheel.envs.loading import overrides
from freewheel.errors import InputError, suggest
from freewheel.records import Episode, Task, is_trained_turn
from freewheel.rewards.judge import storable
from freewheel.rewards.solved import SolvedRule, parts_of
from freewheel.rollout.scripted import demonstration, play_script
from freewheel.rollout.task_source import TaskSource


class DemonstrationFailed(Exception):
    """A task has no hint, because its environment went wrong."""


class Hints:
    """Those of one source. Making it checks that the source can give any."""

    def __init__(self, settings: AlgorithmSettings, task_source: TaskSource[PlaySettings]) -> None:
        self._settings = settings
        self._task_source = task_source
        self._solved_rule = SolvedRule(task_source.settings)
        key = task_source.settings.key
        env = task_source.host.env
        if settings.hint == "demonstration" and not overrides(env, "demonstrate"):
            raise InputError(
                f"algorithm.hint: {env.__name__} of {key} has no demonstrations. "
                'Add `def demonstrate(self, task)`, or use hint = "reference".'
            )
        if settings.hint == "reference" and not any(map(self._reference, task_source.tasks)):
            column = settings.hint_column
            advice = suggest(column, set(task_source.tasks[0]) - {column})
            raise InputError(f"algorithm.hint_column: no task of {key} has a value for '{column}'. {advice}")

    async def for_group(self, group: Sequence[Episode]) -> list[str]:
        """Each episode's hint, which is empty if it has none."""
        if self._settings.hint == "sibling":
            return self._from_sibling(group)
        task = group[0].task
        is_reference = self._settings.hint == "reference"
        hint = self._reference(task) if is_reference else await self._demonstration(task)
        return [hint] * len(group)

    def _reference(self, task: Task) -> str:
        value = task.get(self._settings.hint_column)
        if value is None:
            return ""
        return storable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))

    async def _demonstration(self, task: Task) -> str:
        episode = Episode(task)
        await play_script(self._task_source, episode, demonstration, scored=False)
        if episode.error:
            key = self._task_source.settings.key
            raise DemonstrationFailed(f"The demonstration of task {task.id} of {key} failed: {episode.error}")
        return _turns_of(episode)

    def _from_sibling(self, group: Sequence[Episode]) -> list[str]:
        """One hint for the whole group, so that they still share a prefix. No episode is shown itself."""
        verdicts = self._solved_rule.judge(map(parts_of, group))
        solved = [episode for episode, is_solved in zip(group, verdicts, strict=True) if is_solved]
        if not solved:
            return [""] * len(group)
        best = max(solved, key=lambda episode: (episode.reward, -episode.action_tokens))
        hint = _turns_of(best)
        return ["" if episode is best else hint for episode in group]


def _turns_of(episode: Episode) -> str:
    """What the assistant said and called, without its reasoning."""
    turns = [message for message in episode.messages if is_trained_turn(message)]
    return "\n".join(map(format_turn, turns[-episode.turns :]))  # any before them are examples in the prompt
