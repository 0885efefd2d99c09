"""Episodes as the page shows them: in a list, one by one, with their group, and by task."""

import json
import re
import sqlite3
from collections import defaultdict
from dataclasses import asdict
from statistics import fmean
from typing import Any

import msgspec

from freewheel.dashboard.run_reader import RunReader
from freewheel.dashboard.tokens import decode_traces
from freewheel.errors import InputError
from freewheel.records import NOT_SAMPLED, POLICY, START
from freewheel.store.continuation.branches import branches_file, read_branches
from freewheel.store.episode_files.rows import details_of, traces_of
from freewheel.store.episodes import plain_row, quoted_secrets, traces_by_episode, tree_of, without_secrets
from freewheel.store.images import image_urls
from freewheel.store.readers.search import Content, Cursor, Filter, Order, Search, step_of

PAGE = 50
SIBLINGS = 64
GROUPS_PER_TASK = 200
AUDITS = 2000
EXCERPT = 200
GROUP_IMAGE_BYTES = 50 * 10**6
_SUMMARY_KEYS = ("id", "evaluation", "source", "task_id", "group", "state", "ending", "reward", "audit")


class NoSuchEpisode(InputError):
    """Unlike the other errors of a query, this doesn't mean that a file is missing or damaged."""


def find(
    run: RunReader, filters: Filter, content: Content, order: Order, after: Cursor | None
) -> dict[str, Any]:
    with run.database() as db:
        page = Search(db).page(filters, content, order, after, PAGE)
    episodes = [summarize(_shareable(run, episode), content) for episode in page.episodes]
    return {"episodes": episodes, "next": page.next}


def look_up(run: RunReader, text: str) -> dict[str, Any]:
    """What has `text` as its id, in training or in an evaluation: episodes, and a task."""
    number = re.fullmatch(r"#?([0-9]{1,15})", text)
    with run.database() as db:
        search = Search(db)
        rows = [search.find(int(number[1]), evaluated=evaluated) for evaluated in (False, True) if number]
        tasks = search.evaluations_with_task(text)
        found = [plain_row(row, db.execute) for row in rows if row]
    return {"episodes": [summarize(_shareable(run, episode)) for episode in found], "tasks": tasks}


def count(run: RunReader, filters: Filter) -> dict[str, Any]:
    with run.database() as db:
        return asdict(Search(db).totals(filters))


def summarize(episode: dict[str, Any], content: Content | None = None) -> dict[str, Any]:
    calls = episode["tool_calls"]
    if content and content.text:
        excerpt = content.excerpt(episode)
    elif content and content.problem:
        excerpt = _describe_call(content.call_with_problem(episode))
    else:
        excerpt = episode["error"] or episode["final_text"] or _describe_call(calls[-1] if calls else None)
    return {key: episode[key] for key in _SUMMARY_KEYS} | {
        "step": step_of(episode),
        "turns": len(episode["turn_rewards"]),
        "errors": sum(bool(call["error"] or call["fault"]) for call in calls),
        "tools": sorted({call["name"] for call in calls}),
        "excerpt": (excerpt or "")[:EXCERPT],
    }


def _describe_call(call: dict[str, Any] | None) -> str | None:
    return f"{call['name'] or 'a malformed call'} → {call['result'][:EXCERPT]}" if call else None


def details(run: RunReader, number: int, evaluated: bool) -> dict[str, Any]:
    with run.database() as db:
        row = _row(db, number, evaluated)
        episode = _shareable(run, plain_row(row, db.execute))
        by_episode = traces_by_episode(episode, traces_of(row, db.execute))
        for member, traces in zip(tree_of(episode), by_episode, strict=True):
            member["action_tokens"] = sum(trace.action_tokens for trace in traces)
            member["versions"] = sorted(
                set().union(*(trace.own_versions for trace in traces)) - {NOT_SAMPLED}
            )
        return episode | {
            "images": image_urls(db.execute, row["evaluation"], row["id"], details_of(row, db.execute)),
            "branching": _branching(run, number, evaluated),
            "listed_step": step_of(dict(row)),
            "group_totals": asdict(Search(db).group_totals(row)),
            "had_gradient": Search(db).had_gradient(row),
        }


def _branching(run: RunReader, number: int, evaluated: bool) -> dict[str, Any] | None:
    """What `freewheel branch` found. A damaged file doesn't keep the episode from being shown."""
    try:
        path = run.check_inside(branches_file(run.folder, number, is_evaluated=evaluated))
        found: dict[str, Any] | None = msgspec.to_builtins(read_branches(path))
    except InputError as error:
        return {"error": str(error)}
    return found


def tokens(run: RunReader, number: int, evaluated: bool) -> dict[str, Any]:
    """With those of all its sub-episodes, each before its own. A second model's tokens can't be decoded."""
    with run.database() as db:
        row = _row(db, number, evaluated)
        episode = plain_row(row, db.execute)
        by_episode = traces_by_episode(episode, traces_of(row, db.execute))
        secrets = run.secrets().including(quoted_secrets(row))
    own, *of_sub_episodes = [
        decode_traces(run, traces if member.get("model", POLICY) in (POLICY, START) else [], secrets)
        for member, traces in zip(tree_of(episode), by_episode, strict=True)
    ]
    return own | {"sub_episodes": of_sub_episodes} if of_sub_episodes else own


def group(run: RunReader, number: int, evaluated: bool) -> list[dict[str, Any]]:
    """Each image comes with only the first of the episodes that have it."""
    sent: dict[str, str] = {}
    with run.database() as db:
        siblings = Search(db).siblings(_row(db, number, evaluated), SIBLINGS)
        for episode in siblings:
            if sum(map(len, sent.values())) > GROUP_IMAGE_BYTES:
                break
            urls = image_urls(
                db.execute, episode["evaluation"], episode["id"], json.dumps(episode["messages"])
            )
            episode["images"] = {reference: urls[reference] for reference in urls.keys() - sent.keys()}
            sent |= urls
    return [_shareable(run, episode) for episode in siblings]


def task_history(run: RunReader, filters: Filter) -> dict[str, Any]:
    """The groups of one task. If there are many, an even sample that has the first and the last."""
    with run.database() as db:
        rows = Search(db).summaries(filters)
    by_group = defaultdict(list)
    for row in rows:
        by_group[row["step"] if filters.evaluation else row["group"]].append(row)
    groups = sorted(by_group.values(), key=_step_of_group)
    sample = []
    for index in evenly_spaced(len(groups), GROUPS_PER_TASK):
        members = groups[index]
        rewards = [row["reward"] for row in members if row["counted"]]
        sample.append(
            {
                "step": _step_of_group(members),
                "reward": fmean(rewards) if rewards else None,
                "counted": len(rewards),
                "episodes": [*map(dict, members[:SIBLINGS])],
            }
        )
    return {"count": len(groups), "groups": sample}


def _step_of_group(members: list[sqlite3.Row]) -> int:
    """Its stale episodes may have been dropped before or after the step that scored it."""
    return int(max((row["counted"], row["step"]) for row in members)[1])


def audits(run: RunReader, filters: Filter) -> list[list[float]]:
    with run.database() as db:
        return [list(row) for row in Search(db).audits(filters, AUDITS)]


def evenly_spaced(count: int, most: int) -> list[int]:
    """Up to `most` indices below `count`, evenly from the first to the last."""
    return sorted({round(index * (count - 1) / (most - 1)) for index in range(most)}) if count else []


def _shareable(run: RunReader, episode: dict[str, Any]) -> dict[str, Any]:
    """An episode that an earlier release stored doesn't list the secrets that it quotes."""
    return without_secrets(episode, run.secrets())


def _row(db: sqlite3.Connection, number: int, evaluated: bool) -> sqlite3.Row:
    row = Search(db).find(number, evaluated=evaluated)
    if row is None:
        raise NoSuchEpisode(
            f"There is no episode {number}. It has not ended, or store.keep_steps has deleted it."
        )
    return row
