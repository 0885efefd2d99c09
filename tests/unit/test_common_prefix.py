"""The length of a common prefix, for every place at which two sequences can differ."""

from array import array

import pytest

from freewheel.common_prefix import common_prefix_length


@pytest.mark.parametrize("kind", [list, bytes, lambda items: array("i", items)])
def test_it_is_the_index_of_the_first_difference_or_the_shorter_length(kind):
    for length in range(20):
        whole = kind(range(length))
        for agreed in range(length + 1):
            assert common_prefix_length(whole, whole[:agreed]) == agreed
            assert common_prefix_length(whole, kind([*range(agreed), 99, *range(agreed + 1, 12)])) == agreed
