"""Real MCP servers, through the tool runtime."""

import asyncio
import socket
import subprocess
import sys
from contextlib import AsyncExitStack

import psutil
import pytest

import freewheel as fw
from freewheel.chat.formats.hermes import format_call
from freewheel.config.sections.rollout import McpSettings
from freewheel.envs.mcp import Connection
from freewheel.image import images_in
from freewheel.network import LOOPBACK
from freewheel.rollout.scripted import play_script, saying

from support.chats import make_task_source
from support.paths import SUPPORT
from support.pictures import picture
from support.waiting import eventually

COMMAND = [sys.executable, str(SUPPORT / "counter_server.py")]
ADD = format_call("add", {"amount": 1})


class Counting(fw.Env):
    """Has a tool beside the server's, and a reward that calls one which the model is not offered."""

    def reset(self, task):
        return "Count."

    @fw.tool
    def own(self) -> str:
        return "mine"

    async def reward(self, episode):
        self.info["secrets"] = (await self.call_mcp("secrets")).split()
        return 1.0


def play_each(scripts, server, env=Counting, **settings):
    async def main():
        async with AsyncExitStack() as cleanup:
            task_source = await make_task_source(env, cleanup, mcp=[McpSettings(**server)], **settings)
            episodes = [fw.Episode(task_source.tasks[0]) for _ in scripts]
            for episode, turns in zip(episodes, scripts, strict=True):
                await play_script(task_source, episode, saying(turns), scored=True)
            return task_source.host.tools, episodes

    return asyncio.run(main())


def results(episode):
    return [tool_call.result for tool_call in episode.tool_calls]


def test_a_shared_server_works_under_the_runtimes_limits(monkeypatch):
    monkeypatch.setenv("WANTED", "yes")
    monkeypatch.setenv("SECRET", "no")
    mistakes = [format_call("add", {"amount": amount}) for amount in (-1, "one", 500)]
    scripts = [[ADD, format_call("own", {})], [ADD, *mistakes, format_call("secrets", {})]]
    scripts += [[format_call("hang", {})], [format_call("die", {})]]
    server = {"command": COMMAND, "tools": ["add", "hang", "die"], "variables": ["WANTED"]}
    tools, (first, second, hung, died) = play_each(scripts, server, tool_max_output=100, tool_timeout=4.0)
    assert list(tools) == ["own", "add", "hang", "die"]
    assert tools["add"].schema["function"]["description"] == "Add to the total."
    assert results(first) == ["1 .", "mine"] and first.info["secrets"][1:] == ["yes", "None"]
    total, refused, wrong, long, hidden = second.tool_calls
    assert total.result == "2 ."
    assert "only upwards" in refused.result and (refused.valid, refused.error) == (True, True)
    assert "amount: 'one' is not of type 'integer'" in wrong.result and not wrong.valid
    assert "characters cut" in long.result and "no such tool" in hidden.result
    assert "the tool hang took over 4 s" in hung.error
    assert "the MCP server" in died.error and died.reward is None
    assert not psutil.pid_exists(int(first.info["secrets"][0]))


def test_a_shared_server_is_replaced_when_it_dies_or_freezes_and_not_for_an_error():
    async def main():
        connection = Connection(McpSettings(command=COMMAND))
        pids = [await connection.call("secrets", {})]
        for tool in ("busy", "die"):
            with pytest.raises(RuntimeError, match="the MCP server"):
                await connection.call(tool, {})
            pids.append(await connection.call("secrets", {}))
        usual = connection.settings
        connection.settings = McpSettings(command=COMMAND, startup_timeout=0.2)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(connection.call("freeze", {}), 0.5)
        await connection._probe
        connection.settings = usual
        pids.append(await connection.call("secrets", {}))
        await connection.close()
        return [int(reply.split()[0]) for reply in pids]

    pids = asyncio.run(main())
    assert pids[0] == pids[1] and len(set(pids)) == 3 and not any(map(psutil.pid_exists, pids))


def test_each_episode_can_have_a_server_of_its_own_which_ends_with_it():
    _, episodes = play_each([[ADD, ADD], [ADD]], {"command": COMMAND, "shared": False})
    assert [*map(results, episodes)] == [["1 .", "2 ."], ["1 ."]]
    pids = {int(episode.info["secrets"][0]) for episode in episodes}
    assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))


def test_a_server_is_reached_over_http_and_mistakes_in_naming_one_are_explained(port):
    class Clashing(Counting):
        @fw.tool
        def add(self) -> str:
            return ""

    url = f"http://{LOOPBACK}:{port}/mcp"
    for server, message in (
        ({"url": url}, f"the MCP server {url} can't be reached"),
        ({"command": ["/no/such/program"]}, "/no/such/program can't be reached"),
        ({"command": ["true"]}, "the MCP server true"),
        ({"command": ["sleep", "30"], "startup_timeout": 0.2}, r"no tools within 0\.2 s"),
        ({"url": url, "api_key_env": "NO_SUCH_KEY"}, "variable NO_SUCH_KEY, which is not set"),
    ):
        with pytest.raises(fw.InputError, match=message):
            play_each([], server)

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, port)) == 0

    with subprocess.Popen([*COMMAND, str(port)]) as process:
        try:
            eventually(is_up)
            _, episodes = play_each([[ADD], [ADD]], {"url": url, "shared": False})
            assert [*map(results, episodes)] == [["1 ."], ["2 ."]]
            with pytest.raises(fw.InputError, match=r"has no tool 'ad'\. Did you mean 'add'"):
                play_each([], {"url": url, "tools": ["ad"]})
            with pytest.raises(fw.InputError, match="two tools are named 'add'"):
                play_each([], {"url": url}, Clashing)
        finally:
            process.kill()


class Looking(fw.Env):
    def reset(self, task):
        return "Look."

    async def reward(self, episode):
        return float(await self.call_mcp("screenshot") == "The screen:\n[image]")


@pytest.mark.long
@pytest.mark.parametrize("images", [False, True])
def test_a_result_s_image_is_shown_only_if_the_recipe_asks(images, tmp_path):
    file = tmp_path / "screen.png"
    picture(0).save(file)
    server = {"command": [sys.executable, str(SUPPORT / "picture_server.py"), str(file)], "images": images}
    _, (episode,) = play_each([[format_call("screenshot", {})]], server, Looking)
    assert (results(episode), episode.reward) == (["The screen:\n[image]"], 1)
    assert [image.data for image in images_in(episode.messages)] == [file.read_bytes()] * images
