"""Rehearsals on two Ray nodes, of which the second has the faults. `make test-cluster` isolates them."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from support.ray_nodes import HEAD, Nodes
from support.rehearsals import Rehearsal, only_failure, with_status
from support.runs import Traps
from support.waiting import eventually

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1800)]
OTHER = "127.0.0.3"
PORT_RANGE = Path("/proc/sys/net/ipv4/ip_local_port_range")


class Cluster:
    """A core on each node, so one has the trainer and the other the engine."""

    def __init__(self, folder, nodes):
        self.nodes = nodes
        self.hidden = folder / "hidden"
        self.read_only = folder / "read-only"
        self.packages = folder / "packages"
        """The second node imports from here first."""
        for made in (self.hidden, self.read_only, self.packages):
            made.mkdir()
        self.traps = Traps(folder)
        nodes.environment |= {name: self.traps.environment[name] for name in ("TRAPS", "PYTHONPATH")}
        self.environment = dict(nodes.environment)
        nodes.add(HEAD, cpus=1)
        nodes.environment["PYTHONPATH"] += f":{self.packages}"
        nodes.add(OTHER, cpus=1)

    def rehearse(self, tmp_path, model, *overrides):
        links = Rehearsal(tmp_path, model).run(
            *overrides,
            environment=self.environment,
            cluster={"address": self.nodes.address},
            tools={"workers": 0},
            schedule={"mode": "async"},
        )
        eventually(
            lambda: not any("fork_server" in " ".join(left.cmdline()) for left in self.traps.processes())
        )
        return links


@pytest.fixture(scope="module")
def cluster(private_cache, tmp_path_factory):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run these with `make test-cluster`"
    folder = tmp_path_factory.mktemp("cluster")
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as short,
        closing(Nodes(Path(short), folder / "hidden")) as nodes,
    ):
        yield Cluster(folder, nodes)


@contextmanager
def firewall(host):
    """The ports that the system chooses from now on can't be reached on `host`. Ray's own stay open."""
    usual_range = PORT_RANGE.read_text()
    rule = ["pref", "10", "to", host, "dport", "61000-63000", "prohibit"]
    # The rule for local addresses comes first, unless it is moved.
    for change in (["add", "pref", "20", "lookup", "local"], ["del", "pref", "0"], ["add", *rule]):
        subprocess.run(["ip", "rule", *change], check=True)
    PORT_RANGE.write_text("61000 63000")
    try:
        yield
    finally:
        PORT_RANGE.write_text(usual_range)
        for change in (["del", *rule], ["add", "pref", "0", "lookup", "local"], ["del", "pref", "20"]):
            subprocess.run(["ip", "rule", *change], check=True)


def test_a_run_folder_on_the_controllers_own_disk_is_found(cluster, tmp_path, model):
    links = cluster.rehearse(tmp_path, model, f"run.dir={cluster.hidden / 'run'}")
    assert f"run.dir: {cluster.hidden / 'run'} can't be seen from" in only_failure(links, "start")
    assert not list(cluster.hidden.iterdir())


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may change the node's mounts and routes")
def test_three_faults_of_one_node_are_found_in_one_rehearsal(cluster, tmp_path, model):
    on_node = ["nsenter", "--mount", "--target", str(cluster.nodes.processes(OTHER)[1].pid)]
    subprocess.run([*on_node, "mount", "-o", "bind,ro", cluster.read_only, cluster.read_only], check=True)
    release = cluster.packages / "safetensors-99.0.dist-info"
    release.mkdir()
    (release / "METADATA").write_text("Name: safetensors\nVersion: 99.0\n")
    try:
        with firewall(OTHER):
            links = cluster.rehearse(tmp_path, model, f"run.dir={cluster.read_only / 'run'}")
    finally:
        shutil.rmtree(release)
    assert with_status(links, "failed") == ["versions", "shared folder", "ports"]
    assert (
        "differ in safetensors" in links["versions"]["seen"]
        and f"99.0 on {OTHER}" in links["versions"]["seen"]
    )
    assert f"The node {OTHER} can't write" in links["shared folder"]["seen"]
    assert f"The node {HEAD} can't connect to {OTHER}:6" in links["ports"]["seen"]
    assert not list(cluster.read_only.iterdir())


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may change the node's routes")
def test_a_firewall_is_found_at_the_start_if_there_are_rollout_workers(cluster, tmp_path, model):
    with firewall(OTHER):
        links = cluster.rehearse(tmp_path, model, "rollout.workers=1")
    failure = only_failure(links, "start")
    assert f"of {OTHER} can't be reached" in failure and "rollout.workers = 0" in failure


def test_an_engine_that_ignores_weights_is_found(cluster, tmp_path, model):
    cluster.traps.arm("unread-weights")
    try:
        links = cluster.rehearse(tmp_path, model, "engine.weights=disk")
    finally:
        (cluster.traps.folder / "unread-weights.armed").unlink()
    assert "24 of its 24 tensors are not the trainer's" in only_failure(links, "changed weights")


def test_a_healthy_cluster_passes(cluster, tmp_path, model):
    """It and the next come last, since they add nodes."""
    cluster.nodes.add("127.0.0.4", cpus=1)
    links = cluster.rehearse(tmp_path, model, "rollout.workers=1")
    assert list(links) == with_status(links, "ok") and {"rollout workers", "checkpoint"} < set(links)
    assert links["ports"]["seen"] == "connections made: 4"
    assert "synced by broadcast" in links["changed weights"]["seen"]


def test_a_healthy_cluster_passes_with_a_mesh_a_teacher_and_adapters(cluster, tmp_path, model):
    cluster.nodes.add("127.0.0.5", cpus=3)
    mesh = ["trainer.workers=2", "trainer.context_parallel=2"]
    distilling = ["algorithm.name=distill", f"algorithm.teacher={model}", "lora.rank=4"]
    links = cluster.rehearse(tmp_path, model, *mesh, *distilling, "rollout.workers=1")
    assert list(links) == with_status(links, "ok")
    assert {"collectives: context", "rollout workers", "checkpoint"} < set(links)
