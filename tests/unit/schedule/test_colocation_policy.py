from pytest import approx

from freewheel.schedule.colocation_policy import ColocationPolicy


def test_the_trainer_generates_at_once_only_when_the_wait_beats_the_switch():
    policy = ColocationPolicy()
    for _ in range(20):
        policy.note_switch(2.0)
        policy.note_wait(0.5)
    assert policy.delay == approx(2.0, abs=0.01)
    for _ in range(3):
        policy.note_wait(6.0)
    assert policy.delay == 0
