import asyncio
import gc
import weakref

import psutil
import pytest

from freewheel.runtime.local import LocalRuntime
from freewheel.runtime.memory import GarbageCollector
from freewheel.runtime.worker import WorkerDied

from support.paths import SUPPORT


@pytest.fixture(autouse=True)
def importable_service(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT), prepend=":")


def test_an_answer_is_not_held_up_by_the_call_that_follows(tmp_path):
    """As when a lent trainer hands its requests back and then steps."""

    async def main():
        async with LocalRuntime() as runtime:
            worker = await runtime.start("holder", "toy_service:Holder")
            held = worker.call("hold")
            worker.tell("hand_back")
            blocked = worker.call("block_until", tmp_path / "gate")
            assert await asyncio.wait_for(held, 60) == "handed back"
            (tmp_path / "gate").touch()
            await blocked

    asyncio.run(main())


def test_workers_die_with_the_process_that_forked_them_and_a_new_one_takes_over():
    async def main():
        async with LocalRuntime() as runtime:
            first = await runtime.start("holder", "toy_service:Holder")
            await first.report()
            psutil.Process(first.pid).parent().kill()
            assert isinstance(await first.death, WorkerDied)
            cancelled = asyncio.create_task(runtime.start("cancelled", "toy_service:Holder"))
            await asyncio.sleep(0)
            cancelled.cancel()
            second = await runtime.start("holder", "toy_service:Holder")
            await second.report()
            assert "serving.py" in (await runtime.stacks())[f"holder (pid {second.pid})"]
        assert not psutil.Process().children(recursive=True)

    asyncio.run(main())


def test_a_crash_fails_every_call_with_its_cause():
    async def main():
        async with LocalRuntime() as runtime:
            worker = await runtime.start("holder", "toy_service:Holder")
            answers = await asyncio.gather(worker.call("hold"), worker.call("crash"), return_exceptions=True)
            assert [str(each) for each in answers] == ["The holder failed. ValueError: no such luck"] * 2
            with pytest.raises(WorkerDied):
                await worker.call("hold")
        assert not psutil.pid_exists(worker.pid)

    asyncio.run(main())


def test_a_sweep_frees_a_cycle_that_has_grown_old():
    class Knot:
        pass

    knot = Knot()
    knot.itself, seen = knot, weakref.ref(knot)
    gc.collect()
    del knot
    gc.collect(1)
    assert seen() is not None
    GarbageCollector().sweep_if_due()
    assert seen() is None
