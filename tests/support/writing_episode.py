"""Plays one episode on a Ray cluster. Its tool keeps writing to a shared file, which shows where it runs.

Run it with the cluster's address, its `cluster.timeout`, the file, and "ray" or "direct" for the connections
to actors. It prints the causes of lost workers.
"""

import asyncio
import itertools
import json
import os
import socket
import sys
import time
from dataclasses import replace
from pathlib import Path

import freewheel as fw
from freewheel.config.sections.cluster import ClusterSettings
from freewheel.config.sections.rollout import PlaySettings
from freewheel.envs.runtime.host import EnvHost
from freewheel.records import ToolCall
from freewheel.runtime.ray.cluster import join_cluster
from freewheel.runtime.ray.runtime import RayRuntime

TOOL_SECONDS = 6.0


class Writing(fw.Env):
    """Only the first call goes on until it is stopped."""

    def reset(self, task):
        return "Write."

    @fw.tool
    async def write(self, path: str) -> str:
        call = os.urandom(4).hex()
        for _ in range(5) if os.path.exists(path) else itertools.count():
            with open(path, "a") as file:
                print(call, socket.gethostbyname(socket.gethostname()), time.monotonic(), file=file)
            await asyncio.sleep(0.1)
        return "written"

    def reward(self, episode):
        return 1.0


def writes_by_call(path):
    """For each call in turn, the address of its host and the times at which it wrote."""
    calls = {}
    for line in path.read_text().split("\n")[:-1] if path.exists() else ():
        call, address, moment = line.split()
        calls.setdefault(call, (address, []))[1].append(float(moment))
    return list(calls.values())


async def main(address, timeout, path, connections):
    settings = PlaySettings(
        name="writing",
        env=f"{__name__}:Writing",
        split="train",
        max_turns=9,
        max_turn_tokens=9,
        max_episode_tokens=9,
        episode_timeout=600.0,
        tool_timeout=TOOL_SECONDS,
        tool_workers=2,
        tool_max_output=1000,
        tool_retries=0,
        tool_retry_wait=0.0,
    )

    async def work(session):
        await session.reset(fw.Episode(fw.Task({})))
        return await session.call_tool(ToolCall("write", {"path": path}))

    def open_runtime(setup, bundles):
        # So large that each needs a host of its own.
        return RayRuntime.open(cluster, {}, setup, [replace(bundle, cpus=3) for bundle in bundles])

    losses = []
    cluster_settings = ClusterSettings(address=address, timeout=float(timeout))
    async with (
        join_cluster(cluster_settings, ports_are_open=connections == "direct") as cluster,
        EnvHost(Writing, settings).running(open_runtime) as host,
    ):
        host.add_loss_listener(losses.append)
        result = await host.play(work, settings.episode_timeout)
        Path(f"{path}.played").touch()
        await asyncio.to_thread(sys.stdin.read)  # the test looks at the hosts meanwhile
    print(json.dumps({"result": result, "losses": losses}))
