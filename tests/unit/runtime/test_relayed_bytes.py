"""A call to an actor may be repeated, or lose its reply. A worker's stream must come through all the same."""

import asyncio
import random
from types import SimpleNamespace

import pytest
from pytest import approx

from freewheel.runtime import worker
from freewheel.runtime.ray.actor import _Relay
from freewheel.runtime.worker import Contact


@pytest.mark.parametrize("seed", range(10))
def test_repeated_calls_neither_lose_nor_repeat_a_byte(seed):
    chance = random.Random(seed)
    pieces = [chance.randbytes(chance.randint(1, 9)) for _ in range(50)]

    async def main():
        written = bytearray()
        relay = _Relay("worker", pid=0)
        relay.connection_made(SimpleNamespace(write=written.extend))
        received = b""
        writes = []
        reads = []
        for piece in pieces:
            writes.append((sum(len(data) for _, data in writes), piece))
            relay.write(*writes[-1])
            relay.write(*chance.choice(writes))
            relay.data_received(piece)
            reads.append(len(received))
            await relay.read(chance.choice(reads))  # whose reply is lost
            if chance.random() < 0.5 or piece is pieces[-1]:
                received += await relay.read(len(received))
        return bytes(written), received

    assert asyncio.run(main()) == (b"".join(pieces),) * 2


def test_a_node_is_late_only_for_the_time_beyond_what_is_expected(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(worker, "time", clock)
    now = 100.0
    contact = Contact(expected_seconds=3)
    here = Contact()
    for now in (102.0, 110.0, 112.0):  # noqa: B007
        contact.note_answer()
    assert not contact.is_late and contact.late_seconds(since=100) == approx(5)
    now = 117.0
    assert contact.is_late and contact.late_seconds(since=108) == approx(2 + 2)
    assert not here.is_late and here.late_seconds(since=0) == 0
