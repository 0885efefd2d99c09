"""The python, search and data environments, with a real sandbox, index and database."""

import asyncio
import json
import os
import socket
from contextlib import AsyncExitStack

import psutil
import pytest

import freewheel as fw
from freewheel.chat.hermes import format_call
from freewheel.config.loading import load_recipe
from freewheel.envs.builtin.data.env import Data
from freewheel.envs.builtin.python.env import Python
from freewheel.envs.builtin.search.env import Search
from freewheel.records import Episode, Task
from freewheel.rewards.verifiers import exact_match, f1, same_maths, same_value
from freewheel.rollout.scripted import demonstration, play_script, saying

from support.chats import make_task_source
from support.runs import RunFiles, freewheel, needs_sandbox
from support.servers import serving

TASK = {"question": "What is it?", "answer": "42"}


def play_all(env, scripts, tasks=None, **options):
    async def main():
        async with AsyncExitStack() as cleanup:
            task_source = await make_task_source(env, cleanup, options=options, max_turns=30)
            episodes = [Episode(Task(task)) for task in tasks or [TASK] * len(scripts)]
            for episode, script in zip(episodes, scripts, strict=True):
                await play_script(task_source, episode, script, scored=True)
            return episodes

    return asyncio.run(main())


def results(env, tool, argument, values, **options):
    (episode,) = play_all(env, [saying(format_call(tool, {argument: each}) for each in values)], **options)
    assert episode.error is None and not psutil.Process().children(recursive=True)
    return [each.result for each in episode.tool_calls]


def run_code(*snippets, **options):
    return results(Python, "python", "code", snippets, **options)


@pytest.mark.parametrize(
    ("env", "options", "best"),
    [pytest.param(Python, {}, 1, marks=needs_sandbox), (Search, {"citations": True}, 2), (Data, {}, 1)],
)
def test_demonstrations_solve_the_generated_tasks_and_the_splits_are_apart(env, options, best):
    train, val = env.tasks("train", options), env.tasks("val", options)
    assert len(val) == 48 and not {row["question"] for row in train} & {row["question"] for row in val}
    episodes = play_all(env, [demonstration] * 18, val[:18], **options)
    assert [each.reward for each in episodes] == [best] * 18
    assert all(each.tool_calls and not any(call.error for call in each.tool_calls) for each in episodes)


@pytest.mark.parametrize(
    ("env", "tool", "arguments"),
    [
        pytest.param(Python, "python", {"code": "print(42)"}, marks=needs_sandbox),
        (Data, "sql", {"query": "SELECT 42"}),
    ],
)
def test_an_answer_that_only_a_tool_printed_earns_nothing(env, tool, arguments):
    turn = format_call(tool, arguments)
    episodes = play_all(env, [saying([turn, "41"]), saying([f"42\n{turn}"]), saying([turn, "42"])])
    assert "42" in episodes[0].tool_calls[0].result
    assert [each.reward for each in episodes] == [0, 0, 1]


@pytest.mark.parametrize(
    ("verifier", "answer", "truth", "score"),
    [
        (same_maths, "So it is $\\boxed{\\frac{2}{4}}$.", "1/2", 1),
        (same_maths, "0.5", "\\frac{1}{2}", 1),
        (same_maths, "\\boxed{1} or \\boxed{2}", "2", 0),
        (same_maths, "1, 2", "2", 0),
        (same_maths, "", "0", 0),
        (same_maths, "6*7", "42", 0),
        (same_maths, "\\boxed{\\binom{7}{2}}", "21", 0),
        (same_maths, "1/3+1/6", "1/2", 0),
        (same_maths, ".5", "1/2", 1),
        (same_maths, "\\boxed{x = 1,042}, so \\boxed{x = 1,042}", "1042", 1),
        (same_maths, "\\boxed{\\sqrt{8}}", "2\\sqrt{2}", 1),
        (exact_match, "5", "-5", 0),
        (exact_match, "C", "C++", 0),
        (exact_match, "US, 1000", "U.S. 1,000", 1),
        (exact_match, "The  Hague.", "hague", 1),
        (exact_match, "", "A", 0),
        (exact_match, "the", "A", 0),
        (f1, "new york city", "York", 0.5),
        (same_value, "1,234.0", "1234", 1),
        (same_value, "1234.4", "1234", 0),
        (same_value, "3.14159", "3.14", 1),
        (same_value, "-3", "3", 0),
    ],
)
def test_verifiers(verifier, answer, truth, score):
    assert verifier(answer, truth) == score


@needs_sandbox
def test_code_keeps_its_variables_and_its_errors_go_to_the_model():
    assert run_code(
        "x = 6", "x * 7", "y = 1\n1 / 0", "input()", "exit()", "open('f', 'w').write('hi'); x + y"
    ) == [
        "(nothing was printed)",
        "42",
        "Line 2: ZeroDivisionError: division by zero",
        "Line 1: EOFError: EOF when reading a line",
        "Line 1: SystemExit: None",
        "7",
    ]


@needs_sandbox
def test_code_reaches_no_network_no_file_and_no_secret_of_the_host(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    (tmp_path / "answers").write_text("42")
    with socket.create_server(("127.0.0.1", 0)) as server:
        connected, read, written, in_dev, environment, user = run_code(
            f"import os, socket, sys; socket.create_connection({server.getsockname()})",
            f"open({str(tmp_path / 'answers')!r}).read()",
            "open(sys.prefix + '/lib/new', 'w')",
            "open('/dev/shm/new', 'w')",
            "dict(os.environ)",
            "os.setuid(0)",
        )
    assert "ConnectionRefusedError" in connected and "FileNotFoundError" in read
    assert "Error" in written and "Error" in in_dev and "HOME" in environment and "hunter2" not in environment
    assert "Error" in user


@needs_sandbox
def test_code_is_held_to_its_limits():
    forks = "import os, time\nn = 0\ntry:\n  while n < 50:\n    os.fork() or time.sleep(100)\n    n += 1\n"
    forks += "except OSError: print(n)"
    fills = "for n in range(9): open(f'f{n}', 'wb', 0).write(bytes(500_000))"
    memory, output, disk, processes, spun, after, ended = run_code(
        *(
            "bytearray(2**30)",
            "print('x' * 10**6)",
            fills,
            forks,
            "while True: pass",
            "n",
            "import os; os._exit(0)",
        ),
        seconds=3,
        memory_mb=256,
        output=100,
        processes=4,
        scratch_mb=1,
    )
    assert "MemoryError" in memory and output == "x" * 50 + "\n[999901 bytes cut]\n" + "x" * 49
    assert "No space left" in disk and processes == "3"
    assert "ran for over 3 s" in spun and "NameError" in after and "ended the interpreter" in ended
    assert not [
        each
        for each in psutil.process_iter(["cmdline"])
        if str(256 * 2**20) in "".join((each.info["cmdline"] or [])[-1:])
    ]


def test_without_a_sandbox_code_runs_only_if_the_recipe_says_so(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(fw.InputError, match=r'Install bubblewrap, .* sandbox = "none"'):
        run_code("1")
    (folder,) = run_code("import os; print(os.getcwd())", sandbox="none")
    assert "freewheel-" in folder and not os.path.exists(folder)


def test_a_users_corpus_is_searched_and_citations_must_hold_the_answer(tmp_path):
    (tmp_path / "docs.csv").write_text(
        "id;title;text\n007;Life;The number is 42.\nb;Cats;Cats purr. 420 do.\n"
    )
    options = {"corpus": str(tmp_path / "docs.csv"), "citations": True, "snippet": 10}
    assert results(Search, "search", "query", ["purr", "zebra"], **options) == [
        "[b] Cats: Cats purr....",
        "Nothing was found.",
    ]
    read = [format_call("read", {"id": name}) for name in ("007", "b")]
    answers = ["42 [007]", "42 [b]", "41 [007]", "42 [007] [b] [c] [d]"]
    episodes = play_all(
        Search, [*(saying([*read, each]) for each in answers), saying(["42 [007]"])], **options
    )
    assert [tuple(each.reward_parts.values()) for each in episodes] == [
        (1, 1),
        (1, 0),
        (0, 0),
        (1, 0),
        (1, 0),
    ]
    assert episodes[0].touched == Search.resources(options) == ["007", "b"]


def test_a_users_retriever_is_retried_and_its_passages_can_be_read():
    answers = iter([(503, {}, {}), (200, {"results": [{"id": 5, "text": "It is 42 today."}]}, {})])
    turns = [format_call("search", {"query": "it"}), format_call("read", {"id": "5"}), "42 today"]
    with serving(lambda _: next(answers)) as server:
        (episode,) = play_all(Search, [saying(turns)], retriever=server.url, metric="f1", snippet=5)
    assert server.requests[0]["body"] == {"query": "it", "k": 3}
    assert [(each.result, each.retries) for each in episode.tool_calls] == [
        ("[5] It is...", 1),
        ("[5] It is 42 today.", 0),
    ]
    assert episode.reward == pytest.approx(2 / 3)


@pytest.fixture
def files(tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / "2024 it's [new].csv").write_text("code;size\n007;2\n010;3\n")
    (tmp_path / "files" / "notes.txt").write_text("hunter2")
    (tmp_path / "secret.csv").write_text("word\nhunter2\n")
    return str(tmp_path / "files")


def test_sql_reads_a_users_files(files):
    table = "t2024_it_s__new_"
    assert results(Data, "describe", "table", [table], files=files)[0].endswith(
        "code | size\n007 | 2\n010 | 3"
    )
    queries = [
        f"SELECT code, code, NULL AS n FROM {table} ORDER BY size DESC;",
        "SELECT nope",
        "SELECT count(*) FROM range(10000000000000) WHERE hash(range) = 1",
    ]
    some, wrong, slow = results(Data, "sql", "query", queries, files=files, rows=1, seconds=1)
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
    for result in results(Data, "sql", "query", queries, files=files):
        assert result.startswith("Error") and "hunter2" not in result
    assert not list(tmp_path.glob("out*"))


def test_the_agents_paths_are_relative_to_the_recipe(tmp_path):
    text = '[model]\nname = "tiny"\n[[source]]\nenv = "data"\noptions = {files = "a"}\n'
    text += '[[eval]]\noptions = {files = "b"}'
    (tmp_path / "recipe.toml").write_text(text)
    recipe = load_recipe(tmp_path)
    assert [each.options["files"] for each in (*recipe.source, *recipe.eval)] == [
        str(tmp_path / each) for each in "ab"
    ]


@pytest.mark.parametrize(
    ("recipe", "tool"),
    [pytest.param("python", "python", marks=needs_sandbox), ("search", "search"), ("data", "list_files")],
)
@pytest.mark.long
def test_an_agents_recipe_trains_end_to_end(tmp_path, recipe, tool):
    warm_start = f'warm_start={{source = "{recipe}", episodes = 6, steps = 50, lr = 1e-2, batch_size = 3}}'
    small = [
        "model.name=tiny",
        "run.steps=2",
        "trainer.threads=1",
        "rollout.temperature=0.2",
        "eval.val.max_tasks=2",
    ]
    freewheel("train", recipe, warm_start, *small, "source.0.options.example=false", f"run.dir={tmp_path}")
    run = RunFiles(tmp_path)
    run.assert_counts_add_up()
    assert not run.summary["episodes"]["failed"] and len(run.evaluations) == 2
    assert json.loads((tmp_path / "usage.json").read_text())[recipe]["tools"][tool] > 0
