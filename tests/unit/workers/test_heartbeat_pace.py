import asyncio
from types import SimpleNamespace

import pytest

from freewheel.workers.watcher import WorkerWatcher


@pytest.mark.parametrize(
    ("workers", "timeout", "stall", "seconds"),
    [(3, 60, 900, 0.5), (448, 60, 900, 7), (4096, 60, 900, 10), (4096, 60, 12, 2), (4096, 2, 900, 0.5)],
)
def test_many_workers_send_fewer_heartbeats_but_several_in_any_time_out(workers, timeout, stall, seconds):
    paces = []

    async def main():
        worker = SimpleNamespace(pace_heartbeats=paces.append, death=asyncio.Future())
        worker.wait_for_silence = worker.wait_for_stall = asyncio.sleep
        WorkerWatcher(stall).watch(worker, timeout, workers)

    asyncio.run(main())
    assert paces == [seconds]
