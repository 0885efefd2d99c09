"""Every part of a message counts towards its size."""

import json

import pytest

from freewheel.chat.oversize import KEPT_CHARACTERS, as_stored, is_oversized

HUGE = "word " * 100_000


@pytest.mark.parametrize(
    "part",
    [
        {"reasoning_content": HUGE},
        {"tool_calls": [{"function": {"name": "note", "arguments": json.dumps({"text": HUGE})}}]},
        {"tool_calls": [{"function": {"name": "note", "arguments": {"text": HUGE}}}]},
    ],
    ids=["reasoning", "arguments as text", "arguments as a table"],
)
def test_reasoning_and_arguments_count_towards_the_size(part):
    messages = [{"role": "assistant", "content": "Here."} | part]
    assert is_oversized(messages, 1000)
    assert not is_oversized(messages, 100_000)
    (kept,) = as_stored(messages, 1000)
    assert len(json.dumps(kept)) < KEPT_CHARACTERS + 200
    assert kept["content"].startswith("Here.") and kept["content"].endswith("characters cut]")
