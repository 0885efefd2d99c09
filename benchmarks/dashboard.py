"""The dashboard: how soon its views open on a huge run, how long a search takes, and what watching costs."""

import argparse
import asyncio
import json
import math
import os
import random
import re
import shutil
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AsyncExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
from measure import Measured, print_header, print_row, train
from playwright.sync_api import Browser, sync_playwright

from freewheel.config.loading import load_recipe
from freewheel.dashboard.routes import run_query
from freewheel.dashboard.run_reader import RunReader
from freewheel.records import Episode, Task
from freewheel.rollout.scripted import demonstration, play_script
from freewheel.rollout.task_source import TaskSources
from freewheel.store import text_index
from freewheel.store.database import Database
from freewheel.store.episodes import plain_row
from freewheel.store.files import read_lines, write_lines
from freewheel.store.folder import RunFolder
from freewheel.store.ledger import Ledger

STEPS = 10_000
EPISODES = 1_000_000
TASKS = 8192
SAMPLE_STEPS = 20
SAMPLE_EPISODES = 1280
"""More than a block of the text index holds, so that repeating them doesn't make the index smaller."""
BLOCK_STEPS = 8
BLOCKS = 20
VIEWS = {
    "Overview": "overview",
    "Episodes": "episodes",
    "Episodes of one step": "episodes?first=5000&last=5000",
    "Episodes by a filter that none passes": "episodes?tool=inspect&ending=max_turns&least=2",
    "Episodes by highest reward": "episodes?order=highest",
    "Episodes with a phrase": "episodes?text=stays+shut",
    "An episode's tokens": "episodes?episode=500000&tab=tokens",
    "A group": "episodes?episode=500000&tab=group",
    "A task over time": "episodes?episode=500000&tab=task",
    "Tools": "tools",
    "Rewards": "rewards",
    "Devices, whole run": "devices?whole=1",
}


def repeated(rows: list[dict[str, Any]], shifts: dict[str, float]) -> Iterator[dict[str, Any]]:
    """Copies of the rows that fill `STEPS`. In each copy the keys of `shifts` move on by their value."""
    for copy in range(STEPS // SAMPLE_STEPS):
        for row in rows:
            yield row | {key: row[key] + copy * shift for key, shift in shifts.items()}


def enlarge(real: Measured, big: Path) -> None:
    """Repeat a short real run, with new ids, steps, times and tasks, until it is as large as wanted."""
    shutil.copytree(real.folder, big)
    period = max(row["time"] for row in real.rows())
    for name, times in (("metrics", ["time"]), ("events", ["time"]), ("spans", ["start", "end"])):
        rows = [row for row in read_lines(big / f"{name}.jsonl") if row.get("step") != 0]
        rows = [row for row in rows if row.get("end", 0) <= period]
        shifts = dict.fromkeys(times, period) | ({} if name == "spans" else {"step": SAMPLE_STEPS})
        write_lines(big / f"{name}.jsonl", repeated(rows, shifts))
    recipe = big / "recipe.toml"
    recipe.write_text(recipe.read_text().replace(f"steps = {SAMPLE_STEPS}\n", f"steps = {STEPS}\n", 1))
    repeat_episodes(big / "episodes.db")


def repeat_episodes(database: Path) -> None:
    """Replace the training episodes by `EPISODES` copies of those that were trained on, and index them."""
    with closing(sqlite3.connect(database, isolation_level=None)) as db:
        db.row_factory = sqlite3.Row
        db.executescript(f"""
            PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
            CREATE TEMP TABLE sample AS SELECT * FROM episodes WHERE state = 'trained' ORDER BY id;
            DELETE FROM episodes WHERE evaluation = ''; DELETE FROM attempts; DELETE FROM text_index;
            WITH RECURSIVE numbers(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers LIMIT {EPISODES})
            INSERT INTO episodes SELECT '', n, source, printf('%016x', n / 8 % {TASKS}), n / 8, state, ending,
                n * {STEPS} / {EPISODES}, n * {STEPS} / {EPISODES} + 1, reward, audit, tools, details, traces
            FROM numbers CROSS JOIN sample ON sample.rowid = 1 + n % (SELECT count(*) FROM sample);
            INSERT INTO attempts SELECT min(trained_step), source, task_id, count(*), sum(reward >= 1)
            FROM episodes INDEXED BY episodes_in_brief WHERE evaluation = '' GROUP BY "group";
        """)
        rows = db.execute("SELECT * FROM sample ORDER BY rowid")
        lines = [text_index.lines_of(plain_row(row, db.execute) | {"task_id": None}) for row in rows]
        writer = text_index.TextIndexWriter(db)
        query = "SELECT rowid, id, task_id FROM episodes INDEXED BY episodes_in_brief WHERE evaluation = ''"
        for rowid, number, task in db.execute(f"{query} ORDER BY id"):
            writer.add(rowid, lines[number % len(lines)] | {task.encode()})
        db.execute("PRAGMA journal_mode = WAL")


async def vault_episodes() -> list[Episode]:
    """The demonstrator's, each of another task."""
    async with AsyncExitStack() as cleanup:
        task_sources = TaskSources()
        task_source = await task_sources.load(load_recipe("vault-ppo").source[0])
        await task_sources.start(cleanup, trial=False)
        episodes = [Episode(task, number) for number, task in enumerate(task_source.tasks[:SAMPLE_EPISODES])]
        for episode in episodes:
            await play_script(task_source, episode, demonstration, scored=True)
    assert len(episodes) == SAMPLE_EPISODES and not any(episode.error for episode in episodes)
    return episodes


def distinct_episodes() -> list[Episode]:
    """Each has 1 KB of words that no other has in that order, which is the index's worst case."""
    chance = random.Random(0)
    words = re.findall(r"[a-z]+", Path(__file__).parent.with_name("README.md").read_text())
    texts = (" ".join(chance.choices(words, k=400))[:1000] for _ in range(SAMPLE_EPISODES))
    return [
        Episode(Task({}), number, messages=[{"role": "assistant", "content": text}], reward=1.0)
        for number, text in enumerate(texts)
    ]


def microseconds_to_store(episodes: list[Episode], path: Path) -> float:
    """The CPU time for each, in a transaction of its own."""
    with closing(Database(path)) as database:
        ledger = Ledger(database)
        ledger.start(episodes)
        started = time.process_time()
        for episode in episodes:
            ledger.end([(episode, "trained")], 0)
        return (time.process_time() - started) / len(episodes) * 1e6


def seconds_to_find_nothing(folder: RunFolder) -> str:
    """The server's CPU time for the queries that the page makes."""
    runs = [RunReader(folder, "big")]
    text = {"text": "nowhere to be found"}
    started = time.process_time()
    run_query(runs, "lookup", text)
    page = run_query(runs, "episodes", text)
    while page["next"] and not page["episodes"]:
        page = run_query(runs, "episodes", text | {"after": json.dumps(page["next"])})
    assert not page["episodes"]
    return f"{time.process_time() - started:.2f} s"


def search(scratch: Path) -> None:
    print(f"{EPISODES:,} episodes. All times are CPU times.\n")
    print_header(
        "Episodes", "Database", "Its index", "Search", "With no index", "Storing one", "With no index"
    )
    for name, episodes in (("vault", asyncio.run(vault_episodes())), ("distinct", distinct_episodes())):
        folder = RunFolder(scratch.resolve() / name)
        folder.path.mkdir()
        with patch.object(text_index, "lines_of", lambda _: set()):
            plain_store = microseconds_to_store(episodes, folder.path / "plain.db")
        indexed_store = microseconds_to_store(episodes, folder.episodes)
        repeat_episodes(folder.episodes)
        size = folder.episodes.stat().st_size
        indexed_search = seconds_to_find_nothing(folder)
        with closing(sqlite3.connect(folder.episodes)) as db:
            (index_size,) = db.execute("SELECT sum(length(lines)) FROM text_index").fetchone()
            db.execute("ALTER TABLE text_index RENAME TO unused")
        searches = (indexed_search, seconds_to_find_nothing(folder))
        sizes = (f"{size / 1e9:.1f} GB", f"{index_size / 1e9:.2f} GB")
        print_row(name, *sizes, *searches, f"{indexed_store:.0f} µs", f"{plain_store:.0f} µs")
        shutil.rmtree(folder.path)


@contextmanager
def serving(run: Path) -> Iterator[tuple[psutil.Popen, str]]:
    command = [sys.executable, "-m", "freewheel", "dashboard", str(run), "--port=0"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server, re.findall(r"http://\S+", server.stdout.readline())[0]
        finally:
            server.terminate()


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def cpu_of_children() -> Counter[int]:
    """The server and the browser, by process."""
    seconds: Counter[int] = Counter()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds[child.pid] = cpu_seconds(child)
    return seconds


def drop_from_page_cache(path: Path) -> None:
    """Drop a file from the system's cache, so that it is read from the disk."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_opening(browser: Browser, address: str) -> tuple[float, float]:
    """Seconds, and CPU seconds, from asking for the page in a new tab until the view is painted."""
    with closing(browser.new_page(viewport={"width": 1440, "height": 900})) as page:
        page.evaluate("() => new Promise(requestAnimationFrame)")  # the tab itself is ready
        before = cpu_of_children()
        page.goto(address, wait_until="commit")
        painted_at = page.wait_for_function("() => document.body?.dataset.shown && performance.now()")
        cpu = (cpu_of_children() - before).total()
        faults = page.locator("#view > .notice.bad, .pane > .notice").all_inner_texts()
        if faults:
            raise SystemExit(f"{address}: {faults}")
        page.wait_for_load_state("networkidle")
        return painted_at.json_value() / 1000, cpu


def scale(browser: Browser, big: Path) -> None:
    if not big.exists():
        with train("vault-ppo", [f"run.steps={SAMPLE_STEPS}"]) as real:
            enlarge(real, big)
    database = big / "episodes.db"
    started = time.monotonic()
    print(f"{STEPS:,} steps and {EPISODES:,} episodes, in {database.stat().st_size / 1e9:.1f} GB")
    drop_from_page_cache(database)
    with serving(big) as (server, address):
        seconds = time.monotonic() - started
        print(f"The server starts in {seconds:.1f} s, with {cpu_seconds(server):.1f} s of CPU.\n")
        print_header("View", "Opens in", "Slowest of 3", "CPU, with the browser's", "From the disk")
        for name, view in VIEWS.items():
            drop_from_page_cache(database)
            cold, _ = time_opening(browser, f"{address}#/{view}")
            warm = [time_opening(browser, f"{address}#/{view}") for _ in range(3)]
            walls, cpus = zip(*warm, strict=True)
            times = (statistics.median(walls), max(walls), statistics.median(cpus), cold)
            print_row(name, *(f"{value:.2f} s" for value in times))
        with closing(browser.new_page()) as page:
            started = time.monotonic()
            page.goto(f"{address}#/episodes?text=nowhere+to+be+found")
            page.get_by_text("No episode matches.").wait_for(timeout=0)
            print(
                f"\nA search for a phrase that no episode has ends after {time.monotonic() - started:.1f} s."
            )
        peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[0]
        print(f"The server's memory peaked at {int(peak) / 1000:.0f} MB.")


def watching(browser: Browser, folder: Path) -> None:
    """One run, watched and unwatched by turns, so that the machine's drift falls on both alike."""
    run = Measured(folder)
    overrides = [f"run.steps={BLOCK_STEPS * (BLOCKS + 2)}", "eval.val.every=1000"]
    command = [sys.executable, "-m", "freewheel", "train", "vault-ppo", *overrides, f"run.dir={folder}"]

    def await_block(block: int) -> None:
        while len(run.rows()) < BLOCK_STEPS * block:
            if training.poll() is not None:
                raise SystemExit("The run failed.")
            time.sleep(0.2)

    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL) as training,
        closing(browser.new_page()) as page,
    ):
        await_block(1)
        with serving(folder) as (server, address):
            before = cpu_seconds(server)
            watched_seconds = 0.0
            for block in range(1, BLOCKS + 1):
                started = time.monotonic()
                is_watched = block % 4 in (1, 2)
                page.goto(f"{address}#/overview" if is_watched else "about:blank")
                await_block(block + 1)
                watched_seconds += is_watched * (time.monotonic() - started)
            share = (cpu_seconds(server) - before) / watched_seconds
    steps = [row["time/step"] for row in run.rows()]
    blocks = {block: sum(steps[BLOCK_STEPS * block :][:BLOCK_STEPS]) for block in range(1, BLOCKS + 1)}
    print_header("Overview", "Seconds a step", "Standard error")
    for name, phases in (("open", (1, 2)), ("closed", (3, 0))):
        own = [seconds / BLOCK_STEPS for block, seconds in blocks.items() if block % 4 in phases]
        print_row(name, f"{statistics.fmean(own):.3f}", f"{statistics.stdev(own) / math.sqrt(len(own)):.3f}")
    print(f"\nWhile it was open the server took {share:.1%} of a core.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["scale", "search", "watching"])
    parser.add_argument("--big", type=Path, help="Keep the large run here, or reuse it. It takes 6 GB.")
    arguments = parser.parse_args()
    if arguments.only in (None, "search"):
        with tempfile.TemporaryDirectory() as scratch:
            search(Path(scratch))
    if arguments.only == "search":
        return
    chromium = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        print(f"The machine's load is {os.getloadavg()[0]:.1f}.")
        if arguments.only != "watching":
            scale(browser, arguments.big or Path(scratch, "big"))
        if arguments.only != "scale":
            watching(browser, Path(scratch, "watched"))


if __name__ == "__main__":
    main()
