"""A server's program, started on this machine and listening only on loopback."""

import os
import shlex
import subprocess
from pathlib import Path

from freewheel.engines.servers.api import ServerApi
from freewheel.errors import InputError
from freewheel.network import LOOPBACK
from freewheel.runtime.process_tree import ProcessGuard

SHOWN_LINES = 8
TAIL_BYTES = 2**14
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}


class ServerProcess:
    """Launches a server so that it and its children end when this process does, however that happens."""

    def __init__(
        self, api: ServerApi, port: int, gpus: tuple[int, ...], threads: int, log: Path, section: str
    ) -> None:
        self._log = log
        settings = api.requirements.settings
        command = [settings.program or settings.kind, *api.arguments(LOOPBACK, port), *settings.flags]
        environment = _environment(api, command[0], gpus, threads)
        self._guard = ProcessGuard()
        log.parent.mkdir(parents=True, exist_ok=True)
        log.unlink(missing_ok=True)
        log.touch(0o600)  # a server prints its flags, which may hold a key
        with log.open("w") as output:
            print(shlex.join(command), file=output, flush=True)
            try:
                self._process = subprocess.Popen(
                    command,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    process_group=self._guard.group,
                )
            except OSError as error:
                raise InputError(
                    f"{section}.program: '{command[0]}' can't be run ({error.strerror}). "
                    f"Install {api.title} in an environment of its own, and give the path of its program."
                ) from None

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def log_tail(self) -> str:
        with self._log.open("rb") as file:
            file.seek(max(0, self._log.stat().st_size - TAIL_BYTES))
            lines = file.read().decode(errors="replace").splitlines()[1:]
        # This only picks the lines to show. A server's last lines are often about its shutdown.
        error_lines = [line for line in lines if "Error" in line or "error:" in line]
        last_lines = (error_lines or lines)[-SHOWN_LINES:]
        shown = "".join(f"\n  {line.strip()[:300]}" for line in last_lines)
        return f"Its log is {self._log}{':' if shown else '.'}{shown}"


def _environment(api: ServerApi, program: str, gpus: tuple[int, ...], threads: int) -> dict[str, str]:
    environment = os.environ | api.environment() | NO_TELEMETRY | {"OMP_NUM_THREADS": str(threads)}
    environment.pop("GLIBC_TUNABLES", None)  # those suit the trainer
    # `gpus` count among the devices that this process can see.
    visible = environment.get("CUDA_VISIBLE_DEVICES", "").split(",")
    devices = [visible[gpu] if visible[0] else str(gpu) for gpu in gpus]
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
    # It runs tools, such as a compiler's driver, that are installed beside it.
    search_path = [os.path.dirname(program), os.environ.get("PATH")]
    environment["PATH"] = os.pathsep.join(filter(None, search_path))
    return environment
