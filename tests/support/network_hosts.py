"""Hosts that are namespaces of this machine, on a bridge that has no way out.

The bridge is in a network namespace of its own, so the machine's real network is never touched. A host has
its own address, name, processes and shared memory. All of them see the same files, whatever their links do.
"""

import json
import os
import subprocess
from contextlib import suppress

import psutil

SUBNET = "192.0.2"  # reserved for examples
INTERFACE = "eth0"
NEW_NAMESPACES = ["--net", "--uts", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]
SAME_NAMESPACES = ["--net", "--uts", "--ipc", "--pid", "--mount"]


class Namespaces:
    """Process 1 waits for the end of a pipe from this process, so that nothing in them outlives the test."""

    def __init__(self, prefix, flags=()):
        command = [*prefix, "unshare", *flags, *NEW_NAMESPACES, "sh", "-c", "echo; cat; :"]
        self._holder = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline(), f"{command} failed"
        self._init = next(child for child in self._holder.children(recursive=True) if child.name() == "sh")
        self.prefix = ["nsenter", f"--target={self._init.pid}", *SAME_NAMESPACES, f"--wdns={os.getcwd()}"]
        """What to put before a command to run it there."""
        if os.getuid():
            self.prefix += ["--user", "--preserve-credentials"]

    def run(self, *command, **options):
        done = subprocess.run([*self.prefix, *map(str, command)], capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def processes(self):
        own = os.readlink(f"/proc/{self._init.pid}/ns/pid")
        found = []
        for process in psutil.process_iter():
            with suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/ns/pid") == own:
                    found.append(process)
        return found

    def pid_of(self, inner):
        """The id that process 1 of `inner` has here."""
        with open(f"/proc/{inner._init.pid}/status") as status:
            return next(line for line in status if line.startswith("NSpid")).split()[-2]

    def close(self):
        """The kernel kills every process in them."""
        self._holder.communicate()


class Network:
    """Its hosts are numbered from 1."""

    def __init__(self, folder, count):
        self.hosts = {}
        self._names = folder / "hosts"
        lines = [f"{address_of(number)} host{number}" for number in range(1, count + 1)]
        self._names.write_text("\n".join(["127.0.0.1 localhost", *lines, ""]))
        self._switch = Namespaces([], ["--map-root-user"] if os.getuid() else [])
        self._switch.run("ip", "link", "add", "bridge0", "up", "type", "bridge")

    def boot(self, number):
        host = Namespaces(self._switch.prefix)
        self.hosts[number] = host
        # A hardware address of its own, so that the others still know it after it has booted again.
        peer = [INTERFACE, "address", f"02:00:00:00:00:{number:02x}", "netns", self._switch.pid_of(host)]
        self._switch.run("ip", "link", "add", f"port{number}", "up", "type", "veth", "peer", "name", *peer)
        self.heal(number)
        host.run("ip", "address", "add", f"{address_of(number)}/24", "dev", INTERFACE)
        host.run("ip", "link", "set", INTERFACE, "up")
        host.run("ip", "link", "set", "lo", "up")
        host.run("hostname", f"host{number}")
        host.run("mount", "--bind", self._names, "/etc/hosts")
        host.run("mount", "-t", "tmpfs", "shm", "/dev/shm")
        routes = json.loads(host.run("ip", "-json", "route"))
        assert [route["dst"] for route in routes] == [f"{SUBNET}.0/24"]
        return host

    def power_off(self, number):
        """Its link goes first, so that no peer is told of a closed connection."""
        self._switch.run("ip", "link", "delete", f"port{number}")
        self.hosts.pop(number).close()

    def cut(self, number):
        """Every packet to or from it is dropped, while its link stays up."""
        self._switch.run("ip", "link", "set", f"port{number}", "nomaster")

    def heal(self, number):
        self._switch.run("ip", "link", "set", f"port{number}", "master", "bridge0")

    def slow_down(self, number, kbit_per_second):
        """In each direction, packets queue for up to half a second, and are dropped after that."""
        limit = ["tbf", "rate", f"{kbit_per_second}kbit", "burst", "4kb", "latency", "500ms"]
        for place, device in self._ends(number):
            place.run("tc", "qdisc", "add", "dev", device, "root", *limit)

    def speed_up(self, number):
        """Returns how often a packet had to wait."""
        waits = 0
        for place, device in self._ends(number):
            (queue,) = json.loads(place.run("tc", "-json", "-stats", "qdisc", "show", "dev", device))
            waits += queue["overlimits"]
            place.run("tc", "qdisc", "delete", "dev", device, "root")
        return waits

    def close(self):
        for host in self.hosts.values():
            host.close()
        self._switch.close()

    def _ends(self, number):
        return [(self._switch, f"port{number}"), (self.hosts[number], INTERFACE)]


def address_of(number):
    return f"{SUBNET}.{number}"


def number_of(address):
    return int(address.rpartition(".")[2])
