"""Finding an answer's words in a passage, in any script."""

import pytest

from freewheel.rewards.words import contains_answer


@pytest.mark.parametrize(
    ("passage", "truth", "expected"),
    [
        ("长江是中国最长的河流。", "长江", True),
        ("它建于1998年。", "1998", True),
        ("서울은 대한민국의 수도이다.", "서울", True),
        ("It is in Paris's centre.", "Paris", True),
        ("Cats purr. 420 do.", "42", False),
        ("वह दान देता है", "दिन", False),
        ("Take a vitamin.", "Vitamin A", False),
        ("Anything.", "?", False),
    ],
)
def test_a_passage_holds_an_answer(passage, truth, expected):
    assert contains_answer(passage, truth) == expected
