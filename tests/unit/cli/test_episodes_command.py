"""`freewheel episodes` hides secrets, unless it is given --raw."""

import json
from contextlib import closing

import pytest
from typer.testing import CliRunner

from freewheel.cli.app import app
from freewheel.records import Episode, Task
from freewheel.redaction import Secrets
from freewheel.store.folder import RunFolder
from freewheel.store.run_store import RunStore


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
