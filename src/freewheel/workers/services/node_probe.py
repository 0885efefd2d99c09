"""What a rehearsal runs on each node, to see that node as a worker would."""

import asyncio
import os
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from freewheel.network import Address, listen
from freewheel.runtime.service import Service
from freewheel.workers.api import NODE_PROBE, NodeProbeApi

PACKAGES = ("torch", "transformers", "safetensors", "peft")
"""They decide how weights are named, stored and sent. Each release of torch brings its own NCCL."""
CONNECT_SECONDS = 10.0


@NODE_PROBE.implementation
class NodeProbeService(Service, NodeProbeApi):
    """Its listener ends with it."""

    async def versions(self) -> dict[str, str]:
        versions = {"Python": ".".join(platform.python_version_tuple()[:2])} | dict.fromkeys(PACKAGES, "")
        for name in PACKAGES:
            with suppress(metadata.PackageNotFoundError):
                versions[name] = metadata.version(name)
        return versions

    async def write(self, file: Path) -> OSError | None:
        try:
            with file.open("w") as opened:
                print(platform.node(), file=opened, flush=True)
                os.fsync(opened.fileno())
        except OSError as error:
            return error
        return None

    async def listen(self, host: str) -> int:
        listener = listen(host)
        self._server = await asyncio.start_server(lambda _, writer: writer.close(), sock=listener)
        return int(listener.getsockname()[1])

    async def connect(self, peers: list[Address]) -> list[str]:
        failures = await asyncio.gather(*map(_why_unreachable, peers))
        return list(filter(None, failures))


async def _why_unreachable(address: Address) -> str | None:
    host, port = address
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(host, port), CONNECT_SECONDS)
    except OSError as error:
        return f"{host}:{port} ({os.strerror(error.errno) if error.errno else 'no answer'})"
    writer.close()
    return None
