"""Environments for tests of rollout workers. They keep their evidence in files, since processes differ."""

import asyncio
import json
import os
import urllib.request
from pathlib import Path

import freewheel as fw


class Limited(fw.Env):
    """Its tool notes how many calls are running, until the file `go` exists."""

    @classmethod
    def tasks(cls, split, options):
        return [{"id": str(number)} for number in range(2)]

    def reset(self, task):
        return "Work."

    @fw.tool
    async def work(self):
        """Work."""
        folder = Path(self.options["folder"])
        own = folder / f"running-{os.getpid()}-{id(self)}"
        own.touch()
        while not (folder / "go").exists():
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.03)
        self.info["running"] = len(list(folder.glob("running-*")))
        own.unlink()
        return "Done."

    def reward(self, episode):
        return episode.id % 2


class Spinning(Limited):
    async def reward(self, episode):
        while True:
            await asyncio.sleep(0)


class Advised(Limited):
    async def reward(self, episode):
        self.info["advice"] = (await self.ask("helper", f"Advise {episode.id}."))["content"]
        self.info["own"] = (await self.ask("policy", "Well?"))["content"]
        return await self.judge(episode)


class Ranked(Limited):
    @classmethod
    def group_reward(cls, episodes):
        for episode in episodes:
            episode.info["saw"] = [len(episode.messages), episode.final_text, episode.action_tokens]
            episode.info["tools"] = len(episode.tools)
        return [{"place": place} for place in range(len(episodes))]


class Dozing(Limited):
    """The odd episodes time out."""

    def reward(self, episode):
        if episode.id % 2:
            raise TimeoutError
        return 1


def agent(task, endpoint):
    tool = {"type": "function", "function": {"name": "own_tool", "parameters": {"type": "object"}}}
    body = {"model": endpoint.model, "messages": [{"role": "user", "content": "Work."}], "tools": [tool]}
    headers = {"Authorization": f"Bearer {endpoint.api_key}", "Content-Type": "application/json"}
    request = urllib.request.Request(
        f"{endpoint.base_url}/chat/completions", json.dumps(body).encode(), headers
    )
    with urllib.request.urlopen(request) as reply:
        return len(json.load(reply)["choices"][0]["message"]["content"])
