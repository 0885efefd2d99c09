"""The episodes of `long_episodes.py`: an environment, and an agent that holds the same conversation."""

import itertools
import json
import time
from contextlib import closing
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit

import freewheel as fw
from freewheel.chat.template_steps import HIDDEN_RESULT
from freewheel.envs.tools import find_tools
from freewheel.gateway.endpoint import Endpoint

_READINGS = itertools.count(10**6, 7919)


def reading() -> str:
    """Every result is different, so that nothing can be remembered from an earlier turn."""
    return f"The meter now reads {next(_READINGS)} units, and {next(_READINGS)} at its peak."


class Meter(fw.Env):
    """Answers a tool call with a result, and any other turn with a user's reply."""

    async def reset(self, task: fw.Task) -> str:
        return str(task["prompt"])

    @fw.tool
    async def read(self, meter: str) -> str:
        """Read a meter."""
        return reading()

    async def respond(self, text: str) -> str:
        return reading()

    async def reward(self, episode: fw.Episode) -> float:
        return episode.id % 2


TOOLS = [tool.schema for tool in find_tools(Meter).values()]


def run(task: fw.Task, endpoint: Endpoint) -> dict[str, float]:
    """It has a thread to itself, so it can report its own CPU time, which is no cost of the gateway."""
    started = time.thread_time()
    messages: list[dict[str, Any]] = [{"role": "user", "content": task["prompt"]}]
    url = urlsplit(endpoint.base_url)
    headers = {"Authorization": f"Bearer {endpoint.api_key}", "Content-Type": "application/json"}
    sent = 0
    with closing(HTTPConnection(url.netloc)) as connection:
        for turn in range(task["turns"]):
            body = json.dumps({"messages": messages, "model": endpoint.model, "tools": TOOLS}).encode()
            sent += len(body)
            connection.request("POST", f"{url.path}/chat/completions", body, headers)
            message = json.loads(connection.getresponse().read())["choices"][0]["message"]
            answer = {"role": "user", "content": reading()}
            if message.get("tool_calls"):
                answer |= {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"]}
            messages += [message, answer]
            if task["keep"] and turn >= task["keep"]:
                messages[-1 - 2 * task["keep"]]["content"] = HIDDEN_RESULT
    return {"agent_seconds": time.thread_time() - started, "http_bytes": sent}
