"""How long a rollout worker tries to reach an engine."""

import asyncio
from types import SimpleNamespace

import pytest

from freewheel.engines.protocol import EngineLost
from freewheel.errors import RunError
from freewheel.playing.api import EngineAddress
from freewheel.playing.worker import engines


def test_only_failures_that_follow_each_other_use_up_its_patience(monkeypatch):
    async def refuse(*_):
        raise ConnectionRefusedError

    async def try_at(seconds):
        monkeypatch.setattr(engines, "time", SimpleNamespace(monotonic=lambda: seconds))
        await link.generate(None)

    async def main():
        for seconds in (1, 3600, 3625, 3650):
            with pytest.raises(EngineLost):
                await try_at(seconds)
        with pytest.raises(RunError, match="can't reach the engine"):
            await try_at(3675)

    monkeypatch.setattr(engines, "connect_to_peer", refuse)
    monkeypatch.setattr(engines, "RETRY_SECONDS", 0)
    link = engines.EngineLink(EngineAddress(0, "engine", ("127.0.0.1", 0)), b"", patience=60)
    asyncio.run(main())
