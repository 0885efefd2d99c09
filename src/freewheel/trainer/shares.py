"""Splits a step's batch so that each rank is sent only the tokens that it computes."""

from collections.abc import Sequence
from itertools import chain
from typing import TypeAlias

from freewheel.config.mesh import Mesh
from freewheel.records import SequenceId, StepRecord, Trace, TraceOutline

Traces: TypeAlias = Sequence[Sequence[Trace | TraceOutline]]
"""For each episode of a batch, its traces. Those that only other ranks compute may be outlines."""


def split_batch(record: StepRecord, traces: Sequence[Sequence[Trace]], mesh: Mesh) -> list[Traces]:
    """Each rank's share: in full the episodes that it has a trace of, and outlines of the rest.

    An episode's traces go together, since they inherit tokens from each other.
    """
    if mesh.data == 1:
        return [traces] * mesh.ranks
    outlines = [list(map(TraceOutline.of, episode_traces)) for episode_traces in traces]
    shares: list[Traces] = []
    for turn in range(mesh.data):
        share: list[Sequence[Trace | TraceOutline]] = list(outlines)
        for episode in episodes_of_rank(record, turn * mesh.context, mesh):
            share[episode] = traces[episode]
        shares += [share] * mesh.context
    return shares


def episodes_of_rank(record: StepRecord, rank: int, mesh: Mesh) -> set[int]:
    """Those that `split_batch` gives the rank in full."""
    if mesh.data == 1:
        return set(range(len(record.groups)))
    return {episode for episode, _ in _computed_by(rank // mesh.context, mesh.data, record)}


def _computed_by(turn: int, turns: int, record: StepRecord) -> set[SequenceId]:
    """Micro-batches go in turn to the ranks, or to the groups that share one, as in `Ranks.own_share`."""
    # A pass over the whole batch takes all updates end to end. That gives the ranks other micro-batches if
    # the step was planned for another number of them.
    all_updates = list(chain.from_iterable(record.updates))
    sequence_ids: set[SequenceId] = set()
    for micro_batches in (*record.updates, all_updates):
        sequence_ids.update(*micro_batches[turn::turns])
    if record.probe is not None and not all_updates:  # every rank then scores it
        sequence_ids.add(record.probe)
    return sequence_ids
