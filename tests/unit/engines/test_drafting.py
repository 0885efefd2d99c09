"""Draft tokens come from the sequence's own past."""

from array import array

from freewheel.engines.embedded.drafting import propose_draft


def draft(*tokens):
    return list(propose_draft(array("i", tokens)))


def test_a_draft_is_what_followed_the_longest_recent_match():
    assert draft(1, 2, 3, 4, 5, 6, 9, 3, 4, 7, 8, 3, 4) == [7, 8]
    assert draft(1, 2, 3, 4, 5, 6, 9, 3, 4, 7, 1, 2, 3, 4) == [5, 6, 9, 3]


def test_without_a_match_there_is_no_draft():
    assert draft(1, 2, 3, 4) == []
    assert draft(1) == []
