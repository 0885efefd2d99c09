"""Plays agents that use the official client, over real HTTP, against an engine that says what it is told."""

import asyncio
from contextlib import AsyncExitStack
from urllib.parse import urlsplit

import httpx2
import openai
import pytest

from freewheel.config.inheritance import inherited_limits
from freewheel.config.sections.rollout import SamplingSettings, SourceSettings
from freewheel.engines.router import Router
from freewheel.envs.agent import command_agent, function_agent
from freewheel.envs.runtime.host import EnvHost
from freewheel.records import Episode, Task
from freewheel.rollout.runner import RolloutRunner
from freewheel.rollout.task_source import TaskSource

from support.chats import ScriptedEngine, call, decode, make_renderer

CLIENT = openai.AsyncOpenAI(api_key="unset", max_retries=0)
TOOLS = [
    {
        "type": "function",
        "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}},
    }
]
ADD = call("add", '{"a":1,   "b": 2}')
HELLO = [{"role": "user", "content": "Hello"}]


class GatedEngine(ScriptedEngine):
    """It holds each request until `gate` is open."""

    def __init__(self, turns, end_of_turn):
        super().__init__(turns, end_of_turn)
        self.gate = asyncio.Event()
        self.asked = asyncio.Event()
        self.requests = []
        self.gate.set()

    async def generate(self, request):
        self.requests.append(request)
        self.asked.set()
        await self.gate.wait()
        return await super().generate(request)


class Chat:
    """What a test's agent is given."""

    def __init__(self, endpoint, engine, http):
        self.endpoint = endpoint
        self.engine = engine
        self.client = CLIENT.with_options(
            base_url=endpoint.base_url, api_key=endpoint.api_key, http_client=http
        )

    async def create(self, messages=HELLO, **options):
        return await self.client.chat.completions.create(model="any", messages=messages, **options)

    async def say(self, messages=HELLO, **options):
        return (await self.create(messages, **options)).choices[0].message

    async def error_of(self, asking):
        with pytest.raises(openai.APIStatusError) as caught:
            await asking
        return caught.value.status_code, caught.value.code

    async def open_socket(self, headers):
        url = urlsplit(self.endpoint.base_url)
        reader, writer = await asyncio.open_connection(url.hostname, url.port)
        head = f"POST /v1/chat/completions HTTP/1.1\r\nAuthorization: Bearer {self.endpoint.api_key}\r\n"
        writer.write(f"{head}Host: x\r\n{headers}\r\n\r\n".encode())
        return reader, writer


def play_all(agents, turns, template="qwen2_5", command=None, **settings):
    """An episode for each agent, all on one gateway. A failed assertion in an agent is its `error`."""
    renderer = make_renderer(template)
    engine = GatedEngine(turns, renderer.end_of_turn)

    async def run(task, endpoint):
        async with httpx2.AsyncClient(verify=False) as http:
            reward = await agents[task["agent"]](Chat(endpoint, engine, http))
        return 1.0 if reward is None else reward

    async def main():
        limits = {"max_turns": 8, "max_turn_tokens": 200, "max_episode_tokens": 3000, "tool_workers": 0}
        source = SourceSettings(
            name="test",
            agent="any:run",
            **inherited_limits({}) | limits | {"episode_timeout": 60.0} | settings,
        )
        async with AsyncExitStack() as cleanup:
            agent = command_agent(tuple(command)) if command else function_agent(run)
            host = await cleanup.enter_async_context(EnvHost(agent, source).running())
            runner = RolloutRunner(
                TaskSource(source, host, []), renderer, 10**6, SamplingSettings(temperature=0.8)
            )
            episodes = [Episode(Task({"agent": number}), number) for number in range(len(agents))]
            await asyncio.gather(*(runner.play(episode, Router([engine])) for episode in episodes))
            return episodes

    episodes = asyncio.run(main())
    for episode in episodes:
        episode.engine = engine
    return episodes


def play(agent, turns, *arguments, **settings):
    (episode,) = play_all([agent], turns, *arguments, **settings)
    assert episode.error is None, episode.error
    return episode


def actions(trace):
    return decode(token for token, acted in zip(trace.tokens, trace.action_mask, strict=True) if acted)
