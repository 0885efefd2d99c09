import asyncio

import pytest

from freewheel.runtime.ticks import wait_until_unchanged


@pytest.mark.parametrize(("seconds", "tick"), [(2, 0.25), (60, 1), (900, 15)])
def test_a_long_time_out_looks_less_often_and_is_never_early(monkeypatch, seconds, tick):
    slept = []

    async def sleep(duration):
        slept.append(duration)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    asyncio.run(wait_until_unchanged(lambda: None, seconds))
    assert set(slept) == {tick}
    assert sum(slept) == seconds + tick
