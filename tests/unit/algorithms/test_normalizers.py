import torch
from pytest import approx

from freewheel.algorithms.normalizers import by_constant, per_sequence, per_token


def test_normalizers():
    assert per_token(torch.tensor([1, 3]), 9).tolist() == approx([0.25, 0.25])
    assert per_sequence(torch.tensor([1, 4]), 9).tolist() == approx([0.5, 0.125])


def test_the_constant_normaliser_by_hand():
    assert by_constant(torch.tensor([1, 30]), 50).tolist() == approx([0.01, 0.01])
