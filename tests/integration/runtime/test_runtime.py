import asyncio
import os
import signal

import psutil
import pytest

from freewheel.errors import InputError
from freewheel.runtime.local import LocalRuntime
from freewheel.runtime.server import READ_BYTES
from freewheel.runtime.service import Callback
from freewheel.runtime.worker import WorkerDied

from support.paths import SUPPORT
from support.toy_service import TOY, ToyService
from support.waiting import TIMEOUT


@pytest.fixture(autouse=True)
def importable_service(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT.parent), prepend=":")


def with_worker(test, *service_args):
    async def main():
        async with asyncio.timeout(TIMEOUT / 2), LocalRuntime() as runtime:
            worker = await runtime.start("toy", TOY(*service_args))
            await test(worker)
        assert not psutil.pid_exists(worker.pid)

    asyncio.run(main())


def test_a_reply_is_not_held_up_by_the_call_that_follows(tmp_path):
    """As when a colocated trainer aborts its requests and then steps."""

    async def test(worker):
        waiting = worker.call(ToyService.wait_for_release)
        worker.tell(ToyService.release)
        blocked = worker.call(ToyService.block_until, tmp_path / "gate")
        assert await waiting == "released"
        (tmp_path / "gate").touch()
        await blocked

    with_worker(test)


def test_another_threads_reply_is_sent_while_a_later_call_blocks(tmp_path):
    """As when a checkpoint is written during the next step."""

    async def test(worker):
        written = worker.call(ToyService.wait_in_thread, tmp_path / "first")
        appended = worker.call(ToyService.append, "item")
        blocked = worker.call(ToyService.block_until, tmp_path / "second")
        await appended
        (tmp_path / "first").touch()
        assert await written
        assert not blocked.done()
        (tmp_path / "second").touch()
        await blocked

    with_worker(test)


def test_calls_that_are_made_together_all_run_in_order_before_any_work():
    """So the requests of one pass of the controller join one batch."""

    async def test(worker):
        worker.tell(ToyService.add_steps, count=2)
        for number in range(100):
            worker.tell(ToyService.append, number)
        assert await worker.call(ToyService.append, "last") == [*range(100), "last"]

    with_worker(test)


def test_a_ping_brings_the_spans_of_earlier_calls(tmp_path):
    async def test(worker):
        spans = []
        worker.on_spans = spans.extend
        worker.tell(ToyService.block_until, tmp_path)
        await worker.ping()
        assert [span.activity for span in spans] == ["blocking"]

    with_worker(test)


def test_a_notice_outlasts_a_crash():
    notices = []

    async def test(worker):
        with pytest.raises(WorkerDied, match="killed or crashed"):
            await worker.call(ToyService.notify_and_exit, "goodbye")
        assert notices == ["goodbye"]

    with_worker(test, Callback(notices.append))


def test_a_crash_fails_every_call_with_its_cause():
    async def test(worker):
        calls = [worker.call(ToyService.wait_for_release), worker.call(ToyService.crash)]
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert [str(error) for error in errors] == ["The toy failed. ValueError: no such luck"] * 2
        with pytest.raises(WorkerDied):
            await worker.call(ToyService.wait_for_release)

    with_worker(test)


def test_an_error_in_the_input_keeps_its_type():
    """So that no supervisor takes it for a crash, and restarts the worker."""

    async def test(worker):
        with pytest.raises(InputError, match=r"^Name a model\.$"):
            await worker.call(ToyService.refuse)

    with_worker(test)


def test_a_message_may_be_larger_than_one_read():
    async def test(worker):
        item = os.urandom(5 * READ_BYTES)
        assert await worker.call(ToyService.append, item) == [item]

    with_worker(test)


def test_workers_die_with_the_process_that_forked_them_and_a_new_one_takes_over():
    async def main():
        async with LocalRuntime() as runtime:
            first = await runtime.start("toy", TOY())
            await first.ping()
            psutil.Process(first.pid).parent().kill()
            assert isinstance(await first.death, WorkerDied)
            cancelled = asyncio.create_task(runtime.start("cancelled", TOY()))
            await asyncio.sleep(0)
            cancelled.cancel()
            second = await runtime.start("toy", TOY())
            await second.ping()
            assert "runtime/server.py" in (await runtime.stacks())[f"toy (pid {second.pid})"]
        assert not psutil.Process().children(recursive=True)

    asyncio.run(main())


def test_a_worker_that_expects_pauses_leaves_them_out_of_its_time_outs():
    """As on Ray, where a sandbox's call would otherwise seem to have run for as long as the pause."""

    async def test(worker):
        worker.expect_pauses()
        await worker.ping()
        os.kill(worker.pid, signal.SIGSTOP)
        await asyncio.sleep(1)
        os.kill(worker.pid, signal.SIGCONT)
        assert await worker.call(ToyService.skipped_seconds) > 0.1

    with_worker(test)
