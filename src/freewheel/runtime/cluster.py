"""Joins a Ray cluster that the user has started, and reserves seats in it. It never starts one."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from freewheel.config.sections.cluster import ClusterSettings
from freewheel.errors import InputError
from freewheel.extras import need
from freewheel.runtime.protocol import ResourceBundle

CONNECT_SECONDS = 5.0
PLACING_SECONDS = 15.0
"""How long a cluster that is large enough gets to find room, as when an earlier run is still leaving."""
DRIVER_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it would take SIGTERM, which has to checkpoint
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a call after leaving would start a cluster
}


class Cluster:
    def __init__(self, ray: Any, settings: ClusterSettings) -> None:
        self.ray, self.patience = ray, max(settings.wait, PLACING_SECONDS)
        self._may_grow = settings.wait > 0
        self._reserved: list[ResourceBundle] = []

    @property
    def nodes(self) -> list[tuple[int, int]]:
        """The cores and GPUs of each one that can take work."""
        found = (node["Resources"] for node in self.ray.nodes() if node["Alive"])
        sizes = [(int(each.get("CPU", 0)), int(each.get("GPU", 0))) for each in found]
        return [size for size in sizes if size[0]]

    @asynccontextmanager
    async def reserve(self, bundles: Sequence[ResourceBundle]) -> AsyncIterator[dict[str, tuple[Any, int]]]:
        """For each seat its placement group and bundle. One that may be lost alone has its own group."""
        wanted, nodes = [*self._reserved, *bundles], self.nodes
        have, needed = _total(nodes), _total([(bundle.cpus, bundle.gpus) for bundle in wanted])
        fits = all(
            any(cpus >= bundle.cpus and gpus >= bundle.gpus for cpus, gpus in nodes) for bundle in bundles
        )
        if not self._may_grow and not (fits and needed[0] <= have[0] and needed[1] <= have[1]):
            raise self._shortage("is too small", wanted)
        packed = [bundle for bundle in bundles if bundle.packed]
        # The largest first, or small ones would leave no node with room for them.
        alone = sorted(
            (bundle for bundle in bundles if not bundle.packed),
            key=lambda bundle: (-bundle.gpus, -bundle.cpus),
        )
        groups, places = [], dict[str, tuple[Any, int]]()
        try:
            async with asyncio.timeout(self.patience):
                for members in filter(None, [packed, *([bundle] for bundle in alone)]):
                    amounts = [
                        {"CPU": bundle.cpus} | ({"GPU": bundle.gpus} if bundle.gpus else {})
                        for bundle in members
                    ]
                    groups.append(group := self.ray.util.placement_group(amounts, strategy="PACK"))
                    places |= {bundle.name: (group, index) for index, bundle in enumerate(members)}
                for group in groups:
                    while not await asyncio.to_thread(group.wait, 1):
                        pass
        except BaseException as error:
            self._release(groups)
            if isinstance(error, TimeoutError):
                raise self._shortage(f"found no room within {self.patience:g} s", wanted) from None
            raise
        self._reserved += bundles
        try:
            yield places
        finally:
            self._reserved = [bundle for bundle in self._reserved if bundle not in bundles]
            self._release(groups)

    def _release(self, groups: list[Any]) -> None:
        for group in groups:
            self.ray.util.remove_placement_group(group)

    def _shortage(self, problem: str, bundles: Sequence[ResourceBundle]) -> InputError:
        nodes = self.nodes
        (cpus, gpus), needed = _total(nodes), _total([(bundle.cpus, bundle.gpus) for bundle in bundles])
        largest = max(bundles, key=lambda bundle: (bundle.gpus, bundle.cpus))
        return InputError(
            f"The cluster {problem}. The run needs {needed[0]} CPUs and {needed[1]} GPUs, of which the "
            f"{largest.name} needs {largest.cpus} and {largest.gpus} on one node. "
            f"The cluster has {cpus} CPUs and {gpus} GPUs on {len(nodes)} nodes, "
            "and other jobs may hold some. Lower trainer.workers, engine.workers, "
            "tools.workers or cluster.gpus, or set cluster.wait if it will grow."
        )


@asynccontextmanager
async def join_cluster(settings: ClusterSettings) -> AsyncIterator[Cluster]:
    os.environ.update(DRIVER_ENVIRONMENT)
    ray = need("ray", "ray", "cluster.address")
    if ray.is_initialized():  # by the program that called us, which is then the one to leave
        yield Cluster(ray, settings)
        return
    advice = "Start one with `ray start`, and run Freewheel on one of its nodes."
    address = settings.address
    if address == "auto":  # as Ray would find it, but checked: from "local" it would start a cluster
        address = os.environ.get("RAY_ADDRESS") or ray._private.utils.read_ray_address() or address
    try:
        if address != "auto":  # Ray itself would keep trying for minutes
            host, _, port = address.rpartition(":")
            if not port.isdecimal() or "/" in host:
                raise ValueError("it is no host:port")
            opening = asyncio.open_connection(host.strip("[]"), int(port))
            (await asyncio.wait_for(opening, CONNECT_SECONDS))[1].close()
        # On the main thread it would install signal handlers of its own.
        await asyncio.to_thread(ray.init, address, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        reason = (str(error) or "no answer").splitlines()[0].split(". ")[0]
        raise InputError(
            f"cluster.address: no Ray cluster can be joined at {address} ({reason}). {advice}"
        ) from None
    try:
        yield Cluster(ray, settings)
    finally:
        ray.shutdown()


def _total(sizes: Sequence[tuple[int, int]]) -> tuple[int, int]:
    return sum(cpus for cpus, _ in sizes), sum(gpus for _, gpus in sizes)
