import pytest
from pytest import approx

from freewheel.config.sections.schedule import ScheduleSettings
from freewheel.schedule.colocation_policy import ColocationPolicy


def test_the_trainer_generates_at_once_only_when_the_wait_beats_the_switch():
    policy = ColocationPolicy(ScheduleSettings(mode="hybrid"), has_engines=True)
    for _ in range(20):
        policy.note_switch(2.0)
        policy.note_wait(0.5)
    assert policy.delay == approx(2.0, abs=0.01)
    for _ in range(3):
        policy.note_wait(6.0)
    assert policy.delay == 0


@pytest.mark.parametrize(
    ("mode", "has_engines", "lends", "has_trials"),
    [
        ("async", True, False, False),
        ("async", False, True, False),
        ("sync", True, True, False),
        ("hybrid", False, True, False),
        ("hybrid", True, True, True),
    ],
)
def test_only_a_hybrid_run_with_other_engines_has_a_choice(mode, has_engines, lends, has_trials):
    policy = ColocationPolicy(ScheduleSettings(mode=mode), has_engines=has_engines)
    assert policy.lends == lends
    assert (policy.trials is not None) == has_trials
