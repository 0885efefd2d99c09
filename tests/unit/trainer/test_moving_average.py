import torch
from pytest import approx

from freewheel.trainer.moving_average import MovingAverage


def test_the_moving_average_of_0_1_2_with_beta_one_half():
    weight = torch.zeros(1)
    average = MovingAverage({"weight": weight})
    seen = [0.0]
    for value in (1, 2):
        weight.fill_(value)
        average.update(0.5)
        with average.swapped_in():
            seen.append(weight.item())
    assert seen == approx([0, 2 / 3, 10 / 7]) and weight.item() == 2
