"""A Ray cluster on three hosts, whose links are slowed, cut and healed. `make test-hosts` runs these."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from freewheel.store.ledger import CUT_SHORT

from support.models import curt_model
from support.network_hosts import INTERFACE, Network, address_of, number_of
from support.paths import ROOT
from support.ray_nodes import launch_node, ray_environment, ray_start
from support.runs import COMMAND, RunFiles, is_gone, write_recipe
from support.waiting import eventually
from support.writing_episode import TOOL_SECONDS, writes_by_call

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(3600)]
ADDRESS = f"{address_of(1)}:6379"
CPUS = {1: 0, 2: 5, 3: 5}
"""The first has only Ray's head and the controller."""
PATIENCE = 600
SLOW_KBIT = 2000


class RayHosts:
    """Each host runs one node of Ray."""

    def __init__(self, folder):
        self.network = Network(folder, len(CPUS))
        self.environment = ray_environment(folder, INTERFACE)
        # So that Ray outwaits every partition but those that a test makes longer on purpose.
        self.environment["RAY_health_check_failure_threshold"] = "12"
        self._folder = folder
        self._nodes = {}
        (folder / "ray").mkdir()

    def boot(self, number, tries=3):
        host = self.network.boot(number)
        disk = Path(tempfile.mkdtemp(prefix=f"host{number}-", dir=self._folder))
        host.run("mount", "--bind", disk, self._folder / "ray")
        command = [*host.prefix, *ray_start(address_of(number), ADDRESS, CPUS[number])]
        try:
            self._nodes[number] = launch_node(command, self.environment, disk / "node.log")
        except AssertionError as failure:
            # Ray gives a node a fixed 30 s, which a busy machine can miss.
            if tries == 1 or "timed out during startup" not in str(failure):
                raise
            print(f"Host {number} took too long to start Ray, and is booted again.")
            self.network.power_off(number)
            self.boot(number, tries - 1)

    def power_off(self, number):
        self.network.power_off(number)
        self._nodes.pop(number).wait()

    def workers(self, number):
        """The processes on a host that a fork server has forked."""
        processes = self.network.hosts[number].processes()
        forking = {process.pid: process for process in processes if "fork_server" in command_of(process)}
        return [process for process in forking.values() if parent_of(process) in forking]

    @contextmanager
    def on_head(self, *command, **options):
        command = [*self.network.hosts[1].prefix, *map(str, command)]
        with psutil.Popen(command, env=self.environment, text=True, **options) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    for child in process.children():  # nsenter passes no signal on
                        child.kill()

    def close(self):
        self.network.close()
        for node in self._nodes.values():
            node.wait()


def command_of(process):
    return " ".join(process.as_dict(["cmdline"])["cmdline"] or ()) if not is_gone(process) else ""


def parent_of(process):
    return None if is_gone(process) else process.ppid()


@pytest.fixture(scope="module")
def hosts(private_cache):
    with tempfile.TemporaryDirectory(dir="/tmp") as short, closing(RayHosts(Path(short))) as hosts:
        for number in CPUS:
            hosts.boot(number)
        yield hosts


@pytest.fixture(params=["direct", "ray"])
def connections(request):
    """How the controller reaches the actors."""
    return request.param


@contextmanager
def tool_cut_off(hosts, path, connections, timeout):
    """Cuts off the host that an episode's tool is running on. Gives the episode's player and that host."""
    script = f"import asyncio, sys; sys.path.append({str(ROOT / 'tests')!r}); "
    script += "from support.writing_episode import main; asyncio.run(main(*sys.argv[1:]))"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with hosts.on_head(sys.executable, "-c", script, ADDRESS, timeout, path, connections, **pipes) as player:
        wait_for(player, lambda: writes_by_call(path))
        ((address, _),) = writes_by_call(path)
        hosts.network.cut(number_of(address))
        try:
            yield player, number_of(address)
        finally:
            # Ray may have given the node up, or may still count its failed health checks.
            hosts.power_off(number_of(address))
            hosts.boot(number_of(address))


def wait_for(process, condition):
    def holds():
        assert process.poll() is None
        time.sleep(0.25)
        return condition()

    return eventually(holds, PATIENCE)


def lost_workers_of(player, path):
    """Once the episode has been played to its end, with no two of its calls running at once."""
    wait_for(player, Path(f"{path}.played").exists)
    outcome = json.loads(player.communicate()[0].splitlines()[-1])
    assert outcome["result"] == "written"
    calls = [times for _, times in writes_by_call(path)]
    assert len(calls) > 1 and all(earlier[-1] < later[0] for earlier, later in pairwise(calls))
    return outcome["losses"]


# After 14 s, the node may drop a connection that the controller still holds. After 35 s both have dropped it.
@pytest.mark.parametrize("seconds", [14, 35])
def test_a_tool_that_a_short_partition_holds_up_is_not_blamed_and_keeps_its_worker(
    hosts, tmp_path, connections, seconds
):
    path = tmp_path / "writes"
    with tool_cut_off(hosts, path, connections, timeout=3 * seconds) as (player, number):
        time.sleep(seconds)
        hosts.network.heal(number)
        assert lost_workers_of(player, path) == []


def test_a_worker_that_is_cut_off_stops_before_it_is_replaced_and_never_runs_again(
    hosts, tmp_path, connections
):
    path = tmp_path / "writes"
    with tool_cut_off(hosts, path, connections, timeout=8) as (player, number):
        replaced = hosts.workers(number)
        wait_for(player, Path(f"{path}.played").exists)
        assert replaced and all(worker.status() == psutil.STATUS_STOPPED for worker in replaced)
        hosts.network.heal(number)
        wait_for(player, lambda: all(map(is_gone, replaced)))
        losses = lost_workers_of(player, path)
    cause = f"its node, {address_of(number)}, did not answer for 8 s (cluster.timeout)"
    assert losses == [f"The worker of writing was given up: {cause}."]


def test_a_node_that_comes_back_after_ray_gave_it_up_does_no_harm(hosts, tmp_path, connections):
    path = tmp_path / "writes"
    with tool_cut_off(hosts, path, connections, timeout=PATIENCE) as (player, number):
        wait_for(player, Path(f"{path}.played").exists)
        hosts.network.heal(number)
        wait_for(player, lambda: not hosts.workers(number))
        losses = lost_workers_of(player, path)
    assert losses == [f"The worker of writing was lost with its actor or its node, {address_of(number)}."]


@pytest.mark.parametrize("player", ["rollout worker", "worker of toy"])
def test_a_run_survives_a_slow_link_partitions_and_a_lost_node(hosts, tmp_path, player):
    rollout_workers = 2 if player == "rollout worker" else 0
    model = curt_model(tmp_path)
    recipe = write_recipe(
        tmp_path,
        "Numbered",
        {"options": {"wait": 2.0}},
        model=model,
        run={"steps": 10_000},
        rollout={"max_turns": 3, "workers": rollout_workers},
        # No host has room for two ranks, so their collectives cross the bridge.
        trainer={"workers": 2, "threads": 3, "lr": 1e-4},
        engine={"workers": 2, "threads": 1},
        tools={"workers": 2 - rollout_workers, "timeout": TOOL_SECONDS},
        schedule={"mode": "async", "stragglers": "wait", "max_staleness": 1},
        checkpoint={"every": 4},
        check={"enabled": False},
        cluster={"address": ADDRESS, "wait": PATIENCE, "timeout": 25},
    )
    run = RunFiles(tmp_path / "run")
    network = hosts.network
    output = tmp_path / "output.txt"

    def after_steps(count):
        wanted = len(run.steps) + count
        wait_for(controller, lambda: len(run.steps) >= wanted)

    def restarts():
        return Counter(row["worker"].rstrip(" 01") for row in run.event_rows("restart"))

    with (
        output.open("w") as log,
        hosts.on_head(*COMMAND, "train", recipe, stdout=log, stderr=log) as controller,
    ):
        after_steps(2)
        assert [len(hosts.workers(number)) for number in CPUS] == [0, 3, 3]

        network.slow_down(2, SLOW_KBIT)
        after_steps(3)
        assert network.speed_up(2) > 100
        slow_seconds = run.steps[-1]["time/step"]
        after_steps(2)
        print(f"A step took {run.steps[-1]['time/step']:.1f} s, and {slow_seconds:.1f} s on the slow link.")

        network.cut(3)
        time.sleep(9)
        network.heal(3)
        after_steps(3)
        assert not restarts()

        replaced = hosts.workers(2)
        network.cut(2)
        wait_for(controller, lambda: restarts()["trainer"])
        network.heal(2)
        after_steps(3)
        wait_for(controller, lambda: all(map(is_gone, replaced)))

        hosts.power_off(3)
        wait_for(controller, lambda: restarts()["trainer"] == 2)
        hosts.boot(3)
        after_steps(3)
        wait_for(controller, lambda: len(run.pids(r"engine \d")) == 2 + restarts()["engine"])
        after_steps(2)

        (inside,) = controller.children()
        inside.send_signal(signal.SIGTERM)
        assert controller.wait() == 1
    assert run.summary["status"] == "stopped" and "Traceback" not in output.read_text()
    # An engine is also replaced if the trainer was lost in a broadcast to it.
    assert restarts()["trainer"] == 2 and restarts()["engine"] >= 2 and restarts()[player] >= 2
    assert not run.events("stall")
    eventually(lambda: not hosts.workers(2) + hosts.workers(3))
    run.assert_no_episode_was_trained_twice()
    episodes = run.episodes()
    trained = [episode for episode in episodes if episode["state"] == "trained"]
    assert len(trained) == 8 * len(run.steps) and not any(episode["error"] for episode in trained)
    assert set(Counter(episode["task_id"] for episode in trained).values()) == {4}
    # The rest were under way or waiting at the stop, and so are at most two batches.
    rest = [episode for episode in episodes if episode["state"] != "trained"]
    assert len(rest) <= 2 * 8 and {episode["state"] for episode in rest} <= {"unused"}
    assert {episode["error"] for episode in rest if episode["error"]} <= {CUT_SHORT}
    assert run.worst_mismatch < 1e-6
    print(f"{run.summary['steps']} steps. Episodes: {run.summary['episodes']}.")
