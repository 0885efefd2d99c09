"""A warm start's excerpts, with templates that can't begin a conversation with a tool's result."""

from itertools import compress

import pytest

from freewheel.config.sections.warm_start import WarmStartSettings
from freewheel.rollout.demonstrations import Conversation
from freewheel.startup.warm_start import WarmStartBatches

from support.chats import template_source, user
from support.templates import make


def exchange(number):
    function = {"name": "go", "arguments": {"to": f"room{number}"}}
    call = {"id": f"call_{number}", "type": "function", "function": function}
    result = {"role": "tool", "tool_call_id": call["id"], "content": f"next: room{number + 1}"}
    return [{"role": "assistant", "content": "", "tool_calls": [call]}, result]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3_5_nothink", "gptoss", "gemma4"])
def test_an_excerpt_trains_on_its_own_turn_and_shows_the_result_before_it(template):
    renderer = make(template_source(template))
    conversation = Conversation([user("next: room0"), *exchange(0), *exchange(1), *exchange(2)], [])
    settings = WarmStartSettings(source="any", excerpt_steps=1, excerpt_turns=1, excerpt_batch_size=12)
    rooms = set()
    for (trace,) in next(iter(WarmStartBatches(settings, [conversation], renderer, 10**6, 0))):
        trained = renderer.vocabulary.decode(list(compress(trace.tokens, trace.action_mask)))
        (room,) = (f"room{number}" for number in range(3) if f"room{number}" in trained)
        assert f"next: {room}" in renderer.vocabulary.decode(trace.tokens)
        rooms.add(room)
    assert len(rooms) == 3
