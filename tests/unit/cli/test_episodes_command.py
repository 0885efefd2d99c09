"""The rows of `freewheel episodes`, which hide secrets unless it is given --raw."""

import json
import random
from contextlib import closing

import pytest
from typer.testing import CliRunner

from freewheel.cli.app import app
from freewheel.records import Episode, Task
from freewheel.redaction import Secrets
from freewheel.store.folder import RunFolder
from freewheel.store.run_store import RunStore

from support.traces import flattened, random_tree


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    monkeypatch.setattr("os.environ", {})


def test_changed_rows_are_marked_and_the_owner_can_have_them_as_stored(tmp_path, monkeypatch):
    monkeypatch.setattr("freewheel.store.episodes.KNOWN", Secrets(["opensesame"]))
    texts = ["it is opensesame", "it is gpt-4o-mini"]
    episodes = [Episode(Task({}), id, "a", final_text=text) for id, text in enumerate(texts)]
    with closing(RunStore(RunFolder(tmp_path))) as run_store:
        run_store.ledger.add_evaluated(episodes, 0, "val")

    def printed(flag):
        result = CliRunner().invoke(app, ["episodes", str(tmp_path), "--eval", "val", flag])
        rows = map(json.loads, result.stdout.splitlines())
        return [(row["final_text"], row["redacted"]) for row in rows], result.stderr

    rows, note = printed("--jsonl")
    assert rows == [("it is (hidden)", True), (texts[1], False)]
    assert "in 1 of the rows" in note and "--raw" in note
    assert printed("--raw") == ([(text, False) for text in texts], "")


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


def test_each_trace_is_printed_whole_or_else_none_is(tmp_path):
    traces = random_tree(random.Random(0), 6, [3, 4, 5])
    messages = [{"role": "user", "content": text} for text in ("first", "second", "third")]
    episode = Episode(Task({}), source="a", messages=messages, traces=traces, branches=[(1, None), (2, 0)])
    with closing(RunStore(RunFolder(tmp_path))) as run_store:
        run_store.ledger.add_evaluated([episode], 0, "val")

    def printed(*flags):
        return CliRunner().invoke(app, ["episodes", str(tmp_path), "--eval", "val", *flags]).stdout

    row = json.loads(printed("--jsonl"))
    names = ("tokens", "action_mask", "logprobs", "versions")
    assert any(trace.inherited for trace in traces)
    assert row.pop("traces") == [
        {name: list(getattr(flattened(trace), f"own_{name.removeprefix('action_')}")) for name in names}
        for trace in traces
    ]
    assert row == json.loads(printed("--no-tokens")) == json.loads(printed("--jsonl", "--no-tokens"))
    assert row["branches"] == [[1, None], [2, 0]]
    transcript = " ".join(printed().split())
    assert "another conversation.) user second (The agent goes on from message 1.) user third" in transcript
