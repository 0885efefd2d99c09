from freewheel.trainer.packing import Pack

from support.models import (
    CPU,
    trace_of,
)


def test_a_shared_prefix_is_packed_once():
    pack = Pack(
        {
            (0, 0): trace_of([1, 2, 3], [4, 5]),
            (1, 0): trace_of([1, 2, 3], [6, 7]),
            (2, 0): trace_of([1, 2, 3], [4, 5]),
        },
        CPU,
    )
    assert pack.tokens_T.tolist() == [1, 2, 3, 4, 6]
    assert pack.positions_T.tolist() == [0, 1, 2, 3, 3]
    assert pack.predictors_R.tolist() == [2, 3, 4]
    assert pack.actions_A.tolist() == [4, 5, 4, 5, 6, 7]
