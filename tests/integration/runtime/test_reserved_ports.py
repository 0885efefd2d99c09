"""A port that is chosen for another process must still be free when that process binds it."""

import asyncio
import errno
import socket
import sys

import pytest

from freewheel.config.sections.workers import EngineSettings
from freewheel.network import LOOPBACK, listen
from freewheel.runtime.local import LocalRuntime
from freewheel.runtime.worker import WorkerDied
from freewheel.workers.specs import EngineSpec

# Linux chooses among about 7,000 ports, so a port that is not reserved comes up about 7 times.
PICKS = 50_000
BINDING_PROGRAM = """
import socket, sys
address = ("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1]))
socket.create_server(address).close()
try:
    socket.socket().bind(address)  # without SO_REUSEADDR
except OSError:
    sys.exit("The port is held.")
"""


def picked_port():
    with socket.socket() as other:
        other.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        other.bind((LOOPBACK, 0))
        return other.getsockname()[1]


def test_the_system_picks_a_reserved_port_for_no_other_socket(port):
    assert port not in {picked_port() for _ in range(PICKS)}


def test_a_reserved_port_refuses_connections_until_it_is_listened_on(port):
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((LOOPBACK, port))
    with listen(LOOPBACK, port) as listener, socket.create_connection((LOOPBACK, port)) as client:
        accepted, client_address = listener.accept()
        accepted.close()
        assert client_address == client.getsockname()


def test_a_runtime_holds_an_address_until_it_closes():
    async def main():
        async with LocalRuntime() as runtime:
            address = await runtime.reserve_address("")
            with socket.socket() as other, pytest.raises(OSError) as refusal:
                other.bind(address)
            assert refusal.value.errno == errno.EADDRINUSE
            return runtime, address

    _runtime, address = asyncio.run(main())
    with socket.socket() as other:
        other.bind(address)


def test_the_port_of_a_launched_server_is_held_while_it_starts(harness, model, tmp_path):
    program = tmp_path / "vllm"
    program.write_text(f"#!{sys.executable}\n{BINDING_PROGRAM}")
    program.chmod(0o755)
    with pytest.raises(WorkerDied, match="The port is held"):
        harness.start_engine(model, EngineSpec(EngineSettings(kind="vllm", program=str(program)), 100, 0))
