"""Real ranks that are sent their own shares, against the same ranks when each is sent the whole batch."""

import pytest

from freewheel.trainer.plan import partition_micro_batches
from freewheel.workers.api import TrainerApi

from support.models import branching_traces, make_record, random_tokens, trace_of

REWARDS = [1.0, 0.0, 0.5, 0.0, 1.0, 0.0, 0.25, 1.0]
GROUPS = [0, 0, 0, 0, 1, 1, 1, 1]
HALVES = [[0, 1, 2, 3], [4, 5, 6, 7]]


def tensor_files(checkpoint):
    return {file.name: file.read_bytes() for file in checkpoint.glob("*.safetensors")}


@pytest.mark.parametrize(
    "algorithm",
    [
        None,
        {"name": "ppo", "advantage": "gae", "kl_weight": 0.1},
        {"name": "m2po"},
        {"name": "grpo", "segment_tokens": 8},
    ],
    ids=["warm-start", "gae", "m2po", "segments"],
)
def test_shares_give_the_same_bits_as_the_whole_batch(harness, model, tmp_path, algorithm):
    traces = branching_traces()
    traces[7].append(trace_of(random_tokens(5, 9), random_tokens(3, 10)))  # an episode that ranks may split
    records = []
    for step, planned_ranks in enumerate([2, 3], start=1):  # a replayed step may be for another number
        updates = [partition_micro_batches(traces, half, GROUPS, 48, planned_ranks) for half in HALVES]
        records.append(
            make_record(traces, REWARDS, GROUPS, step=step, updates=updates, minibatches=HALVES, probe=(3, 0))
        )
    records.append(make_record(traces, REWARDS, GROUPS, step=3, updates=[[]], probe=(6, 0)))

    given_shares = harness.start_trainer(model, 2, algorithm)
    given_all = harness.start_trainer(model, 2, algorithm)
    for record in records:
        expected, _ = harness.call(given_all, TrainerApi.step, record, traces)
        assert harness.step(given_shares, record, traces) == expected
        assert expected.applied_updates == sum(map(bool, record.updates))

    expected_files = tensor_files(harness.checkpoint(given_all, tmp_path / "all"))
    assert expected_files
    assert tensor_files(harness.checkpoint(given_shares, tmp_path / "shares")) == expected_files
