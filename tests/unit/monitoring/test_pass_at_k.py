from pytest import approx

from freewheel.monitoring.eval_scores import interval, pass_at


def test_pass_at_k_and_intervals_by_hand():
    assert [pass_at(k, [1, 0, 0, 0]) for k in (1, 2, 4)] == approx([0.25, 0.5, 1])
    assert interval([1.0] * 8 + [0.0] * 2) == approx((0.4902, 0.9433), abs=1e-4)
    assert interval([0.2, 0.4, 0.6]) == approx((0.4 - 0.2263, 0.4 + 0.2263), abs=1e-4)
