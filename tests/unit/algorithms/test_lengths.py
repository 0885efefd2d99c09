from pytest import approx

from freewheel.algorithms.lengths import overlong_share, segment_sizes
from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.trainer.advantages import Advantages

from support.models import (
    make_record,
    trace_of,
)
from support.training import planned_step


def test_segments_take_whole_turns_and_their_advantages_stop_summing_to_zero():
    # New tokens by turn: 2, 3 + 1, 4 + 2, 9 + 1.
    long = trace_of([1] * 20, [2] * 2, [1] * 3, [2], [1] * 4, [2] * 2, [1] * 9, [2])
    assert [segment_sizes(long, budget) for budget in (None, 22, 12, 6, 1)] == [
        [6],
        [6],
        [5, 1],
        [3, 2, 1],
        [2, 1, 2, 1],
    ]
    traces = [[long], [trace_of([1], [2])]]

    def advantages(**settings):
        return Advantages(
            AlgorithmSettings(name="dr-grpo", segment_tokens=6, **settings),
            make_record(traces, [0.0, 1.0]),
            traces,
        )

    assert advantages().metrics == approx(
        {"segments": 2, "baseline_residual": abs(3 * -0.5 + 0.5) / 0.5**0.5}
    )
    assert advantages(divide_by_segments=True).metrics == approx({"segments": 2, "baseline_residual": 0})


def test_the_overlong_penalty_ramps_up_over_the_last_fifth_of_a_limit():
    shares = [overlong_share([trace_of([1], [2] * length)], 100, 1000, 0.2) for length in (80, 90, 100)]
    assert shares == approx([0, 0.5, 1])
    assert overlong_share([trace_of([1] * 949, [2])], 100, 1000, 0.2) == approx(0.75)
    traces = [[trace_of([1], [2] * length)] for length in (10, 48, 44, 10)]
    record = planned_step(traces, [1.0, 1.0, 1.0, 0.0], "algorithm.name=dapo")
    assert [*map(sum, record.rewards)] == approx([1, 0, 1 - (44 - 38.4) / 9.6, 0])
