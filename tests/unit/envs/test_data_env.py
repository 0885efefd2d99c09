"""The data environment on a user's files, with a real database."""

import pytest

from freewheel.config.loading import load_recipe
from freewheel.envs.builtin.data.env import Data

from support.builtin_envs import tool_results


@pytest.fixture
def files(tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / "2024 it's [new].csv").write_text("code;size\n007;2\n010;3\n")
    (tmp_path / "files" / "notes.txt").write_text("hunter2")
    (tmp_path / "secret.csv").write_text("word\nhunter2\n")
    return str(tmp_path / "files")


def test_sql_reads_a_users_files(files):
    table = "t2024_it_s__new_"
    (description,) = tool_results(Data, "describe", "table", [table], files=files)
    assert description.endswith("code | size\n007 | 2\n010 | 3")
    queries = [
        f"SELECT code, code, NULL AS n FROM {table} ORDER BY size DESC;",
        "SELECT nope",
        "SELECT count(*) FROM range(10000000000000) WHERE hash(range) = 1",
    ]
    some, wrong, slow = tool_results(Data, "sql", "query", queries, files=files, rows=1, seconds=1)
    assert some.splitlines()[1:] == ["010 | 010 | NULL", "[only the first 1 rows are shown]"]
    assert wrong.startswith("Error: Binder Error") and "ran for over 1 s" in slow


def test_sql_changes_nothing_and_reaches_no_other_file(files, tmp_path):
    queries = [
        f"FROM '{tmp_path}/secret.csv'",
        f"FROM read_text('{files}/notes.txt')",
        f"FROM glob('{tmp_path}/*')",
        f"COPY (SELECT 1) TO '{tmp_path}/out.csv'",
        f"ATTACH '{tmp_path}/out.db'",
        "SET enable_external_access = true",
        "SELECT 1; DROP TABLE t2024_it_s__new_",
        "CREATE TEMP TABLE note AS SELECT 1",
        "FROM self",
        "FROM enable_logging()",
    ]
    for result in tool_results(Data, "sql", "query", queries, files=files):
        assert result.startswith("Error") and "hunter2" not in result
    assert not list(tmp_path.glob("out*"))


def test_the_agents_paths_are_relative_to_the_recipe(tmp_path):
    text = '[model]\nname = "tiny"\n[[source]]\nenv = "data"\noptions = {files = "a"}\n'
    text += '[[eval]]\noptions = {files = "b"}'
    (tmp_path / "recipe.toml").write_text(text)
    recipe = load_recipe(tmp_path)
    assert [source.options["files"] for source in (*recipe.source, *recipe.eval)] == [
        str(tmp_path / name) for name in "ab"
    ]
