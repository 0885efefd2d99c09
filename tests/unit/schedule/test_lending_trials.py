"""`LendingTrials` on made-up runs whose speed with and without lending is known."""

import random
from statistics import fmean

import pytest

from freewheel.schedule.lending_trials import LendingTrials, StepMeasurement

STEPS = 400


def run(gain_at, seed, waited_share=0.5):
    """Whether each step lent, and the run's speed over that of always making the better choice."""
    noise = random.Random(seed)
    trials = LendingTrials(max_staleness=4)
    choices = []
    seconds = 0.0
    best_seconds = 0.0
    lends = trials.lends
    for step in range(STEPS):
        unlent_seconds = noise.lognormvariate(0, 0.1)
        step_seconds = unlent_seconds / gain_at(step) if lends else unlent_seconds
        seconds += step_seconds
        best_seconds += unlent_seconds / max(1, gain_at(step))
        choices.append(lends)
        measurement = StepMeasurement(lends, step_seconds, waited_share * step_seconds, 1000, STEPS - step)
        # As in a run, the next step has begun by the time that this one is measured.
        lends = trials.lends
        trials.note_step(measurement)
    return choices, best_seconds / seconds


@pytest.mark.parametrize("gain", [0.5, 0.87, 1.0, 1.15, 1.4, 2.0])
def test_a_run_is_nearly_as_fast_as_with_the_better_choice(gain):
    speeds = [run(lambda step: gain, seed)[1] for seed in range(20)]
    assert fmean(speeds) >= 0.97


@pytest.mark.parametrize(("before", "after"), [(1.4, 0.7), (0.8, 1.5)])
def test_the_choice_follows_a_workload_that_changes(before, after):
    for seed in range(10):
        choices, _ = run(lambda step: before if step < 100 else after, seed)
        assert fmean(lends == (after > 1) for lends in choices[-100:]) > 0.8


def test_a_trainer_that_never_waits_stops_trying_to_lend():
    choices, _ = run(lambda step: 0.7, seed=0, waited_share=0)
    assert not any(choices[20:])
