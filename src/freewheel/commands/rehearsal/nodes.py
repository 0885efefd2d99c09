"""The links between the machines of a layout. None of them loads the model."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import product
from pathlib import Path

from freewheel.commands.rehearsal.links import Link, on_each
from freewheel.errors import RunError, some_names
from freewheel.playing.placement import rollout_worker_names
from freewheel.runtime.worker import Client
from freewheel.startup.run_context import RunContext
from freewheel.workers.api import NODE_PROBE, NodeProbeApi

VERSIONS = Link("versions", "Install the same packages on every node, in the Python that runs Ray.")
SHARED_FOLDER = Link(
    "shared folder", "Put run.dir on storage that every node can write to, and mounts at the same path."
)
PORTS = Link(
    "ports",
    "Workers listen on ports that the system chooses, so let the nodes reach each other on all of them. "
    'With engine.weights = "disk" and rollout.workers = 0, only the trainer\'s nodes have to.',
)


class Nodes:
    """Has a probe on each node that runs a trainer's rank, an engine, an evaluator or a rollout worker."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._manager = context.manager
        self._probes: dict[str, Client[NodeProbeApi]] = {}
        self._pairs: set[tuple[str, str]] = set()
        """The first host of each must be able to connect to the second."""
        self._stops: list[Callable[[], Awaitable[None]]] = []

    @property
    def are_reached(self) -> bool:
        return bool(self._probes)

    async def compare_versions(self) -> str:
        with_models = await self._start_probes()
        by_host = await on_each(
            {host: self._probes[host].call(NodeProbeApi.versions) for host in with_models}
        )
        first = by_host[min(by_host)]
        differences = [_difference(name, by_host) for name in first]
        if any(differences):
            raise RunError("\n".join(filter(None, differences)))
        listed = ", ".join(f"{name} {version}" for name, version in first.items() if version)
        return f"{listed}, on {some_names(sorted(by_host))}"

    async def share_files(self, folder: Path) -> str:
        """Each writes a file, as ranks write their parts of a checkpoint, and must see all the others'."""
        folder.mkdir()

        async def write(number: int, host: str) -> None:
            error = await self._probes[host].call(NodeProbeApi.write, folder / str(number))
            if error:
                raise RunError(f"The node {host} can't write to {folder}: {error.strerror}.")

        await on_each({host: write(number, host) for number, host in enumerate(self._probes)})
        await self._manager.check_shared(folder, "run.dir", is_written=False)
        return "every node wrote a file, and saw the others'"

    async def connect(self) -> str:
        probes = self._probes
        ports = await on_each({host: probe.call(NodeProbeApi.listen, host) for host, probe in probes.items()})

        async def reach_peers(host: str) -> int:
            peers = [(peer, ports[peer]) for peer in sorted(probes) if (host, peer) in self._pairs]
            failures = await probes[host].call(NodeProbeApi.connect, peers)
            if failures:
                raise RunError(f"The node {host} can't connect to {some_names(failures)}.")
            return len(peers)

        counts = await on_each({host: reach_peers(host) for host in probes})
        return f"connections made: {sum(counts.values())}"

    async def close(self) -> None:
        await asyncio.gather(*(stop() for stop in self._stops))

    async def _start_probes(self) -> set[str]:
        """Returns the hosts that hold a model."""
        context = self._context
        placement = await self._manager.placement(context.model.folder)
        places = [*placement.trainers, *placement.engines, *placement.evaluators]
        bundles = list(dict.fromkeys(place.bundle for place in places))
        probes = await asyncio.gather(*map(self._manager.start_probe, bundles))
        self._stops.append(partial(self._manager.stop, *probes))
        hosts = {bundle: probe.host for bundle, probe in zip(bundles, probes, strict=True)}
        trainers = {hosts[place.bundle] for place in placement.trainers}
        engines = {hosts[place.bundle] for place in placement.engines}
        self._pairs.update(product(trainers, trainers))
        if placement.to_engines == "broadcast":
            self._pairs.update(product(trainers, engines), product(engines, trainers))
        if context.rollout_runtime:
            generating = engines | trainers if context.recipe.colocates else engines
            for name in rollout_worker_names(context.recipe):
                probes.append(await context.rollout_runtime.start("probe", NODE_PROBE(), bundle=name))
                self._stops.append(partial(context.rollout_runtime.stop, probes[-1]))
                self._pairs.update((probes[-1].host, host) for host in generating)
        self._probes = {probe.host: probe for probe in probes}
        return set(hosts.values())


def _difference(name: str, by_host: dict[str, dict[str, str]]) -> str | None:
    hosts_by_version: dict[str, list[str]] = {}
    for host, versions in sorted(by_host.items()):
        hosts_by_version.setdefault(versions[name] or "none", []).append(host)
    if len(hosts_by_version) == 1:
        return None
    listed = "; ".join(f"{version} on {some_names(hosts)}" for version, hosts in hosts_by_version.items())
    return f"The nodes differ in {name}: {listed}."
