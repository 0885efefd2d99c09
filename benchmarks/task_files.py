"""Seconds to load a million tasks from each kind of file."""

import csv
import json
import tempfile
import time
from pathlib import Path

import pyarrow
import pyarrow.parquet
from measure import print_header, print_row

from freewheel.config.loading import load_recipe
from freewheel.envs.env import Env
from freewheel.rollout.tasks import load_tasks
from freewheel.runtime.interrupts import run_interruptibly

TASKS = 1_000_000


def write_files(folder: Path) -> None:
    rows = [
        {"id": f"{n:07}", "question": f"What is {n} times 7, exactly?", "answer": str(n * 7)}
        for n in range(TASKS)
    ]
    (folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "tasks.json").write_text(json.dumps(rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "tasks.parquet")
    with (folder / "tasks.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])


def main() -> None:
    print_header("File", "Seconds")
    with tempfile.TemporaryDirectory() as scratch:
        write_files(Path(scratch))
        for file in sorted(Path(scratch).iterdir()):
            source = load_recipe("vault-ppo", {"source.0.tasks": file}).source[0]
            started = time.perf_counter()
            assert len(run_interruptibly(load_tasks(source, Env))) == TASKS
            print_row(file.name, f"{time.perf_counter() - started:.1f}")


if __name__ == "__main__":
    main()
