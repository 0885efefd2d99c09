"""The interval of `compare` covers the true difference as often as it says."""

import numpy as np
import pytest

from freewheel.commands.compare.paired import paired_interval

SIMULATIONS = 2000


def solving_chance(ease):
    return 1 / (1 + np.exp(-ease))


def coverage(differences, truth):
    intervals = (paired_interval(row, 1.0) for row in differences.tolist())
    return np.mean([low <= truth <= high for low, high in intervals])


@pytest.mark.parametrize("samples", [1, 8])
@pytest.mark.parametrize("tasks", [32, 200])
@pytest.mark.parametrize("gain", [0.0, 0.5, 2.0])
def test_coverage_when_tasks_differ_in_difficulty(samples, tasks, gain):
    random = np.random.default_rng([samples, tasks])
    population = random.normal(0, 1.5, 100_000)
    truth = np.mean(solving_chance(population + gain) - solving_chance(population))
    ease = random.choice(population, (SIMULATIONS, tasks))
    before = random.binomial(samples, solving_chance(ease))
    after = random.binomial(samples, solving_chance(ease + gain))
    assert 0.93 <= coverage((after - before) / samples, truth) <= 0.97


def test_coverage_of_small_differences_in_a_graded_reward():
    differences = np.random.default_rng(0).normal(0.01, 0.02, (SIMULATIONS, 50))
    assert 0.93 <= coverage(differences, 0.01) <= 0.97


def test_the_interval_has_a_width_when_no_task_differs_and_stays_within_what_is_possible():
    assert paired_interval([0.0] * 18, 1.0) == pytest.approx((-0.098, 0.098))
    assert paired_interval([1.0], 1.0)[1] == 1
