"""The default straggler policy, on a virtual clock."""

from statistics import fmean

import pytest

from freewheel.schedule.scheduler import RunShape

from support.simulated.scheduler import Simulation


def test_slow_episodes_are_trained_on_at_their_true_share():
    def play(slot, chance):
        is_slow = chance.random() < 0.02
        return (10 if is_slow else 1) * chance.uniform(0.9, 1.1), float(is_slow)

    run = Simulation({}, RunShape(200, 8, 8, False), play, lambda _: 0.2).run()
    assert fmean(slot.reward for slot in run.slots("trained")) == pytest.approx(0.02, abs=0.003)
    assert not run.slots("stale")


def test_waiting_for_long_tailed_tools_is_still_several_times_faster_than_sync():
    def play(slot, chance):
        return sum(min(20, 0.1 * chance.lognormvariate(0, 1.5)) for _ in range(10)), 1.0

    def seconds(mode):
        settings = {"mode": mode, "max_staleness": 8}
        return Simulation(settings, RunShape(100, 8, 8, False), play, lambda _: 0.2).run().now

    assert seconds("sync") / seconds("async") > 5.5
