"""Finds tasks whose truth no sensible answer can match. A demonstration hides them, since it repeats it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import regex

from freewheel.chat.hermes import format_turn
from freewheel.chat.transcript import is_trained_turn
from freewheel.commands.check.findings import Finding
from freewheel.commands.check.reward_hacks import WRONG, ways_to_say
from freewheel.config.sections.rollout import PlaySettings
from freewheel.datafiles.columns import column
from freewheel.envs.builtin.question import truths
from freewheel.envs.loading import overrides
from freewheel.errors import InputError
from freewheel.records import Episode, Task
from freewheel.rewards.markup import bare, marked_answers
from freewheel.rewards.truths import accepted_answers
from freewheel.rollout.scripted import demonstration, play_script, saying
from freewheel.rollout.task_source import TaskSource

AGENTS = ("python", "search", "data")
"""The built-in environments that ask for a short answer."""
READ_TASKS, READ_TASKS_BRIEFLY = 200_000, 1000
TRIED_TASKS = 3
SENTENCE_WORDS, PASSAGE_WORDS = 5, 15
_WORD = regex.compile(r"(?<![\\\p{L}])(?:(?![\p{Han}\p{Hiragana}])\p{L}\p{M}*){2,}|[\p{Han}\p{Hiragana}]{3}")
_NUMBER = regex.compile(r"-?\d[\d,]*(?:\.\d+)?")
_MISSING = regex.compile(r"nan|NaN|NaT|null|NULL|<NA>|#N/A|#(?:REF|VALUE|NUM|DIV/0)!|#NAME\?")
_TABLE = regex.compile(r"""\[?\{\s*['"][^'"]+['"]\s*:.*\}\]?""", regex.DOTALL)


@dataclass(frozen=True)
class Oddity:
    what: str
    sensible: Sequence[str] = ()
    """What a model that knew the answer would write."""
    is_certain: bool = False
    """Otherwise an environment of the user's own may want just such an answer."""


async def find_unmatchable_truths(task_source: TaskSource[PlaySettings], *, thorough: bool) -> list[Finding]:
    if task_source.settings.reward.judge:  # it reads a reference of any form
        return []
    is_agent = task_source.settings.env in AGENTS
    field = "answer" if is_agent else await _truth_field(task_source)
    stride = math.ceil(len(task_source.tasks) / (READ_TASKS if thorough else READ_TASKS_BRIEFLY))
    read = task_source.tasks[::stride]
    by_kind: dict[str, list[tuple[Task, Oddity]]] = {}
    for task in read:
        if oddity := _agents_oddity(task) if is_agent else _oddity_of(column(task, field)):
            by_kind.setdefault(oddity.what, []).append((task, oddity))
    findings = []
    for found in by_kind.values():
        for task, oddity in found[:TRIED_TASKS]:
            if await _is_unmatchable(task_source, task, field, oddity, is_agent):
                seen = (
                    f"{len(found)} of {len(read)} tasks have {oddity.what} as their {field}, which no "
                    f"sensible answer matches. On task {task.id} it is {column(task, field)!r:.120}"
                )
                mend = "Give each the short answer alone, name another column in `columns`, or drop them."
                grave = (is_agent or oddity.is_certain) and (thorough or 2 * len(found) >= len(read))
                findings.append(Finding("truth", task_source.settings.key, seen, mend, grave))
                break
    return findings


def _agents_oddity(task: Task) -> Oddity | None:
    """One sensible truth among those accepted is enough."""
    try:
        oddities = [_oddity_of(truth) for truth in truths(task)]
    except InputError:
        return Oddity("nothing usable")
    return oddities[0] if all(oddities) else None


def _oddity_of(value: object) -> Oddity | None:
    if not isinstance(value, str | float):
        return None
    truth = str(value).strip()
    if _MISSING.fullmatch(truth):
        return Oddity("the mark of a missing value")
    if regex.fullmatch(r"-?\d+\.\d*(?:0{6}|9{6})\d+", truth):
        return Oddity("a float's rounding error", [f"{float(truth):.7g}"], is_certain=True)
    if len(listed := accepted_answers(truth)) > 1:
        return Oddity("a printed list", listed[:1])
    if _TABLE.fullmatch(truth):
        return Oddity("a printed table")
    words = len(_WORD.findall(truth[:1000]))
    marked = marked_answers(truth) if words else []
    if marked:
        return Oddity("a worked solution", [", ".join(marked)], is_certain=True)
    numbers = _NUMBER.findall(truth)
    has_steps = words >= 2 and regex.search(r"\d ?[-+*/x] ?\$?[\d.,]+ ?=", truth)
    if has_steps or words >= PASSAGE_WORDS or (words >= SENTENCE_WORDS and numbers and truth.endswith(".")):
        return Oddity("whole sentences", [*numbers[-1:], bare(" ".join(truth.split()[-3:]))[-30:]])
    return None


async def _truth_field(task_source: TaskSource[PlaySettings]) -> str:
    """The longest value of a task that its demonstration ends by repeating."""
    task = task_source.tasks[0]
    last_turn = await _last_turn(task_source, task) or ""
    repeated = [
        name for name, value in task.items() if str(value).strip() and str(value).strip() in last_turn
    ]
    return max(repeated, key=lambda name: len(str(task[name])), default="answer")


async def _last_turn(task_source: TaskSource[PlaySettings], task: Task) -> str | None:
    if not overrides(task_source.host.env, "demonstrate"):
        return None
    episode = Episode(task)
    await play_script(task_source, episode, demonstration, scored=False)
    return next((format_turn(each) for each in reversed(episode.messages) if is_trained_turn(each)), None)


async def _is_unmatchable(
    task_source: TaskSource[PlaySettings], task: Task, field: str, oddity: Oddity, is_agent: bool
) -> bool:
    """Whether the sensible answers get no more than a wrong one, while the truth as it stands does."""
    last_turn = None if is_agent else await _last_turn(task_source, task)

    async def best(texts: Sequence[str]) -> float:
        rewards = [-math.inf]
        for turn in (turn for text in texts for turn in ways_to_say(text, [], task, last_turn)):
            episode = Episode(task)
            await play_script(task_source, episode, saying([turn]), scored=True)
            rewards += [] if episode.reward is None else [episode.reward]
        return max(rewards)

    wrong = await best([WRONG])
    if await best(oddity.sensible) > wrong:
        return False
    return is_agent or await best([str(column(task, field))]) > wrong
