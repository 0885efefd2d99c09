"""Runs every CUDA path on one GPU, and prints a table. It needs no network: its models are random.

Each part runs in a process of its own, the riskiest first, and one that fails doesn't stop the rest.
"""

import argparse
import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from measure import print_header, print_row

ROOT = Path(__file__).parents[1]
PART_SECONDS = 480
TESTS = {
    "kernels": ["tests/integration/model/test_gpu_kernels.py", "tests/integration/model/test_gpu.py"],
    "runs": [
        "tests/integration/controller/test_gpu_runs.py",
        "tests/integration/workers/test_gpu_scaling.py",
    ],
}
MEASUREMENTS = {
    "training": "gpu.training:measure",
    "decoding": "gpu.decoding:measure",
    "trl": "gpu.whole_runs:measure_against_trl",
    "larger": "gpu.whole_runs:measure_larger",
    "modes": "gpu.whole_runs:measure_modes",
}
PARTS = [*TESTS, *MEASUREMENTS]


def measure_here(part: str, scratch: Path, is_small: bool) -> None:
    """Each row is saved at once, so that a later failure doesn't lose it."""
    from gpu.setup import Setup

    for row in pkgutil.resolve_name(MEASUREMENTS[part])(Setup(scratch, is_small)):
        with (scratch / f"{part}.rows").open("a") as rows:
            print(json.dumps(row), file=rows)


def run_part(part: str, scratch: Path, is_small: bool) -> tuple[bool, list[list[str]]]:
    """Whether it passed, and its rows."""
    if part in TESTS:
        workers = 0 if is_small else min(8, max(1, (os.cpu_count() or 1) // 2))
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"-n{workers}", *TESTS[part]]
    else:
        command = [sys.executable, __file__, part, f"--scratch={scratch}", "--here", *["--small"] * is_small]
    log = scratch / f"{part}.log"
    saved = scratch / f"{part}.rows"
    saved.write_text("")
    started = time.monotonic()
    status = run_logged(command, log)
    lines = log.read_text(errors="replace").splitlines()
    rows = [json.loads(line) for line in saved.read_text().splitlines()]
    if part in TESTS and lines:
        rows.append([", ".join(TESTS[part]), lines[-1]])
    outcome = {0: "passed", None: "FAILED to end in time"}.get(status, "FAILED")
    if status != 0:
        print(f"The end of {log}:", *lines[-40:], sep="\n", file=sys.stderr)
    return status == 0, [*rows, ["The whole part", f"{outcome}, {time.monotonic() - started:.0f} s"]]


def run_logged(command: list[str], log: Path) -> int | None:
    """Its exit status, or None if it ran out of time. Nothing that it started outlives it."""
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output, start_new_session=True)
    try:
        return process.wait(PART_SECONDS)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def describe_gpu() -> str:
    import torch

    if not torch.cuda.is_available():
        raise SystemExit("torch sees no CUDA device. `--small` runs the report's small form on the CPU.")
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--small", action="store_true", help="tiny models on the CPU, to test the report")
    parser.add_argument("--scratch", type=Path, help="keeps the logs, and the models for the next time")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    for part in set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part '{part}'. Choose from {', '.join(PARTS)}.")
    if arguments.here:
        measure_here(arguments.parts[0], arguments.scratch, arguments.small)
        return
    print("The small form, on the CPU" if arguments.small else describe_gpu())
    all_passed = True
    with tempfile.TemporaryDirectory() as temporary:
        scratch = (arguments.scratch or Path(temporary)).resolve()
        scratch.mkdir(parents=True, exist_ok=True)
        print_header("Part", "What", "Result")
        for part in arguments.parts or PARTS:
            passed, rows = run_part(part, scratch, arguments.small)
            all_passed &= passed
            for row in rows:
                print_row(part, *row)
    sys.exit(0 if all_passed else 1)


if __name__ == "__main__":
    main()
