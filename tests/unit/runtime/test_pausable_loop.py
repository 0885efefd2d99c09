"""A pause of a worker's process must not use up its time-outs."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from freewheel.runtime import ticks
from freewheel.runtime.ticks import PausableLoop


@pytest.mark.parametrize("skips_pauses", [False, True])
def test_a_pause_sets_off_a_timer_unless_the_loop_skips_pauses(monkeypatch, skips_pauses):
    pauses = []
    monkeypatch.setattr(ticks, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + sum(pauses)))

    async def has_fired():
        loop = asyncio.get_running_loop()
        if skips_pauses:
            loop.skip_pauses()
        fired = asyncio.Event()
        loop.call_later(600, fired.set)
        pauses.append(1000)
        await asyncio.sleep(0.01)
        return fired.is_set()

    with asyncio.Runner(loop_factory=PausableLoop) as runner:
        assert runner.run(has_fired()) != skips_pauses
