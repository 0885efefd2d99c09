"""An entry of the registry behaves the same under any name."""

import pytest

from freewheel.config.algorithm_registry import ADVANTAGES, OBJECTIVES
from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.workers.trainer_memory import persistent_bytes


@pytest.fixture(autouse=True)
def copies(monkeypatch):
    for table in (ADVANTAGES, OBJECTIVES):
        for name, spec in list(table.items()):
            monkeypatch.setitem(table, f"my-{name}", spec)


@pytest.mark.parametrize(
    ("parts", "problem"),
    [
        ({"objective": "my-gspo", "advantage": "my-gae"}, '"my-gspo" has one advantage for a sequence'),
        ({"objective": "my-gspo", "correction": "m2po"}, '"my-gspo" never uses'),
        ({"advantage": "my-gae", "segment_tokens": 8}, '"my-gae" runs across a whole episode'),
        ({"advantage": "my-segment-value"}, '"my-segment-value" needs segments'),
    ],
)
def test_parts_that_do_not_fit_are_refused(parts, problem):
    with pytest.raises(ValueError, match=problem):
        AlgorithmSettings(**parts)


def test_memory_is_reserved_for_a_moving_average():
    copy = persistent_bytes(AlgorithmSettings(objective="my-ewma"), None)
    assert copy == persistent_bytes(AlgorithmSettings(objective="ewma"), None)
    assert copy > persistent_bytes(AlgorithmSettings(), None)
