"""An agent's episode whose contexts were rewritten, in a real browser."""

from playwright.sync_api import expect

from freewheel.records import Trace

from support.browsing import dashboard_in_thread
from support.stored_runs import StoredRun


def extended(trace, context, action):
    trace.add_context(context)
    trace.add_turn([action], [-1.0], [0])
    return trace


def test_its_turns_are_told_from_repeated_ones_and_a_context_unfolds_whole(tmp_path, tab):
    first = extended(Trace(), [1, 2, 3], 4)
    second = extended(Trace(first, 2), [5, 6], 7)
    third = extended(Trace(second, 3), [8], 9)
    messages = [
        {"role": "user", "content": "Begin"},
        {"role": "assistant", "content": "One"},
        {"role": "user", "content": "Help"},
        {"role": "assistant", "content": "An example", "weight": 0},
        {"role": "user", "content": "Now you"},
        {"role": "assistant", "content": "Two"},
        {"role": "user", "content": "Go on"},
        {"role": "assistant", "content": "Three"},
    ]
    run = StoredRun(tmp_path / "run")
    fields = {"messages": messages, "branches": [(2, None), (6, 1)], "turn_rewards": [0.0, 0.0, 1.0]}
    run.step(run.group(1.0, traces=[first, second, third], **fields))
    with dashboard_in_thread(run.end().path) as address:
        tab.open(address, "episodes?episode=0")
        roles = tab.find(".message.assistant .role").all_text_contents()
        assert roles == ["Turn 1", "assistant", "Turn 2", "Turn 3"]
        assert tab.find(".branch").all_text_contents() == [
            "The agent begins another conversation.",
            "The agent goes on from message 2 (assistant): “One”",
        ]

        tab.click(".segments >> text=Tokens")
        assert tab.find(".trace").all_text_contents() == ["1 2 3 v04 ", "5 6 v07 ", "8 v09 "]
        tab.click("text=It begins with the first 3 tokens of context 2")
        expect(tab.find("details .trace")).to_have_text("1 2 5")
