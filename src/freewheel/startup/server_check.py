"""Before the first weight sync, compares each inference server's versions with what the run needs."""

import importlib.metadata
from collections.abc import Iterator
from contextlib import suppress
from typing import cast

from freewheel.config.sections.workers import EngineSettings
from freewheel.engines.servers import SERVER_APIS
from freewheel.engines.servers.api import ServerVersions, release_of
from freewheel.runtime.worker import Client, WorkerDied
from freewheel.startup.run_context import RunContext
from freewheel.store.journal import Journal
from freewheel.workers.api import ServerEngineApi
from freewheel.workers.supervised import SupervisedWorkers


async def check_servers(context: RunContext, workers: SupervisedWorkers, journal: Journal) -> None:
    """Names an untested server, and switches to syncing by disk if a broadcast can't be expected to work."""
    settings = context.recipe.engine
    if not settings.is_server:
        return
    found = await server_versions(workers)
    for message in untested_versions(settings, found):
        journal.event("untested_server", message)
    if context.manager.known_placement.to_engines != "broadcast":
        return
    obstacle = broadcast_obstacle(settings, found, importlib.metadata.version("torch"))
    if obstacle:
        journal.event("sync_by_disk", obstacle)
        workers.publisher.sync_by_disk()


async def server_versions(workers: SupervisedWorkers) -> set[ServerVersions]:
    found = set()
    for supervisor in workers.engines:
        server = cast(Client[ServerEngineApi], supervisor.worker)
        with suppress(WorkerDied):  # its supervisor reports that
            found.add(await server.call(ServerEngineApi.versions))
    return found


def untested_versions(settings: EngineSettings, found: set[ServerVersions]) -> Iterator[str]:
    api = SERVER_APIS[settings.kind]
    for version in sorted({versions.server for versions in found}):
        if release_of(version) != api.tested_release:
            yield (
                f"An engine runs {api.title} {version}, but Freewheel is written for {api.tested_release}. "
                "If its requests or weight syncs fail, install that release."
            )


def broadcast_obstacle(settings: EngineSettings, found: set[ServerVersions], own_torch: str) -> str | None:
    """NCCL refuses a peer of another version, and each release of torch brings its own.

    Whoever asks for a broadcast by name may have matched the two in another way.
    """
    if settings.weights != "auto":
        return None
    own_release = release_of(own_torch)
    for versions in found:
        if versions.torch is None or release_of(versions.torch) != own_release:
            theirs = f"torch {release_of(versions.torch)}" if versions.torch else "an unknown torch"
            return (
                f"Weights go to the engines by disk, which is slower than a broadcast. The trainer has torch "
                f"{own_release} and {SERVER_APIS[settings.kind].title} has {theirs}, so their NCCL versions "
                "may differ. Install the same release in both environments, or set "
                'engine.weights = "broadcast" if you have matched NCCL yourself.'
            )
    return None
