"""Guesses how a sequence goes on from its own past, since agents repeat formats and copy values."""

from array import array

SEARCHED_TOKENS = 4096
MATCH_LENGTHS = (8, 4, 2)


def guess(tokens: "array[int]") -> "array[int]":
    """What followed the last time that its ending appeared. A longer match earns a longer guess."""
    recent = tokens[-SEARCHED_TOKENS:]
    text, size = recent.tobytes(), recent.itemsize
    for length in MATCH_LENGTHS:
        found = text.rfind(text[-length * size :], 0, -size)
        if found >= 0 and found % size == 0:
            start = found // size + length
            return recent[start : start + length]
    return recent[:0]
