"""Finds out whether a server really took the weights that it was sent.

Its answer and its version label prove nothing, and one step moves its log-probabilities by less than they
differ from the trainer's. So the server is compared with itself, in two stages:

1. After each sync, while it is idle, it scores one fixed token. The same weights give the same bits.
2. Equal bits are only a suspicion, since rounding can absorb a small step. Unequal bits may come from a
   nondeterministic kernel. So a slower test decides, on suspicion and whenever there is time for it.
"""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file, save_file

from freewheel.engines.servers.api import ServerApi, ServerChecksums
from freewheel.engines.servers.http import ServerError
from freewheel.errors import InputError, RunError, some_names
from freewheel.model.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from freewheel.records import Snapshot

PROBE = range(40, 48)
"""Token ids that every vocabulary has."""
TIME_SHARE = 0.02
"""What the slower test may take of a server's time, when nothing is suspected."""
MANY_TENSORS = 10
"""When so many have changed, every rank of a server holds a part of the change."""
SCRAMBLE_SIZE = 0.3
NOISE_FACTOR = 4
EMPTY_TENSOR = hashlib.sha256().hexdigest()
"""On a CPU, vLLM moves a linear layer's weights into a kernel, and leaves an empty tensor to be hashed."""
FUSED_NAMES = {
    "qkv_proj.": "q_proj.",
    "gate_up_proj.": "gate_proj.",
    "routed_experts.": "",
    "w13_weight": "gate_up_proj",
    "w2_weight": "down_proj",
}
"""From the servers' name for a fused tensor to the trainer's name for its first part."""


class _Baseline(NamedTuple):
    """The server's checksums, and the trainer's of the weights that the server was to hold then."""

    server: ServerChecksums
    trainer: Mapping[str, int]


class SyncVerifier:
    """Its methods go around each load of weights. No request may be running."""

    def __init__(self, api: ServerApi, use_adapter: Callable[[str], Awaitable[None]]) -> None:
        """`use_adapter` has the server sample with the adapter in a folder."""
        self._api = api
        self._settings = api.requirements.settings
        self._use_adapter = use_adapter
        self._verified: Mapping[str, int] | None = None
        self._probe_logprob: float | None = None
        self._baseline: _Baseline | None = None
        self._next_test = 0.0

    async def before_load(self, snapshot: Snapshot) -> None:
        """A launched server starts with known weights, so even its first sync can be verified."""
        checksums = snapshot.checksums
        if checksums is None or self._settings.verify_sync == "off" or self._verified is not None:
            return
        if not (
            self._settings.urls or self._api.requirements.lora or checksums.rounded == checksums.at_start
        ):
            self._baseline = _Baseline(await self._server_checksums(), checksums.at_start)

    async def after_load(self, snapshot: Snapshot) -> None:
        """Raises if the server has kept its old weights."""
        if snapshot.checksums is None or self._settings.verify_sync == "off":
            return
        weights = snapshot.checksums.rounded
        if weights == self._verified:  # the step changed nothing that a server in bf16 could see
            return
        logprob = await self._logprob_at(len(PROBE) - 1)
        is_suspect = logprob == self._probe_logprob
        if is_suspect or self._settings.verify_sync == "full" or time.monotonic() >= self._next_test:
            await self._test(snapshot, weights)
        self._probe_logprob = logprob
        self._verified = weights

    async def _test(self, snapshot: Snapshot, weights: Mapping[str, int]) -> None:
        started = time.monotonic()
        if self._api.requirements.lora:
            await self._test_adapters(Path(snapshot.path))
        else:
            before = self._baseline
            self._baseline = _Baseline(await self._server_checksums(), weights)
            if before is None:
                return  # nothing has been compared, so the next sync is tested too
            changed = {name for name, checksum in weights.items() if checksum != before.trainer[name]}
            fault = stale_part(before.server, self._baseline.server, changed)
            if fault:
                raise self._failure(f"It accepted the weights of step {snapshot.revision}, but {fault}.")
        self._next_test = started + (time.monotonic() - started) / TIME_SHARE

    async def _test_adapters(self, folder: Path) -> None:
        """No server hashes its adapters. So it gets one that no rounding can hide, and then the real one."""
        with tempfile.TemporaryDirectory(dir=folder) as scrambled:
            _scramble_adapter(folder, Path(scrambled))
            await self._use_adapter(scrambled)
            with_scrambled = await self._logprobs()
            await self._use_adapter(str(folder))
        with_real = await self._logprobs()
        noise = _gap(with_real, await self._logprobs())
        if _gap(with_real, with_scrambled) <= NOISE_FACTOR * noise:
            raise self._failure("It accepts LoRA adapters, but samples the same whichever one it is given.")

    async def _server_checksums(self) -> ServerChecksums:
        try:
            return await self._api.checksums()
        except ServerError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            raise InputError(
                f"The server at {self._api.http.url} has no checksums of its weights, so no sync can be "
                f'verified. Install {self._api.title} {self._api.tested_release}, or set verify_sync = "off".'
            ) from None

    async def _logprobs(self) -> list[float]:
        return [await self._logprob_at(position) for position in range(1, len(PROBE))]

    async def _logprob_at(self, position: int) -> float:
        request_id = f"freewheel-{os.urandom(8).hex()}"
        logprob = await self._api.logprob(request_id, PROBE[:position], PROBE[position], 1.0)
        if logprob is None:
            raise RunError("It aborted a request unasked. Is another run using the same server?")
        return logprob

    def _failure(self, finding: str) -> Exception:
        if self._settings.urls:  # a new worker would find the same server, with nothing to compare it with
            return InputError(
                f"The server at {self._api.http.url} can't be used. {finding} "
                "Restart it, or take it out of urls."
            )
        return ServerError(f"{finding} If that goes on, look at its flags, or choose another engine.weights.")


def stale_part(before: ServerChecksums, after: ServerChecksums, changed: set[str]) -> str | None:
    """What a server has failed to change, given the names of the tensors that the trainer has changed."""
    listed = set()
    moved = set()
    idle_ranks = []
    for rank, checksums in after.items():
        visible = {name for name, checksum in checksums.items() if checksum != EMPTY_TENSOR}
        moved_here = {name for name, checksum in checksums.items() if checksum != before[rank].get(name)}
        listed |= visible
        moved |= moved_here
        # If it hashes everything, any change must show, even under names that are unknown here.
        expected = changed if visible == checksums.keys() else changed & set(map(_trainer_name, visible))
        if len(expected) >= MANY_TENSORS and not moved_here:
            idle_ranks.append(rank)
    # A tensor may be split over the ranks, and a small change may lie in one rank's part.
    stale = sorted(name for name in listed - moved if _trainer_name(name) in changed)
    if not moved and (stale or idle_ranks):
        return "none of its tensors changed"
    if idle_ranks:
        return f"no tensor changed on its rank {some_names(idle_ranks)}"
    return f"it kept its old {some_names(stale)}" if stale else None


def _trainer_name(name: str) -> str:
    for fused, first_part in FUSED_NAMES.items():
        name = name.replace(fused, first_part)
    return name


def _scramble_adapter(source: Path, target: Path) -> None:
    tensors = load_file(source / ADAPTER_WEIGHTS)
    generator = np.random.default_rng(0)
    for name, tensor in tensors.items():
        if ".lora_B." in name:
            tensors[name] = SCRAMBLE_SIZE * generator.standard_normal(tensor.shape, np.float32)
    save_file(tensors, target / ADAPTER_WEIGHTS, metadata={"format": "pt"})
    shutil.copy(source / ADAPTER_CONFIG, target)
    shutil.copymode(source, target)  # the server may run as another user


def _gap(some: list[float], others: list[float]) -> float:
    return fmean(abs(one - other) for one, other in zip(some, others, strict=True))
