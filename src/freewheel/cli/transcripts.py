"""How `freewheel episodes` prints episodes: as transcripts to read, or as JSON Lines."""

import json
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rich.console import Console
from rich.text import Text

from freewheel.image import text_of
from freewheel.records import Message
from freewheel.redaction import HIDDEN
from freewheel.terminal import printable

ROLE_STYLES = {"system": "dim", "user": "cyan", "assistant": "green", "tool": "magenta"}
MARGIN = 11


def print_episodes(rows: Iterable[dict[str, Any]]) -> None:
    console = Console(highlight=False, soft_wrap=True)
    shown = 0
    for row in rows:
        shown += 1
        console.print(Text(printable(_heading(row)), "bold"))
        added = [_added_tool(**tool) for tool in row.get("added_tools", ())]
        if added:
            console.print(Text(printable(f"{'tools':{MARGIN}}{', '.join(added)}"), "dim"))
        branches = dict(row.get("branches", ()))
        for index, message in enumerate(row["messages"]):
            if index in branches:
                print_labelled(console, "", _branch_note(branches[index]), "dim")
            print_message(console, message)
        print_failure(console, row)
        console.print()
    if not shown:
        console.print("No episode matches.")


def print_labelled(console: Console, label: str, text: str, style: str) -> None:
    # Indented, so that nothing a model writes can pose as another role or episode.
    body = textwrap.indent(printable(text), " " * MARGIN, lambda _: True)[MARGIN:]
    console.print(Text.assemble((printable(label).ljust(MARGIN), style), body))


def print_message(console: Console, message: Message) -> None:
    print_labelled(console, message["role"], _body(message), ROLE_STYLES.get(message["role"], ""))


def print_failure(console: Console, episode: Mapping[str, Any]) -> None:
    for label, key in (("error", "error"), ("audit", "audit_error"), ("traceback", "traceback")):
        if episode.get(key):
            print_labelled(console, label, episode[key].rstrip(), "red")


def print_episodes_as_json(rows: Iterable[dict[str, Any]]) -> None:
    redacted = 0
    for row in rows:
        sys.stdout.writelines(_json_line(row))
        redacted += row["redacted"]
    if redacted:
        print(
            f'Secrets read {HIDDEN} in {redacted} of the rows, which have "redacted": true. '
            "For the text as stored, add --raw.",
            file=sys.stderr,
        )


def _json_line(row: dict[str, Any]) -> Iterator[str]:
    """A trace at a time, since a long episode's traces can be a hundred times its size when written out."""
    fields = json.dumps({name: value for name, value in row.items() if name != "traces"})
    if "traces" not in row:
        yield f"{fields}\n"
        return
    yield f'{fields.removesuffix("}")}, "traces": ['
    for index, trace in enumerate(row["traces"]):
        yield f"{', ' if index else ''}{json.dumps(trace)}"
    yield "]}\n"


def _branch_note(previous: int | None) -> str:
    if previous is None:
        return "(The agent begins another conversation.)"
    return f"(The agent goes on from message {previous + 1}.)"


def _heading(row: dict[str, Any]) -> str:
    step = row["step"] if row["evaluation"] else row["trained_step"]
    parts = [f"Episode {row['id']}", f"source {row['source']}", f"task {row['task_id']}"]
    parts.append(row["state"] if step is None else f"{row['state']} at step {step}")
    if row["ending"]:
        parts.append(row["ending"])
    for name in ("reward", "audit"):
        if row[name] is not None:
            parts.append(f"{name} {row[name]:g}")
    return ", ".join(parts)


def _added_tool(schema: dict[str, Any], turn: int) -> str:
    name = schema["function"]["name"]
    return f"{name} (from turn {turn + 1})" if turn else str(name)


def _body(message: Message) -> str:
    lines = [f"(thinking) {message['reasoning_content']}"] if message.get("reasoning_content") else []
    lines += [text_of(message["content"])] if message["content"] else []
    lines += [
        f"-> {call['function']['name']} {call['function']['arguments']}"
        for call in message.get("tool_calls", ())
    ]
    return "\n".join(lines)
