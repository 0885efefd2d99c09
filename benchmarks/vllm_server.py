"""A vLLM server for a benchmark: on loopback, offline, and with its usage statistics off."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

import psutil

from freewheel.network import reserved_port

HOST = "127.0.0.1"
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "3600",  # on a busy CPU one step can outlast the usual five minutes
}


@contextmanager
def serving(command: list[str]) -> Iterator[int]:
    """Runs a `vllm serve` command, and gives its port."""
    command = [*command, "--host", HOST]
    environment = os.environ | ENVIRONMENT
    with (
        reserved_port(HOST) as port,
        psutil.Popen([*command, "--port", str(port)], env=environment, stdout=sys.stderr) as server,
    ):
        try:
            while not is_healthy(port):
                if server.poll() is not None:
                    raise SystemExit(f"{' '.join(command)} failed")
                time.sleep(1)
            yield port
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in [*server.children(recursive=True), server]:
                    process.kill()


def is_healthy(port: int) -> bool:
    with suppress(OSError), closing(HTTPConnection(HOST, port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
