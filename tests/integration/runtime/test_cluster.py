"""Runs on a real Ray cluster. `make test-cluster` gives them a network that has only loopback."""

import asyncio
import json
import re
import signal
import socket
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import fmean

import psutil
import pytest

from freewheel.config.sections.cluster import ClusterSettings
from freewheel.network import reserved_port
from freewheel.runtime.protocol import ResourceBundle, Setup
from freewheel.runtime.ray.cluster import join_cluster
from freewheel.runtime.ray.runtime import RayRuntime
from freewheel.runtime.service import ServiceType

from support.ray_nodes import HEAD, Nodes
from support.runs import RunFiles, after_more_steps, freewheel, in_background, write_recipe
from support.waiting import eventually

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1800)]
OTHER = "127.0.0.3"
PATIENCE = 600
SHARDED = ["trainer.workers=2", "trainer.threads=1", "engine.workers=2", "engine.threads=1"]


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    return tmp_path_factory.mktemp("private")


@pytest.fixture(scope="module")
def nodes(private, private_cache):
    """Three cores and one. So of two ranks and two engines, the second node has just an engine."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run these with `make test-cluster`"
    with tempfile.TemporaryDirectory(dir="/tmp") as short, closing(Nodes(Path(short), private)) as nodes:
        nodes.add(HEAD, cpus=3)
        nodes.add(OTHER, cpus=1)
        yield nodes


def on(nodes):
    return f"cluster.address={nodes.address}"


def hosts_by_worker(run):
    started = " ".join(run.events("workers")).replace("Started ", "")
    return dict(re.findall(r"(\w[\w ]*) \(pid \d+ on ([\d.]+)\)", started))


def workers_left(nodes):
    """Found by their environment, so that orphans count too."""
    commands = []
    for process in psutil.process_iter(["cmdline", "environ"]):
        environment = process.info["environ"] or {}
        command = " ".join(process.info["cmdline"] or ())
        if environment.get("RAY_TMPDIR") == nodes.environment["RAY_TMPDIR"] and "fork_server" in command:
            commands.append(command)
    return commands


def test_a_cluster_that_is_too_small_is_refused_with_the_counts(nodes, tmp_path):
    arguments = ("train", write_recipe(tmp_path), on(nodes), *SHARDED)
    refusal = freewheel(*arguments, "engine.workers=3", status=2, env=nodes.environment).stderr
    assert "too small. The run needs 5 CPUs and 0 GPUs" in refusal
    assert "has 4 CPUs and 0 GPUs on 2 nodes" in refusal
    with_gpus = ("cluster.gpus=4", "trainer.devices=[]", "engine.devices=[]")
    refusal = freewheel(*arguments, *with_gpus, status=2, env=nodes.environment).stderr
    assert "needs 4 CPUs and 4 GPUs" in refusal
    assert not (tmp_path / "run").exists()


def test_workers_that_start_at_once_are_spread_over_their_bundles(nodes, monkeypatch):
    for name, value in nodes.environment.items():
        monkeypatch.setenv(name, value)

    async def main():
        bundles = [ResourceBundle(str(number)) for number in range(4)]
        empty_service = ServiceType("freewheel.runtime.service:Service")
        async with (
            join_cluster(ClusterSettings(address=nodes.address)) as cluster,
            RayRuntime.open(cluster, {}, Setup(), bundles) as runtime,
        ):
            workers = await asyncio.gather(*(runtime.start("worker", empty_service()) for _ in range(4)))
            await asyncio.gather(*(worker.ping() for worker in workers))
            return sorted(worker.host for worker in workers)

    assert asyncio.run(main()) == [HEAD] * 3 + [OTHER]


def test_an_address_that_is_no_running_cluster_is_refused(nodes, tmp_path):
    arguments = ("train", write_recipe(tmp_path), "cluster.address=auto")
    with reserved_port(HEAD) as port:
        for address in ("local", f"{HEAD}:{port}"):
            refusal = freewheel(*arguments, status=2, env=nodes.environment | {"RAY_ADDRESS": address}).stderr
            assert f"no Ray cluster can be joined at {address}" in refusal


def test_a_folder_that_the_nodes_do_not_share_is_refused(nodes, private, tmp_path):
    arguments = ("train", write_recipe(tmp_path), on(nodes), f"run.dir={private / 'run'}")
    refusal = freewheel(*arguments, status=2, env=nodes.environment).stderr
    assert f"run.dir: {private / 'run'} can't be seen from 127.0.0." in refusal


def test_an_environment_reaches_the_nodes_and_a_run_there_survives_and_resumes(nodes, private, tmp_path):
    (private / "helpers").mkdir()
    (private / "helpers" / "letters.py").write_text(
        "def share(text):\n    return sum(map(str.isalpha, text)) / 8\n"
    )
    (private / "helpers" / "__init__.py").write_text("WHOLE = 1.0\n")
    (private / "own.py").write_text(
        "import os\nimport freewheel as fw\nif True:\n    import helpers.letters\n\n"
        "class Own(fw.Env):\n"
        "    @classmethod\n"
        "    def tasks(cls, split, options):\n"
        "        return [{'question': f'{split} {number}'} for number in range(8)]\n"
        "    def reset(self, task):\n"
        "        self.info |= {'has_file': os.path.exists(__file__), 'pid': os.getpid()}\n"
        "        self.info |= {name: os.environ.get(name) for name in ('WANTED', 'SECRET')}\n"
        "        return task['question']\n"
        "    def reward(self, episode):\n"
        "        return helpers.letters.share(episode.final_text) * helpers.WHOLE\n"
    )
    recipe = write_recipe(
        tmp_path,
        source={"env": f"{private / 'own.py'}:Own"},
        run={"steps": 10_000},
        tools={"workers": 1},
        eval=[{"max_tasks": 2, "every": 1000}],
        cluster={"address": nodes.address, "variables": ["WANTED"]},
    )
    run = RunFiles(tmp_path / "run")
    environment = nodes.environment | {"WANTED": "yes", "SECRET": "no"}

    with in_background(recipe, *SHARDED, "engine.workers=1", env=environment) as controller:
        after_more_steps(run, controller)
        info = run.episodes(state="trained", last=1)[0]["info"]
        assert (info["has_file"], info["WANTED"], info["SECRET"]) == (False, "yes", None)
        psutil.Process(info["pid"]).kill()
        after_more_steps(run, controller)
        psutil.Process(run.pids("trainer 1")[-1]).kill()
        after_more_steps(run, controller)
        psutil.Process(run.pids("engine")[-1]).parent().parent().kill()  # its actor
        eventually(lambda: len(run.pids("engine")) > 1)
        after_more_steps(run, controller)
        controller.send_signal(signal.SIGTERM)
        assert controller.wait() == 1 and run.summary["status"] == "stopped"
    assert {row["worker"] for row in run.event_rows("restart")} == {"worker of toy", "trainer", "engine"}
    with in_background(run.path, "trainer.workers=1", command="resume", env=environment) as controller:
        after_more_steps(run, controller)
    eventually(lambda: not workers_left(nodes))
    freewheel("resume", run.path, "trainer.workers=2", f"run.steps={len(run.steps) + 3}", env=environment)
    run.assert_each_step_was_done_once()
    assert run.events("replayed") and run.evaluations[-1]["step"] == run.summary["steps"]
    assert run.worst_mismatch < 1e-6 and not workers_left(nodes)
    scores = json.loads(freewheel("eval", run.path, "--json", env=environment, cwd=tmp_path).stdout)
    assert scores["val"]["reward"] == pytest.approx(run.evaluations[-1]["eval/val/reward"])


def test_a_rollout_workers_episodes_do_not_time_out_while_it_is_paused(nodes, tmp_path):
    episode_timeout = 20
    recipe = write_recipe(
        tmp_path,
        "Gated",
        {"options": {"gate": str(tmp_path / "gate")}},
        run={"steps": 2},
        rollout={"workers": 1, "episode_timeout": episode_timeout},
        engine={"workers": 0},
        trainer={"threads": 1},
        schedule={"mode": "sync"},
        tools={"workers": 0},
        check={"enabled": False},
    )
    run = RunFiles(tmp_path / "run")
    with in_background(recipe, on(nodes), env=nodes.environment) as controller:
        eventually(lambda: (tmp_path / "gate.reached").exists() or controller.poll() is not None)
        worker = psutil.Process(run.pids("rollout worker")[-1])
        controller.send_signal(signal.SIGSTOP)  # so that the lease runs out
        eventually(lambda: worker.status() == psutil.STATUS_STOPPED)
        time.sleep(episode_timeout)
        (tmp_path / "gate").touch()
        controller.send_signal(signal.SIGCONT)
        assert controller.wait() == 0, controller.stderr.read()
    run.assert_each_step_was_done_once()
    assert [episode["error"] for episode in run.episodes() if episode["error"]] == []
    assert not run.events("restart")


def test_with_rollout_workers_a_lost_actor_is_replaced_without_waiting_for_the_time_out(nodes, tmp_path):
    recipe = write_recipe(
        tmp_path,
        run={"steps": 10_000},
        rollout={"workers": 1},
        engine={"workers": 1, "threads": 1},
        trainer={"threads": 1},
        tools={"workers": 0},
        check={"enabled": False},
        cluster={"address": nodes.address, "timeout": 3600},
    )
    run = RunFiles(tmp_path / "run")
    with in_background(recipe, env=nodes.environment) as controller:
        for name in ("rollout worker", "engine", "trainer"):
            after_more_steps(run, controller)
            actor = psutil.Process(run.pids(name)[-1]).parent().parent()
            ports = {link.laddr.port for link in actor.net_connections() if link.status == psutil.CONN_LISTEN}
            links = psutil.Process(controller.pid).net_connections()
            assert len(ports & {link.raddr.port for link in links if link.raddr}) == 2  # one is Ray's
            actor.kill()
            eventually(lambda name=name: len(run.pids(name)) > 1, PATIENCE)
        after_more_steps(run, controller)
        controller.send_signal(signal.SIGTERM)
        assert controller.wait() == 1 and run.summary["status"] == "stopped"
    assert {row["worker"] for row in run.event_rows("restart")} == {"rollout worker", "engine", "trainer"}
    run.assert_no_episode_was_trained_twice()
    eventually(lambda: not workers_left(nodes))


def test_the_vault_is_learned_although_a_node_with_an_engine_is_lost(nodes, tmp_path):
    shared = ["vault-grpo", "run.steps=40"]
    freewheel("train", *shared, f"run.dir={tmp_path / 'here'}")
    here = RunFiles(tmp_path / "here")
    run = RunFiles(tmp_path / "run")
    with in_background(
        *shared, f"run.dir={run.path}", on(nodes), *SHARDED, env=nodes.environment
    ) as controller:
        eventually(lambda: len(run.steps) >= 5 or controller.poll() is not None, PATIENCE)
        (lost,) = (name for name, host in hosts_by_worker(run).items() if host == OTHER)
        nodes.kill(OTHER)
        eventually(lambda: len(run.steps) >= 10, PATIENCE)
        assert [row["worker"] for row in run.event_rows("restart")] == [lost] and len(run.pids(lost)) == 1
        nodes.add(OTHER, cpus=1)
        assert controller.wait() == 0, controller.stderr.read()
    run.assert_each_step_was_done_once()
    assert lost.startswith("engine") and len(run.pids(lost)) == 2 and lost in run.summary["costs"]
    assert run.worst_mismatch < 1e-6
    curves = []
    rewards = []
    for files in (here, run):
        curves.append([row["eval/val/reward"] for row in files.evaluations])
        rewards.append(fmean(row["train/reward"] for row in files.steps))
    print(f"Validation here {curves[0]} and on the cluster {curves[1]}. Mean training reward: {rewards}.")
    assert curves[0][0] == curves[1][0] < 0.7 and min(curves[0][-1], curves[1][-1]) >= 0.95
    assert rewards[1] == pytest.approx(rewards[0], abs=0.08)
