"""How far two sequences agree, without a Python step for each item."""

from collections.abc import Sequence


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Both must be of one type, such as `str`, `list` or `array`, so that their slices can be equal."""
    agreed = 0
    end = min(len(first), len(second))
    if first[:end] == second[:end]:
        return end
    # A binary search: the first difference is at `agreed` or later, and before `end`.
    while end - agreed > 1:
        middle = (agreed + end) // 2
        if first[agreed:middle] == second[agreed:middle]:
            agreed = middle
        else:
            end = middle
    return agreed


def unfinished_start(text: str, marker: str) -> int:
    """Where `text` ends in a beginning of `marker`, which more text could finish. Its length if nowhere."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start
