"""An abrupt rise in time-outs stays an outage however long it lasts, and a gradual one is the policy's."""

import random

import pytest

from freewheel.schedule.timeouts import OutcomeHistory

from support.simulated.rollouts import RunWithLimits
from support.virtual_time import now


@pytest.mark.parametrize(("mode", "seed"), [("async", 0), ("async", 1), ("sync", 2)])
def test_a_long_partial_outage_penalizes_nothing(mode, seed):
    def outcome(chance, _):
        return "time" if 20 <= now() < 200 and chance.random() < 0.5 else 1.0

    run = RunWithLimits(outcome, steps=60, seed=seed, mode=mode, patience=1000.0).run()
    assert sum(episode.error is not None for episode in run.played) > 300
    assert not run.penalized


def taken_for_outage(shares, seed):
    """For each time-out, in a stream in which each episode has its own chance of one."""
    chance = random.Random(seed)
    history = OutcomeHistory(group_size=1)
    outcomes = []
    verdicts = []
    for group, share in enumerate(shares):
        outcomes.append(history.start(group))
        outcomes[-1].state = "failed" if chance.random() < share else "scored"
        if group >= 32 and group % 8 == 0 and outcomes[-32].state == "failed":
            verdicts.append(history.is_in_outage(outcomes[-32], None))
    return verdicts


@pytest.mark.parametrize("seed", range(3))
def test_an_outage_outlasts_the_healthy_history(seed):
    assert all(taken_for_outage([0.0] * 300 + [0.5] * 4000, seed))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "start", [[index / 2500 for index in range(1000)], [0.0] * 300 + [0.6] * 300 + [0.0] * 100]
)
def test_time_outs_that_grow_with_training_come_to_be_penalized(start, seed):
    growing = [start[-1] + (0.4 - start[-1]) * index / 1000 for index in range(1000)]
    verdicts = taken_for_outage([0.0] * 300 + start + growing + [0.4] * 2000, seed)
    assert sum(verdicts[-40:]) < 10
