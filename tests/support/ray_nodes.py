"""A real Ray cluster on loopback. Its nodes are processes that are started, and ended, by their ids."""

import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from freewheel.network import reserved_port

from support.waiting import eventually

RAY = str(Path(sys.executable).with_name("ray"))
HEAD = "127.0.0.2"


def ray_environment(folder, interface):
    """Every Ray that a test starts needs this, and a network that has no route out."""
    # Unless its home holds this file, a head probes cloud metadata addresses, whatever else is off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return os.environ | {
        "HOME": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
        "GLOO_SOCKET_IFNAME": interface,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.urandom(16).hex(),
        "RAY_worker_niceness": "0",
        "RAY_TMPDIR": str(folder),
    }


def ray_start(host, head_address, cpus, gpus=0):
    """The command that runs a node until it is killed."""
    command = [RAY, "start", "--block", f"--node-ip-address={host}", f"--object-store-memory={2**28}"]
    command += [f"--num-cpus={cpus}", f"--num-gpus={gpus}"]
    head, _, port = head_address.partition(":")
    if host == head:
        return [*command, "--head", f"--port={port}", "--include-dashboard=false", "--disable-usage-stats"]
    return [*command, f"--address={head_address}"]


def launch_node(command, environment, log):
    """Returns its process once the node is up."""
    with log.open("w") as output:
        node = psutil.Popen(
            command,
            env=environment | {"PYTHONUNBUFFERED": "1"},
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=log.parent,
        )
    eventually(lambda: "--block" in log.read_text() or node.poll() is not None)
    assert node.poll() is None, log.read_text()
    return node


class Nodes:
    """No node can see `hidden`, as if it were on the controller's own disk."""

    def __init__(self, folder, hidden):
        self._folder = folder
        self._hidden = hidden
        self._nodes = {}
        self.environment = ray_environment(folder, "lo") | {"RAY_health_check_period_ms": "1000"}
        self._reservation = ExitStack()
        self.address = f"{HEAD}:{self._reservation.enter_context(reserved_port(HEAD))}"

    def add(self, host, cpus, gpus=0):
        command = ["bwrap", "--dev-bind", "/", "/", "--tmpfs", self._hidden]
        command += ray_start(host, self.address, cpus, gpus)
        first_port = 20_000 + 1000 * int(host.rpartition(".")[2])  # or the nodes would hand out the same ones
        command += [f"--min-worker-port={first_port}", f"--max-worker-port={first_port + 999}"]
        self._nodes[host] = launch_node(command, self.environment, self._folder / f"{host}.log")

    def processes(self, host):
        return [self._nodes[host], *self._nodes[host].children(recursive=True)]

    def kill(self, host):
        for process in self.processes(host) if self._nodes[host].poll() is None else ():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._nodes.pop(host).wait()

    def close(self):
        for host in list(self._nodes):
            self.kill(host)
        self._reservation.close()
