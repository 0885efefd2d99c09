"""Episodes as the page shows them: in a list, one by one, with their group, and by task."""

import sqlite3
from collections import defaultdict
from typing import Any

from freewheel.dashboard.run_reader import RunReader
from freewheel.dashboard.tokens import spell_out
from freewheel.errors import InputError
from freewheel.records import NOT_SAMPLED
from freewheel.store.blobs import unpack_traces
from freewheel.store.episodes import plain_row, quoted_secrets, without_secrets
from freewheel.store.search import Cursor, Filter, Order, Phrase, Search, step_of

PAGE, SIBLINGS, GROUPS_OF_A_TASK, AUDITS, EXCERPT = 50, 64, 200, 2000, 200
_BRIEF = ("id", "evaluation", "source", "task_id", "group", "state", "ending", "reward", "audit")


def find(run: RunReader, chosen: Filter, text: str, order: Order, after: Cursor | None) -> dict[str, Any]:
    with run.database() as db:
        page = Search(db).page(chosen, text, order, after, PAGE)
    episodes = [in_brief(_shareable(run, each), text) for each in page.episodes]
    return {"episodes": episodes, "next": page.next, "searched": page.searched}


def count(run: RunReader, chosen: Filter) -> dict[str, Any]:
    with run.database() as db:
        return dict(zip(("count", "reward"), Search(db).count_and_mean(chosen), strict=True))


def in_brief(episode: dict[str, Any], text: str = "") -> dict[str, Any]:
    calls = episode["tool_calls"]
    last_call = calls and f"{calls[-1]['name']} → {calls[-1]['result'][:EXCERPT]}"
    excerpt = (
        Phrase(text).excerpt(episode) if text else episode["error"] or episode["final_text"] or last_call
    )
    return {key: episode[key] for key in _BRIEF} | {
        "step": step_of(episode),
        "turns": len(episode["turn_rewards"]),
        "errors": sum(bool(call["error"] or call["fault"]) for call in calls),
        "tools": sorted({call["name"] for call in calls}),
        "excerpt": (excerpt or "")[:EXCERPT],
    }


def whole(run: RunReader, number: int, evaluated: bool) -> dict[str, Any]:
    with run.database() as db:
        row = _row(db, number, evaluated)
        traces = unpack_traces(row["traces"])
        return _shareable(run, plain_row(row)) | {
            "had_gradient": Search(db).had_gradient(row),
            "action_tokens": sum(trace.action_tokens for trace in traces),
            "versions": sorted({version for trace in traces for version in trace.versions} - {NOT_SAMPLED}),
        }


def tokens(run: RunReader, number: int, evaluated: bool) -> dict[str, Any]:
    with run.database() as db:
        row = _row(db, number, evaluated)
        traces = unpack_traces(row["traces"])
        quoted = quoted_secrets(row)
    return spell_out(run, traces, run.secrets().including(quoted))


def group(run: RunReader, number: int, evaluated: bool) -> list[dict[str, Any]]:
    with run.database() as db:
        siblings = Search(db).siblings(_row(db, number, evaluated), SIBLINGS)
    return [_shareable(run, each) for each in siblings]


def task_history(run: RunReader, chosen: Filter) -> dict[str, Any]:
    """The groups that played one task. Of many, an even sample that has the first and the last."""
    with run.database() as db:
        plays = Search(db).summaries(chosen)
    by_group = defaultdict(list)
    for play in plays:
        by_group[play["step"] if chosen.evaluation else play["group"]].append(play)
    groups = sorted(by_group.values(), key=lambda members: members[-1]["step"])
    sample = [groups[index] for index in spread(len(groups), GROUPS_OF_A_TASK)]
    return {
        "count": len(groups),
        "groups": [
            {"step": max(play["step"] for play in members), "episodes": [*map(dict, members[:SIBLINGS])]}
            for members in sample
        ],
    }


def audits(run: RunReader, chosen: Filter) -> list[list[float]]:
    with run.database() as db:
        return [list(row) for row in Search(db).audits(chosen, AUDITS)]


def spread(count: int, most: int) -> list[int]:
    """Up to `most` indices below `count`, evenly from the first to the last."""
    return sorted({round(index * (count - 1) / (most - 1)) for index in range(most)}) if count else []


def _shareable(run: RunReader, episode: dict[str, Any]) -> dict[str, Any]:
    """An episode that an earlier release stored doesn't list the secrets that it quotes."""
    return without_secrets(episode, run.secrets())


def _row(db: sqlite3.Connection, number: int, evaluated: bool) -> sqlite3.Row:
    if (row := Search(db).find(number, evaluated=evaluated)) is None:
        raise InputError(
            f"There is no episode {number}. It has not ended, or store.keep_steps has deleted it."
        )
    return row
