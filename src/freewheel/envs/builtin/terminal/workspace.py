"""A sandbox that is set up as a task's image says."""

import asyncio
import itertools
from collections.abc import Callable, Iterable

from freewheel.envs.builtin.terminal.files import Copy, pack, walk
from freewheel.envs.builtin.terminal.host_image import COMPOSE_FILE, read_host_image
from freewheel.envs.builtin.terminal.needs import has_network
from freewheel.envs.builtin.terminal.options import TerminalOptions
from freewheel.envs.builtin.terminal.task_config import Healthcheck, resolve_variables
from freewheel.envs.builtin.terminal.task_folder import ImageSource, TaskFolder
from freewheel.sandbox.box import ExecResult, Sandbox
from freewheel.sandbox.options import BUBBLEWRAP

MakeSandbox = Callable[..., Sandbox]
COPY_SECONDS = 600
PROVIDER_KEYS = {"cpus", "memory", "memory_mb", "storage", "storage_mb", "gpus", "gpu_types", "tpu"}
"""Those of a task's `[environment]` that size a container."""


class CommandFailed(Exception):
    """A command of ours, and not of the agent's, failed in the sandbox."""

    def __init__(self, purpose: str, result: ExecResult) -> None:
        cause = f"it passed its limit on {result.limit}" if result.limit else result.stderr.strip()[-300:]
        super().__init__(f"{purpose} failed: {cause or f'exit code {result.exit_code}'}")


class Workspace:
    """The task's variables go to each command and not to the sandbox, so ours run without them."""

    def __init__(
        self, task: TaskFolder, image: ImageSource, options: TerminalOptions, make_sandbox: MakeSandbox
    ) -> None:
        self.options = options
        self.variables = resolve_variables(image.config.env, options.variables)
        self.workdir = image.config.workdir
        """None until it is open, if only the container knows it."""
        self.agent_user: str | None = None
        self.verifier_user: str | None = None
        self._image = image
        self._copies: list[Copy] = []
        network = has_network(task, image, options)
        limits = options.model_dump(
            include={"seconds", "memory_mb", "disk_mb", "processes"}, exclude_none=True
        )
        if options.sandbox == BUBBLEWRAP:
            host_image = read_host_image(image.context, image.config)
            self.variables = host_image.variables | self.variables
            self.workdir = host_image.workdir
            self._copies = host_image.copies
            self.sandbox = make_sandbox(network=network, python=host_image.has_python, **limits)
        else:
            self.agent_user = task.config.agent.user
            self.verifier_user = task.config.verifier.user
            self.sandbox = make_sandbox(
                options.sandbox,
                network=network,
                image=image.config.docker_image,
                build=image.context if image.context.is_dir() else None,
                workdir=self.workdir,
                provider_options=image.config.model_dump(include=PROVIDER_KEYS) | options.provider_options,
                **limits,
            )

    async def open(self) -> None:
        await self.sandbox.open()
        if self.options.sandbox != BUBBLEWRAP:
            self.workdir = self.workdir or (await self.sandbox.exec("pwd")).stdout.strip()
            self._copies = self._files_beside_prebuilt_image()
        await self.copy(
            [*self._copies, *(Copy(None, f"/logs/{name}", 0o777) for name in ("agent", "artifacts"))]
        )
        if self._image.config.healthcheck:
            await self._wait_until_healthy(self._image.config.healthcheck)

    async def copy(self, copies: Iterable[Copy]) -> None:
        await self.unpack(await asyncio.to_thread(pack, copies))

    async def unpack(self, archive: bytes) -> None:
        command = ["/bin/tar", "-xpf", "-", "--no-same-owner"]
        result = await self.sandbox.exec(command, stdin=archive, cwd="/", user="root", seconds=COPY_SECONDS)
        if result.exit_code:
            raise CommandFailed("copying files into the sandbox", result)

    def _files_beside_prebuilt_image(self) -> list[Copy]:
        """As in Harbor, a folder with nothing to build from is copied into the working directory."""
        context = self._image.context
        if not context.is_dir() or any((context / name).exists() for name in ("Dockerfile", COMPOSE_FILE)):
            return []
        return [Copy(path, f"{self.workdir}/{path.relative_to(context)}") for path in walk(context)]

    async def _wait_until_healthy(self, check: Healthcheck) -> None:
        clock = asyncio.get_running_loop().time  # which stands still while the worker is paused
        grace_ends = clock() + check.start_period_sec
        failures = itertools.count(1)
        while True:
            result = await self.sandbox.exec(
                check.command, cwd=self.workdir, env=self.variables, seconds=check.timeout_sec
            )
            if not result.exit_code:
                return
            if clock() >= grace_ends and next(failures) >= check.retries:
                raise CommandFailed("the task's healthcheck", result)
            await asyncio.sleep(check.interval_sec)
