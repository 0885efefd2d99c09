"""What a step's metrics say about each tool."""

from freewheel.monitoring.usage import tool_metrics
from freewheel.records import Episode, Task, ToolCall


def test_a_tools_metrics():
    def episode(source, reward, *calls):
        return Episode(Task({}), source=source, reward=reward, tool_calls=list(calls))

    episodes = [
        episode("a", 1.0, ToolCall("t", {}, seconds=1, retries=2), ToolCall("t", {}, error=True, seconds=2)),
        episode("a", 0.25, ToolCall("made_up", {}, valid=False)),
        episode("a", 0.75),
        episode("a", None, ToolCall("t", {}, seconds=30, fault="timeout")),
        episode("b", 9.0),
    ]
    assert {
        key.removeprefix("tools/t/"): value
        for key, value in tool_metrics(episodes, {"a": ["t"], "b": []}).items()
    } == {
        "calls": 3,
        "errors": 1,
        "faults": 1,
        "retries": 2,
        "episode_share": 2 / 4,
        "seconds_p50": 2,
        "seconds_p99": 30,
        "reward_with": 1.0,
        "reward_without": 0.5,
    }
