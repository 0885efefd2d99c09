"""Joins a Ray cluster that the user has started, and reserves resources in it. It never starts one."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from freewheel.config.sections.cluster import ClusterSettings
from freewheel.errors import InputError
from freewheel.extras import import_extra
from freewheel.runtime.protocol import ResourceBundle

CONNECT_SECONDS = 5.0
PLACING_SECONDS = 15.0
"""How long a cluster that is large enough gets to find room, as when an earlier run is still leaving."""
DRIVER_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it would take SIGTERM, which has to checkpoint
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a call after leaving would start a cluster
}


class Resources(NamedTuple):
    """What a node has, or what some bundles need."""

    cpus: int
    gpus: int

    def can_hold(self, needed: "Resources | ResourceBundle") -> bool:
        return self.cpus >= needed.cpus and self.gpus >= needed.gpus


class Reservation(NamedTuple):
    """Where Ray keeps a bundle: a placement group, and the bundle's index in it."""

    group: Any
    bundle_index: int


class Cluster:
    """A joined cluster. It remembers what the run has reserved, to explain a shortage in full."""

    def __init__(self, ray: Any, settings: ClusterSettings, ports_are_open: bool) -> None:
        self.ray = ray
        is_encrypted = os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true")
        self.connects_directly = ports_are_open and not is_encrypted
        """Whether workers' messages may bypass Ray's calls. They hold secrets, so never Ray's encryption."""
        self.placement_timeout = max(settings.wait, PLACING_SECONDS)
        self.node_timeout = settings.timeout
        self._may_grow = settings.wait > 0
        self._reserved: list[ResourceBundle] = []

    @property
    def nodes(self) -> list[Resources]:
        """The resources of the nodes that can take work."""
        offered = [node["Resources"] for node in self.ray.nodes() if node["Alive"]]
        nodes = [Resources(int(amounts.get("CPU", 0)), int(amounts.get("GPU", 0))) for amounts in offered]
        return [node for node in nodes if node.cpus]

    @asynccontextmanager
    async def reserve(self, bundles: Sequence[ResourceBundle]) -> AsyncIterator[dict[str, Reservation]]:
        """Gives each bundle's reservation, by its name."""
        wanted = [*self._reserved, *bundles]
        if not self._may_grow and not self._is_large_enough(bundles):
            raise self._shortage("is too small", wanted)
        groups = []
        reservations = {}
        try:
            async with asyncio.timeout(self.placement_timeout):
                for members in _placement_groups(bundles):
                    group = self.ray.util.placement_group(list(map(_amounts, members)), strategy="PACK")
                    groups.append(group)
                    for index, bundle in enumerate(members):
                        reservations[bundle.name] = Reservation(group, index)
                for group in groups:
                    while not await asyncio.to_thread(group.wait, 1):
                        pass
        except BaseException as error:
            self._release(groups)
            if isinstance(error, TimeoutError):
                raise self._shortage(f"found no room within {self.placement_timeout:g} s", wanted) from None
            raise
        self._reserved += bundles
        try:
            yield reservations
        finally:
            self._reserved = [bundle for bundle in self._reserved if bundle not in bundles]
            self._release(groups)

    def _is_large_enough(self, bundles: Sequence[ResourceBundle]) -> bool:
        nodes = self.nodes
        for bundle in bundles:
            if not any(node.can_hold(bundle) for node in nodes):
                return False
        return _total(nodes).can_hold(_total([*self._reserved, *bundles]))

    def _release(self, groups: list[Any]) -> None:
        for group in groups:
            self.ray.util.remove_placement_group(group)

    def _shortage(self, problem: str, bundles: Sequence[ResourceBundle]) -> InputError:
        nodes = self.nodes
        offered = _total(nodes)
        needed = _total(bundles)
        largest = max(bundles, key=lambda bundle: (bundle.gpus, bundle.cpus))
        return InputError(
            f"The cluster {problem}. The run needs {needed.cpus} CPUs and {needed.gpus} GPUs, of which the "
            f"{largest.name} needs {largest.cpus} and {largest.gpus} on one node. "
            f"The cluster has {offered.cpus} CPUs and {offered.gpus} GPUs on {len(nodes)} nodes, "
            "and other jobs may hold some. Lower trainer.workers, engine.workers, "
            "tools.workers or cluster.gpus, or set cluster.wait if it will grow."
        )


@asynccontextmanager
async def join_cluster(settings: ClusterSettings, *, ports_are_open: bool = False) -> AsyncIterator[Cluster]:
    """`ports_are_open` says that the run needs the nodes to reach each other on any port."""
    os.environ.update(DRIVER_ENVIRONMENT)
    ray = import_extra("ray", "ray", "cluster.address")
    if ray.is_initialized():  # by the program that called us, which is then the one to leave
        yield Cluster(ray, settings, ports_are_open)
        return
    address = settings.address
    if address == "auto":  # as Ray would find it, but checked: from "local" it would start a cluster
        address = os.environ.get("RAY_ADDRESS") or ray._private.utils.read_ray_address() or address
    try:
        if address != "auto":
            await _check_reachable(address)
        # On the main thread it would install signal handlers of its own.
        await asyncio.to_thread(ray.init, address, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        reason = (str(error) or "no answer").splitlines()[0].split(". ")[0]
        raise InputError(
            f"cluster.address: no Ray cluster can be joined at {address} ({reason}). "
            "Start one with `ray start`, and run Freewheel on one of its nodes."
        ) from None
    try:
        yield Cluster(ray, settings, ports_are_open)
    finally:
        ray.shutdown()


async def _check_reachable(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    if not port.isdecimal() or "/" in host:
        raise ValueError("it is no host:port")
    connecting = asyncio.open_connection(host.strip("[]"), int(port))
    _, writer = await asyncio.wait_for(connecting, CONNECT_SECONDS)
    writer.close()


def _placement_groups(bundles: Sequence[ResourceBundle]) -> list[list[ResourceBundle]]:
    """The packed bundles share a group. Any other may be lost alone, and so has its own."""
    packed = [bundle for bundle in bundles if bundle.packed]
    others = [bundle for bundle in bundles if not bundle.packed]
    # The largest first, or small ones would leave no node with room for them.
    others.sort(key=lambda bundle: (-bundle.gpus, -bundle.cpus))
    groups = [packed] if packed else []
    return groups + [[bundle] for bundle in others]


def _amounts(bundle: ResourceBundle) -> dict[str, int]:
    if bundle.gpus:
        return {"CPU": bundle.cpus, "GPU": bundle.gpus}
    return {"CPU": bundle.cpus}


def _total(parts: Sequence[Resources | ResourceBundle]) -> Resources:
    return Resources(sum(part.cpus for part in parts), sum(part.gpus for part in parts))
