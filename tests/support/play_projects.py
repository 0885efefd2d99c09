"""A small project to play episodes of, and a terminal to play them in."""

import json
import os
import pty
import select
import subprocess
import sys
from contextlib import contextmanager, suppress

from support.waiting import eventually

DESK = '''
import asyncio, os, subprocess, time
from pathlib import Path

import freewheel as fw


class Desk(fw.Env):
    def reset(self, task):
        self.prices = {task["item"]: task["price"]}
        self.info["pid"] = os.getpid()
        return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": task["question"]}]

    @fw.tool
    def price(self, item: str) -> str:
        """Look up a price."""
        if item == "debug":
            breakpoint()
        if item == "noisy":
            print("printed by the tool")
            subprocess.run(["echo", "printed by its child"])
        if item == "slow":
            time.sleep(0.3)
        if item == "stuck":
            time.sleep(1000)
        self.add_reward(0.25, "looked")
        return self.prices.get(item, f"no {item}")

    async def reward(self, episode):
        if episode.final_text == "debug":
            breakpoint()
        if episode.final_text == "crash":
            return episode.task["missing"]
        return {"correct": episode.final_text == episode.task["price"]}

    def demonstrate(self, task):
        price = yield {"name": "price", "arguments": {"item": task["item"]}}
        yield price

    def close(self):
        Path(__file__).with_name("closed").touch()
'''
RECIPE = """
model.name = "tiny"
rollout = { max_turns = 4, max_turn_tokens = 8 }
[[source]]
env = "desk.py:Desk"
tasks = "train.jsonl"
reward.weights = { looked = 2.0 }
[[eval]]
tasks = "val.jsonl"
"""
PRICES = {"train": {"tea": "3", "cake": "4"}, "val": {"jam": "5"}}


def write_desk(folder):
    (folder / "desk.py").write_text(DESK)
    (folder / "recipe.toml").write_text(RECIPE)
    for split, prices in PRICES.items():
        rows = [
            {"id": item, "item": item, "price": price, "question": f"How much is {item}?"}
            for item, price in prices.items()
        ]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "recipe.toml"


def price_call(item):
    return {"name": "price", "arguments": {"item": item}}


def shop_assistant(body):
    """A server's answer: it looks up the question's last word, and repeats a tool's result."""
    last = body["messages"][-1]
    message = {"content": last["content"]}
    if last["role"] == "user":
        arguments = json.dumps({"item": last["content"].split()[-1].rstrip("?")})
        function = {"name": "price", "arguments": arguments}
        message = {"tool_calls": [{"id": "a", "type": "function", "function": function}]}
    return 200, {"choices": [{"message": message}]}, {}


class Terminal:
    """The user's side of a pseudo-terminal."""

    def __init__(self, descriptor, process):
        self.descriptor = descriptor
        self.process = process
        self.shown = b""
        self._seen = 0

    def expect(self, text):
        """Wait until `text` is shown, after all that was expected before."""
        try:
            eventually(lambda: text.encode() in self.read()[self._seen :])
        except AssertionError:
            raise AssertionError(f"{text!r} is not in {self.shown.decode()}") from None
        self._seen = self.shown.index(text.encode(), self._seen) + len(text)

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def exit_status(self):
        eventually(lambda: self.read() and self.process.poll() is not None)
        self.read()
        return self.process.returncode

    def read(self):
        with suppress(OSError):  # the other side has closed
            while select.select([self.descriptor], [], [], 0)[0]:
                self.shown += os.read(self.descriptor, 65536)
        return self.shown


@contextmanager
def in_terminal(*arguments):
    """`freewheel`, with a controlling terminal, so that Ctrl-C is a key."""
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", sys.executable, "-m", "freewheel", *map(str, arguments)]
    variables = os.environ | {"TERM": "xterm", "PYTHONBREAKPOINT": "pdb.set_trace"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=variables) as process:
        os.close(theirs)
        try:
            yield Terminal(ours, process)
        finally:
            process.kill()
            os.close(ours)
