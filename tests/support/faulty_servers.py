"""One SGLang stand-in that outlasts many tests, each of which puts `faulty_proxy.py` in front of it."""

import shlex
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2

from freewheel.network import LOOPBACK, reserved_port

from support.faulty_proxy import UPSTREAM_KEY
from support.waiting import eventually
from support.workers import stand_in_program


@contextmanager
def _serving(program, *flags):
    def is_up():
        assert process.poll() is None
        with suppress(httpx2.TransportError):
            return httpx2.get(f"http://{LOOPBACK}:{port}/health", trust_env=False).is_success

    with (
        reserved_port(LOOPBACK) as port,
        subprocess.Popen([program, "serve", "--host", LOOPBACK, "--port", str(port), *flags]) as process,
    ):
        try:
            eventually(is_up)
            yield port
        finally:
            process.kill()


@contextmanager
def shared_server(folder, model, *flags):
    """Yields its port."""
    program = Path(stand_in_program(folder))
    program.write_text(program.read_text().replace("\n", "\nexec ", 1))  # so that one kill ends it
    with _serving(program, "--model-path", str(model), "--admin-api-key", UPSTREAM_KEY, *flags) as port:
        yield port


class FaultyServer:
    """What a test launches as its server, or attaches to. It begins with the model's own weights."""

    def __init__(self, folder, model, upstream, has_lora=False):
        self._model = model
        self._faults = folder / "faults.txt"
        self.misbehave()
        script = Path(__file__).with_name("faulty_proxy.py")
        command = shlex.join(
            map(str, [sys.executable, script, "--upstream", upstream, "--faults", self._faults])
        )
        self.program = folder / "faulty-sglang"
        self.program.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        self.program.chmod(0o755)
        with httpx2.Client(base_url=f"http://{LOOPBACK}:{upstream}", trust_env=False, timeout=60) as client:
            client.headers["Authorization"] = f"Bearer {UPSTREAM_KEY}"
            if not has_lora:
                client.post("/update_weights_from_disk", json={"model_path": str(model)}).raise_for_status()
            label = {"new_version": "default", "abort_all_requests": False}
            client.post("/update_weight_version", json=label).raise_for_status()
            client.post("/flush_cache", params={"timeout": 60}).raise_for_status()

    def misbehave(self, *faults):
        self._faults.write_text(" ".join(faults))

    def calls(self, route):
        return self._faults.with_suffix(".log").read_text().split().count(route)

    @contextmanager
    def running(self):
        """Yields its URL."""
        with _serving(self.program, "--model-path", str(self._model)) as port:
            yield f"http://{LOOPBACK}:{port}"
