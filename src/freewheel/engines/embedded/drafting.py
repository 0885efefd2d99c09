"""Draft tokens for speculative decoding, by n-gram lookup, since agents repeat formats and copy values."""

from array import array

SEARCHED_TOKENS = 4096
MATCH_LENGTHS = (8, 4, 2)


def propose_draft(tokens: "array[int]") -> "array[int]":
    """What followed the last time that the ending of `tokens` appeared. The draft is as long as the match."""
    recent = tokens[-SEARCHED_TOKENS:]
    # As bytes, so that the search runs in C.
    encoded = recent.tobytes()
    token_size = recent.itemsize
    for length in MATCH_LENGTHS:
        ending = encoded[-length * token_size :]
        offset = encoded.rfind(ending, 0, -token_size)
        if offset >= 0 and offset % token_size == 0:
            start = offset // token_size + length
            return recent[start : start + length]
    return recent[:0]
