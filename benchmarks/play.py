"""How long `freewheel play` takes to show its first turn, with each player."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
from measure import print_header, print_row

REPEATS = 3
RECIPE = "vault-grpo"
SHORT_WARM_START = ["warm_start.steps=2", "warm_start.excerpt_steps=1", "warm_start.episodes=256"]
"""Only the time to load the cached result is measured, and that doesn't depend on these."""


class InstantModel(BaseHTTPRequestHandler):
    """A server that takes no time, so that the figure is Freewheel's alone."""

    def do_GET(self) -> None:
        self._send({"data": [{"id": "instant"}]})

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self._send({"choices": [{"message": {"content": "I don't know."}}]})

    def _send(self, value: object) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_: object) -> None:
        pass


def cpu_seconds(root: psutil.Process) -> float:
    """Of the process and all its descendants, including those that have ended."""
    total = 0.0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def first_turn(arguments: list[str], cache: str) -> tuple[float, float]:
    """The CPU seconds and the wall seconds from starting the command until it prints a turn."""
    started = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", "freewheel", "play", RECIPE, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"FREEWHEEL_CACHE": cache},
    ) as process:
        assert process.stdin and process.stdout
        process.stdin.write("I don't know.\n")
        process.stdin.close()
        shown = []
        seconds = None
        for line in process.stdout:
            shown.append(line)
            if seconds is None and line.startswith("assistant "):
                seconds = (cpu_seconds(psutil.Process(process.pid)), time.monotonic() - started)
    if process.returncode or seconds is None:
        sys.exit("".join(shown))
    return seconds


def print_median(player: str, runs: list[tuple[float, float]]) -> None:
    print_row(player, *(f"{statistics.median(seconds):.1f}" for seconds in zip(*runs, strict=True)))


def main() -> None:
    print_header("Player", "CPU seconds", "Wall seconds")
    with HTTPServer(("127.0.0.1", 0), InstantModel) as server, tempfile.TemporaryDirectory() as cache:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        first_turn(SHORT_WARM_START, cache)
        players = {
            "`--human`": ["--human"],
            "`--url`": ["--url", f"http://127.0.0.1:{server.server_port}/v1"],
            "The tiny model, with its warm start cached": SHORT_WARM_START,
        }
        for player, arguments in players.items():
            print_median(player, [first_turn(arguments, cache) for _ in range(REPEATS)])
        untrained = ["warm_start=false", "rollout.max_episode_tokens=4096"]
        runs = [first_turn(untrained, f"{cache}/empty-{index}") for index in range(REPEATS)]
        print_median("The tiny model, built first, with no warm start", runs)
        server.shutdown()


if __name__ == "__main__":
    main()
