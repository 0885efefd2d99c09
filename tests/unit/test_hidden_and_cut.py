"""Old rows hide their recipe's secrets, and every part of a message counts towards its size."""

import json
from contextlib import closing

import pytest
from test_hiding import RunStore
from typer.testing import CliRunner

from freewheel.chat.oversize import KEPT_CHARACTERS, as_stored, is_oversized
from freewheel.cli.commands import app
from freewheel.records import Episode, Task
from freewheel.store.folder import RunFolder

HUGE = "word " * 100_000


def test_a_row_that_lists_no_secrets_hides_those_of_its_recipe(tmp_path):
    key = "Zq81hTr55kLmn0pw7Xc"
    folder = RunFolder(tmp_path)
    with closing(RunStore(folder)) as run_store:
        run_store.ledger.add_evaluated([Episode(Task({}), source="a", final_text=f"it is {key}")], 0, "val")
    folder.recipe.write_text(f'[[source]]\nname = "a"\nenv = "a.py:A"\noptions.api_key = "{key}"\n')

    def printed(flag):
        return CliRunner().invoke(app, ["episodes", str(tmp_path), "--eval", "val", flag])

    row = json.loads(printed("--jsonl").stdout)
    assert (row["final_text"], row["redacted"]) == ("it is (hidden)", True)
    folder.recipe.write_text("[[")
    assert printed("--jsonl").exit_code != 0
    assert key in printed("--raw").stdout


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
