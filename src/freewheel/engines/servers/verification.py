"""Finds out whether a server really took the weights that it was sent.

Its answer and its version label prove nothing, and one step moves its log-probabilities by less than they
differ from the trainer's. So the server is compared with itself, in two stages:

1. After each sync, while it is idle, it scores one fixed token. The same weights give the same bits.
2. Equal bits are only a suspicion, since rounding can absorb a small step. Unequal bits may come from a
   nondeterministic kernel. So a slower test decides, on suspicion and whenever there is time for it.
"""

import hashlib
import math
import os
import shutil
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, NoReturn

import numpy as np
from safetensors.numpy import load_file, save_file

from freewheel.config.sections.model import LoraSettings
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
SCRAMBLE_SIZE = 2.0
"""At this, a scrambled adapter adds about as much to a layer's output as the layer takes in."""
NOISE_FACTOR = 4
STALE_LABEL = "stale"
"""An attached server that has failed keeps this as its version, so that no later worker trusts it."""
NOTHING_CHANGED = "none of its tensors changed"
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
        self._hashes_at_start: ServerChecksums | None = None
        self._verified: Mapping[str, int] | None = None
        self._probe_logprob: float | None = None
        self._baseline: _Baseline | None = None
        self._next_test = 0.0

    async def start(self) -> None:
        """Call it before the server's version is set."""
        if self._settings.verify_sync == "off":
            return
        if self._settings.urls:
            if await self._api.version() == STALE_LABEL:
                await self._fail("It has kept its old weights in an earlier sync.")
        elif self._api.requirements.broadcast:
            # Hashing can take minutes, and a trainer that is sending would give up on the server.
            self._hashes_at_start = await self._server_checksums()

    async def before_load(self, snapshot: Snapshot) -> None:
        """A launched server starts with known weights, so even its first sync can be verified."""
        checksums = snapshot.checksums
        if checksums is None or self._settings.verify_sync == "off" or self._verified is not None:
            return
        if self._settings.urls or self._api.requirements.lora or checksums.rounded == checksums.at_start:
            return
        hashes = self._hashes_at_start or await self._server_checksums()
        self._baseline = _Baseline(hashes, checksums.at_start)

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
        lora = self._api.requirements.lora
        if lora:
            await self._test_adapters(Path(snapshot.path), lora)
        elif self._baseline is None:
            self._baseline = _Baseline(await self._server_checksums(), weights)
            return  # nothing has been compared, so the next sync is tested too
        else:
            await self._test_tensors(self._baseline, weights, snapshot.revision)
        self._next_test = started + (time.monotonic() - started) / TIME_SHARE

    async def _test_tensors(self, before: _Baseline, weights: Mapping[str, int], revision: int) -> None:
        hashes = await self._server_checksums()
        has_moved = hashes != before.server
        changed = {name for name, checksum in weights.items() if checksum != before.trainer[name]}
        fault = stale_part(before.server, hashes, changed)
        if fault and await self._api.rounds_weights():
            # It may round away the change of any one tensor, but not those of half the model.
            is_certain = not has_moved and len(changed) >= max(MANY_TENSORS, len(weights) / 2)
            fault = NOTHING_CHANGED if is_certain else None
        if fault:
            await self._fail(f"It accepted the weights of step {revision}, but {fault}.")
        if has_moved:  # or else changes that are each too small to judge add up
            self._baseline = _Baseline(hashes, weights)

    async def _test_adapters(self, folder: Path, lora: LoraSettings) -> None:
        """No server hashes its adapters. So it gets one that no rounding can hide, and then the real one."""
        # On NFS, a file that the server still maps can't be removed. It then goes with the snapshot.
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scrambled:
            _scramble_adapter(folder, Path(scrambled), lora)
            await self._use_adapter(scrambled)
            with_scrambled = await self._logprobs()
            await self._use_adapter(str(folder))
        with_real = await self._logprobs()
        noise = _gap(with_real, await self._logprobs())
        if _gap(with_real, with_scrambled) <= NOISE_FACTOR * noise:
            await self._fail("It accepts LoRA adapters, but samples the same whichever one it is given.")

    async def _server_checksums(self) -> ServerChecksums:
        try:
            return await self._api.checksums()
        except ServerError as error:
            # Older releases lack the route or the action, and SGLang refuses for some quantised formats.
            is_refused = error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.BAD_REQUEST)
            if self._baseline or not is_refused:
                raise
            raise InputError(
                f"The server gives no checksums of its weights, so no sync can be verified. Use "
                f'{self._api.title} {self._api.tested_release}, or set verify_sync = "off". {error}'
            ) from None

    async def _logprobs(self) -> list[float]:
        return [await self._logprob_at(position) for position in range(1, len(PROBE))]

    async def _logprob_at(self, position: int) -> float:
        request_id = f"freewheel-{os.urandom(8).hex()}"
        logprob = await self._api.logprob(request_id, PROBE[:position], PROBE[position], 1.0)
        if logprob is None:
            raise RunError("It aborted a request unasked. Is another run using the same server?")
        return logprob

    async def _fail(self, finding: str) -> NoReturn:
        if self._settings.urls:  # a new worker would find the same server, with nothing to compare it with
            await self._api.set_version(STALE_LABEL)
            raise InputError(
                f"The server at {self._api.http.url} can't be used. {finding} "
                "Restart it, or take it out of urls."
            )
        raise ServerError(f"{finding} If that goes on, look at its flags, or choose another engine.weights.")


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
        known = visible | set(map(_trainer_name, visible))
        expected = changed if visible == checksums.keys() else changed & known
        if len(expected) >= MANY_TENSORS and not moved_here:
            idle_ranks.append(rank)
    # A tensor may be split over the ranks, and a small change may lie in one rank's part.
    stale = sorted(name for name in listed - moved if name in changed or _trainer_name(name) in changed)
    if not moved and (stale or idle_ranks):
        return NOTHING_CHANGED
    if idle_ranks:
        return f"no tensor changed on its rank {some_names(idle_ranks)}"
    return f"it kept its old {some_names(stale)}" if stale else None


def _trainer_name(name: str) -> str:
    for fused, first_part in FUSED_NAMES.items():
        name = name.replace(fused, first_part)
    return name


def _scramble_adapter(source: Path, target: Path, lora: LoraSettings) -> None:
    size = SCRAMBLE_SIZE * math.sqrt(lora.rank) / lora.alpha  # so that the effect depends on neither
    tensors = load_file(source / ADAPTER_WEIGHTS)
    generator = np.random.default_rng(0)
    for name, tensor in tensors.items():
        if ".lora_B." in name:
            tensors[name] = size * generator.standard_normal(tensor.shape, np.float32)
    save_file(tensors, target / ADAPTER_WEIGHTS, metadata={"format": "pt"})
    shutil.copy(source / ADAPTER_CONFIG, target)
    shutil.copymode(source, target)  # the server may run as another user


def _gap(some: list[float], others: list[float]) -> float:
    return fmean(abs(one - other) for one, other in zip(some, others, strict=True))
