"""Writes down what a stalled run was waiting for, and where each of its parts stood."""

import asyncio
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from freewheel.redaction import KNOWN

KEPT_REPORTS = 20


def write_report(folder: Path, account: str, waits: list[str], stacks: Mapping[str, str]) -> Path:
    folder.mkdir(exist_ok=True)
    numbers = sorted(int(path.stem) for path in folder.glob("*.txt") if path.stem.isdecimal())
    for number in numbers[: 1 - KEPT_REPORTS]:
        (folder / f"{number}.txt").unlink()
    path = folder / f"{max(numbers, default=0) + 1}.txt"
    sections = [
        account,
        "\n".join(waits),
        *(f"== {title} ==\n{text.rstrip()}" for title, text in stacks.items()),
    ]
    path.write_text(KNOWN.hide("\n\n".join(sections)) + "\n", encoding="utf-8", errors="replace")
    return path


def task_stacks() -> dict[str, str]:
    """Tasks that stand at the same place, as episodes do by the thousand, are listed once."""
    places = Counter(_awaits(task.get_coro()) for task in asyncio.all_tasks())
    return {
        "The controller's tasks": "\n".join(f"{count} at:\n{place}" for place, count in places.most_common())
    }


def thread_stacks() -> dict[str, str]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    places = Counter(
        (names.get(ident, "").rstrip("0123456789"), "".join(traceback.format_stack(frame)))
        for ident, frame in sys._current_frames().items()
    )
    listing = (f"{count} of {name} at:\n{place}" for (name, place), count in places.items())
    return {"The controller's threads": "\n".join(listing)}


def _awaits(coroutine: Any) -> str:
    lines = []
    while frame := getattr(coroutine, "cr_frame", None):
        lines.append(
            f'  File "{frame.f_code.co_filename}", line {frame.f_lineno}, in {frame.f_code.co_qualname}\n'
        )
        coroutine = coroutine.cr_await
    return "".join(lines)
