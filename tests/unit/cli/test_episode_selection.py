"""`freewheel episodes` selects episodes, and prints them as supervised data."""

import json
from contextlib import closing

import pytest
from typer.testing import CliRunner

from freewheel.cli.app import app
from freewheel.cli.chat_rows import conversations_of
from freewheel.records import AddedTool, Episode, Task, ToolCall
from freewheel.rollout.demonstrations import read_conversations
from freewheel.store.folder import RunFolder
from freewheel.store.run_store import RunStore

LOOK = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}
JUMP = {"type": "function", "function": {"name": "jump", "parameters": {"type": "object"}}}
CALL = {"id": "call_0", "type": "function", "function": {"name": "look", "arguments": '{"at": "é"}'}}
# The group, the state, the reward, the ending, and whether it called a tool. Its id is its place here.
EPISODES = [
    (0, "trained", 0.5, "answered", False),
    (0, "trained", 1.0, "finished", True),
    (0, "trained", 1.0, "answered", False),
    (1, "trained", 0.9, "max_tokens", False),
    (1, "trained", 0.2, "answered", True),
    (1, "failed", None, None, False),
    (2, "filtered", 0.0, "answered", False),
]


def said(role, content="", **more):
    return {"role": role, "content": content, **more}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = RunFolder(tmp_path_factory.mktemp("run"))
    with closing(RunStore(folder)) as run_store:
        for number, (group, state, reward, ending, has_call) in enumerate(EPISODES):
            episode = Episode(Task({"id": f"t{group}"}), number, "a", group, tools=[LOOK])
            episode.reward = reward
            episode.ending = ending
            episode.turn_rewards = [0.0]
            episode.messages = [said("user", str(number)), said("assistant", "Done.")]
            if has_call:
                episode.tool_calls = [ToolCall("look", {"at": "é"}), ToolCall("", {})]
                episode.messages[1:] = [said("assistant", tool_calls=[CALL]), said("tool", "Seen.")]
                episode.added_tools = [AddedTool(JUMP, 0)]
            run_store.ledger.start([episode])
            run_store.ledger.end([(episode, state)], group)
            if state == "trained":
                run_store.ledger.set_final_state([number], state, group + 1)
        for step in (0, 5):
            evaluated = [Episode(Task({}), step + number, "a", reward=number) for number in range(2)]
            run_store.ledger.add_evaluated(evaluated, step, "val")
    return folder.path


def invoke(run, flags):
    return CliRunner().invoke(app, ["episodes", str(run), *flags.split()])


def rows_of(run, flags):
    result = invoke(run, flags)
    assert result.exit_code == 0, result.exception
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize(
    ("flags", "ids"),
    [
        ("", [0, 1, 2, 3, 4, 5, 6]),
        ("--min-reward 0.9", [1, 2, 3]),
        ("--min-reward 0 --max-reward 0.5", [0, 4, 6]),
        ("--max-reward 0", [6]),
        ("--task t1", [3, 4, 5]),
        ("--ending answered", [0, 2, 4, 6]),
        ("--tool look", [1, 4]),
        ("--step 2", [3, 4]),
        ("--step 2 --state failed", [5]),
        ("--from-step 2", [3, 4, 5, 6]),
        ("--to-step 1", [0, 1, 2]),
        ("--best", [1, 3, 6]),
        ("--best --ending answered --min-reward 0.1", [2, 4]),
        ("--best --last 2", [3, 6]),
        ("--best --eval val", [1, 6]),
        ("--eval val --step 0", [0, 1]),
        ("--tool look --task t2", []),
    ],
)
def test_filters(run, flags, ids):
    assert [row["id"] for row in rows_of(run, f"--jsonl {flags}")] == ids


def test_rows_hold_the_tools_that_were_offered(run):
    assert [row["tools"] for row in rows_of(run, "--jsonl --to-step 1")] == [[LOOK], [LOOK, JUMP], [LOOK]]
    assert rows_of(run, "--jsonl --eval val")[0]["tools"] == []  # its prompt listed no schemas


def test_chat_rows_leave_out_what_was_cut_off_and_end_with_the_models_turn(run):
    rows = rows_of(run, "--chat --best")
    assert [row["messages"][0]["content"] for row in rows] == ["1", "4", "6"]
    call = CALL | {"function": {"name": "look", "arguments": {"at": "é"}}}
    assert rows[0] == {
        "messages": [said("user", "1"), said("assistant", tool_calls=[call])],
        "tools": [LOOK, JUMP],
    }
    assert len(rows_of(run, "--chat --ending max_tokens")) == 1
    assert invoke(run, "--chat --min-reward 5").stderr == "No episode matches.\n"


@pytest.mark.parametrize("form", ["--chat", "--jsonl"])
def test_rows_load_as_a_warm_starts_data(run, form, tmp_path):
    (tmp_path / "rows.jsonl").write_text(invoke(run, f"{form} --min-reward 1").stdout)
    first, second = read_conversations(tmp_path / "rows.jsonl")
    assert (first.schemas, second.schemas) == ([LOOK, JUMP], [LOOK])
    assert second.messages == [said("user", "2"), said("assistant", "Done.")]


def test_worked_examples_and_shared_turns_are_context():
    texts = ["example", "shown", "question", "first", "left", "second", "right", "third"]
    messages = [said(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)]
    episode = {
        "messages": messages,
        "turn_rewards": [0, 0, 1],
        "branches": [[6, 3]],
    }
    turns = [
        [(message["content"], message.get("weight", 1)) for message in conversation[1::2]]
        for conversation in conversations_of(episode)
    ]
    assert turns == [[("shown", 0), ("first", 1), ("second", 1)], [("shown", 0), ("first", 0), ("third", 1)]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tool lok", "look"),
        ("--tool xyz", "Choose from: look."),
        ("--min-reward 1 --max-reward 0", "--min-reward is above --max-reward"),
        ("--min-reward nan", "Give an ordinary number"),
        (f"--step {10**30}", "Give an ordinary number"),
        ("--step 1 --to-step 2", "not both"),
        ("--chat --jsonl", "not both"),
    ],
)
def test_bad_flags_are_explained(run, flags, message):
    assert message in str(invoke(run, flags).exception)
