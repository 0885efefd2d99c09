"""What a teacher's worker hosts, and the scoring that a trainer's rank also does when the policy teaches."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from freewheel.errors import RunError
from freewheel.model.policy import Policy
from freewheel.records import TeacherScores, Trace
from freewheel.runtime.memory import release_freed_memory
from freewheel.runtime.service import Service
from freewheel.trainer.distillation import untruncated_logprobs
from freewheel.trainer.passes import PassRunner
from freewheel.trainer.plan import partition_micro_batches
from freewheel.trainer.prefixes import in_prefix_order
from freewheel.workers.api import TEACHER, TeacherApi
from freewheel.workers.placement import WorkerPlacement
from freewheel.workers.specs import TeacherSpec


@TEACHER.implementation
class TeacherService(Service, TeacherApi):
    """A frozen model that makes the trainer's packed forward passes, and so needs no KV cache."""

    def __init__(self, folder: Path, place: WorkerPlacement, spec: TeacherSpec) -> None:
        torch.set_num_threads(place.threads)
        self._dtype = getattr(torch, place.dtype)
        self._policy = Policy(folder, torch.device(place.device), self._dtype, vision=spec.vision)
        self._spec = spec
        self._passes = 0
        self._seconds = 0.0
        self._tokens = 0
        release_freed_memory()

    @classmethod
    def explain(cls, error: Exception) -> Exception:
        if isinstance(error, torch.OutOfMemoryError):
            return RunError(
                "It ran out of memory. Lower trainer.micro_batch_tokens, or give it a device of its own."
            )
        return error

    @property
    def progress(self) -> int:
        return self._passes

    @property
    def costs(self) -> dict[str, float]:
        return {"teacher_seconds": self._seconds / self._tokens} if self._tokens else {}

    async def score(self, traces: Sequence[Trace]) -> list[TeacherScores]:
        started = time.monotonic()
        scores = score_traces(self._policy, self._dtype, traces, self._spec, self._count_pass)
        self._seconds += time.monotonic() - started
        sequences = {(index, 0): trace for index, trace in enumerate(traces)}
        self._tokens += sum(length - shared for _, length, shared in in_prefix_order(sequences))
        return scores

    def _count_pass(self) -> None:
        self._passes += 1


@torch.no_grad()
def score_traces(
    policy: Policy,
    dtype: torch.dtype,
    traces: Sequence[Trace],
    spec: TeacherSpec,
    on_pass: Callable[[], None],
) -> list[TeacherScores]:
    """Every rank of a sharded policy is given all the traces, and returns all the scores."""
    ranks = policy.ranks
    # The recorded routes are the student's.
    runner = PassRunner(policy, None, dtype, spec.temperature, on_pass, replays_routes=False)
    budget = spec.micro_batch_tokens
    micro_batches = partition_micro_batches(
        [[trace] for trace in traces], range(len(traces)), [0] * len(traces), budget, ranks.mesh.data
    )
    own_share = [
        {sequence_id: traces[sequence_id[0]] for sequence_id in micro_batch}
        for micro_batch in ranks.own_share(micro_batches)
    ]
    own: dict[int, TeacherScores] = {}
    for pack, predictions in runner.run(own_share, budget):
        logprobs_S = predictions.support_logprobs_S
        logprobs_A = untruncated_logprobs(pack, predictions.logprobs_A, logprobs_S)
        if not logprobs_A.isfinite().all():
            raise RunError("Its log-probabilities are not finite. Check its weights and its dtype.")
        for (index, _), logprobs in pack.by_sequence(logprobs_A).items():
            own[index] = TeacherScores(logprobs.tolist(), [])
        if spec.scores_supports and logprobs_S is not None:
            sizes = [len(traces[index].supports) for index, _ in pack.sequence_ids]
            for (index, _), logprobs in zip(pack.sequence_ids, logprobs_S.cpu().split(sizes), strict=True):
                own[index].support_logprobs = logprobs.tolist()
    gathered = {index: scores for of_rank in ranks.gather_shares(own) for index, scores in of_rank.items()}
    return [gathered[index] for index in range(len(traces))]
