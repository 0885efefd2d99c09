import math

from pytest import approx

from freewheel.algorithms.diagnostics import explained_variance, kl_estimate


def test_diagnostics_by_hand():
    assert kl_estimate([math.log(2), 0], [0, 0]) == approx((1 - math.log(2)) / 2)
    assert explained_variance([0, 0.5], [0, 1]) == approx(0.75)
    assert explained_variance([0, 0.5], [1, 1]) == 0
