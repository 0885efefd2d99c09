"""What the dashboard computes, at sizes and in corners that a short run never reaches."""

import json
import os
from contextlib import closing

import numpy as np
import pytest
from tokenizers import Tokenizer

from freewheel.dashboard.routes import run_query
from freewheel.dashboard.run_reader import watch
from freewheel.dashboard.server import HostHeaderCheck
from freewheel.errors import InputError
from freewheel.model.tiny_tokenizer import save_tiny_tokenizer
from freewheel.records import Episode, Task, ToolCall, Trace
from freewheel.redaction import Secrets
from freewheel.store import text_index
from freewheel.store.episodes import WAITING
from freewheel.store.files import append_lines, locked, write_lines
from freewheel.store.folder import RunFolder
from freewheel.store.readers import search
from freewheel.store.run_store import RunStore
from freewheel.store.tasks import TaskRecords

from support.stored_runs import StoredRun


@pytest.fixture
def run_store(tmp_path):
    with closing(RunStore(RunFolder(tmp_path))) as opened:
        yield opened


@pytest.fixture
def query(run_store):
    runs = watch([run_store.folder.path])
    return lambda name, **parameters: run_query(runs, name, parameters)


def store(run_store, episodes, state="trained", step=0):
    run_store.ledger.start(episodes)
    run_store.ledger.end([(episode, state) for episode in episodes], step)


def test_a_long_curve_is_downsampled_and_keeps_its_spike(run_store, query):
    values = {step: 100.0 if step == 1234 else 1.0 for step in range(1, 2001)}
    append_lines(
        run_store.folder.metrics, [{"step": step, "time": step, "x": x} for step, x in values.items()]
    )
    curve = query("curves", keys='["x"]')["x"]
    assert (curve["width"], curve["steps"]) == (5, list(range(5, 2001, 5)))
    spike = curve["steps"].index(1235)
    assert (curve["low"][spike], curve["values"][spike], curve["high"][spike]) == (1, 20.8, 100)
    zoomed = query("curves", keys='["x"]', first=1233, last=1235)["x"]
    assert zoomed == {"width": 1, "steps": [1233, 1234, 1235], "values": [1, 100, 1]}


def test_a_log_is_followed_through_half_a_line_and_a_rewrite(run_store, query):
    def values():
        return query("curves", keys='["x"]')["x"]["values"]

    path = run_store.folder.metrics
    line = json.dumps({"step": 1, "time": 1, "x": 1}) + "\n"
    path.write_text(line[:9])
    assert values() == []
    path.write_text(line)
    assert values() == values() == [1]
    write_lines(path, [{"step": step, "time": 1, "x": 7} for step in (1, 2)])
    assert values() == [7, 7] and query("run")["faults"] == []


def test_alerts_stay_open_until_they_clear(run_store, query):
    def open_after(kind, **details):
        run_store.journal.event(kind, "Something.", **details)
        return [alert.get("alarm", alert["kind"]) for alert in query("run")["alerts"]]

    assert open_after("alert", alarm="kl_spike") == ["kl_spike"]
    assert open_after("alert", alarm="greedy_gap") == ["kl_spike", "greedy_gap"]
    assert open_after("alert_cleared", alarm="kl_spike") == ["greedy_gap"]
    assert open_after("collapse") == ["greedy_gap", "collapse"]
    assert open_after("recovered") == ["greedy_gap"]


def test_a_run_is_running_while_its_lock_is_held(run_store, query):
    with locked(run_store.folder.path):
        assert query("run")["status"] == "running"
    assert query("run")["status"] == "crashed"
    (run_store.folder.path / ".lock").write_text("process 1 on another-machine")
    assert query("run")["status"] == "running"
    for log in run_store.folder.path.glob("*.jsonl"):
        os.utime(log, (0, 0))
    assert query("run")["status"] == "crashed"


@pytest.mark.parametrize("order", ["newest", "oldest", "highest", "lowest", "overpaid"])
@pytest.mark.parametrize("text", ["", 'Ü "5%'])
def test_pages_give_each_match_once_in_order(run_store, query, monkeypatch, order, text):
    monkeypatch.setattr(search, "FIRST_CANDIDATES", 10)
    monkeypatch.setattr(search, "CANDIDATES", 40)
    monkeypatch.setattr(text_index, "BLOCK_ROWS", 1)
    episodes = [
        Episode(
            Task({}),
            number,
            messages=[{"role": "user", "content": 'a ü "5% b' if number % 3 else 'a u "5% b'}],
            reward=number % 4 / 2 if number % 11 else None,
            audit=number % 5 / 4,
        )
        for number in range(150)
    ]
    store(run_store, episodes)
    rank = {
        "newest": lambda episode: -episode.id,
        "oldest": lambda episode: episode.id,
        "highest": lambda episode: (-episode.reward, -episode.id),
        "lowest": lambda episode: (episode.reward, -episode.id),
        "overpaid": lambda episode: (episode.audit - episode.reward, -episode.id),
    }[order]
    wanted = [episode for episode in episodes if episode.reward is not None or order in ("newest", "oldest")]
    found = []
    cursor = {}
    while True:
        page = query("episodes", order=order, text=text, **cursor)
        found += [row["id"] for row in page["episodes"]]
        if not page["next"]:
            break
        cursor = {"after": json.dumps(page["next"])}
    assert found == [episode.id for episode in sorted(wanted, key=rank) if not text or episode.id % 3]


def test_filters_take_whole_tool_names_and_the_step_whose_metrics_count_an_episode(run_store, query):
    names = ["look", "look_up", 'x"look']
    store(
        run_store,
        [Episode(Task({}), n, tool_calls=[ToolCall(name, {})]) for n, name in enumerate(names[:2])],
        "failed",
        4,
    )
    store(run_store, [Episode(Task({}), 2, tool_calls=[ToolCall(names[2], {})])], WAITING, 4)
    assert [row["id"] for row in query("episodes", tool="look")["episodes"]] == [0]
    assert [(row["id"], row["step"]) for row in query("episodes", first=5, last=5)["episodes"]] == [
        (1, 5),
        (0, 5),
    ]
    assert query("episodes", text="arguments")["episodes"] == []  # the stored form's own words are no text


def test_a_step_records_the_depth_of_the_buffer(run_store):
    run_store.ledger.open_group(0, "toy", Task({}))
    store(run_store, [Episode(Task({}), number, group=number // 3) for number in range(5)], WAITING)
    run_store.ledger.start([Episode(Task({}), 9)])
    row = run_store.journal.row(1, {"train/episodes": 2})
    assert (row["schedule/waiting"], row["schedule/running"]) == (3, 1)  # group 1 is in the step's batch


def test_the_task_map_ranks_tasks_and_gathers_many_into_rows(run_store, query):
    def play(step):
        episodes = [
            Episode(Task({"id": n}), n, source="ab"[n % 2], group=n, reward=n > 200 - 50 * step)
            for n in range(200)
        ]
        TaskRecords(run_store.database).add(
            episodes, {episode.id: episode.reward for episode in episodes}, step
        )

    play(1)
    assert query("map")["solved"] == 49
    play(2)
    whole = query("map")
    assert (whole["tasks"], whole["solved"], whole["height"], len(whole["rows"])) == (200, 99, 3, 67)
    assert np.sum([row["passes"] for row in whole["rows"]], 0).tolist() == [49, 99]
    rows = query("map", source="b", top=24, bottom=27)["rows"]
    assert [(row["task"], row["solved_at"], row["passes"]) for row in rows] == [
        ("199", 1, [1, 1]),
        ("101", 2, [0, 1]),
        ("103", 2, [0, 1]),
    ]
    assert query("map", source="none")["rows"] == []


def test_the_timeline_shares_out_spans_and_shows_the_step_under_way(run_store, query):
    rows = [{"step": step, "time": 10.0 * step, "time/step": 10.0, "train/episodes": 1} for step in (1, 2)]
    append_lines(run_store.folder.metrics, rows)
    spans = [("generating", 0, 15, 7.5), ("syncing", 15, 16, 1), ("generating", 20, 30, 10)]
    keys = ("worker", "activity", "start", "end", "busy")
    append_lines(run_store.folder.spans, [dict(zip(keys, ("engine", *span), strict=True)) for span in spans])
    (engine,) = query("devices", first=2, last=2)["workers"]
    assert [engine["shares"][name] for name in ("generating", "syncing", "idle")] == [0.25, 0.1, 0.65]
    assert engine["slices"]["generating"] == [50] * 400 + [0] * 400
    assert query("devices")["end"] == 30


def test_a_character_that_spans_tokens_is_decoded_whole(run_store, query):
    folder = run_store.checkpoints.path(0)
    folder.mkdir(parents=True)
    save_tiny_tokenizer(folder)
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode("a€ <|im_end|>").ids
    trace = Trace()
    trace.add_turn(ids, [float("-inf")] * len(ids), [0] * len(ids))
    store(run_store, [Episode(Task({}), traces=[trace])])
    (decoded,) = query("tokens", id=0)["traces"]
    assert decoded["pieces"] == ["a", "", "", "€", " ", "<|im_end|>"] and decoded["logprobs"][0] is None


def test_a_trace_is_sent_without_what_it_inherits_although_a_secret_begins_there(
    run_store, query, monkeypatch
):
    monkeypatch.setattr("freewheel.store.episodes.KNOWN", Secrets(["opensesame"]))
    folder = run_store.checkpoints.path(0)
    folder.mkdir(parents=True)
    save_tiny_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def extended(trace, context, turn):
        trace.add_context(tokenizer.encode(context).ids)
        trace.add_turn(tokenizer.encode(turn).ids, [-1.0], [4])
        return trace

    first = extended(Trace(), "The word that you need is opening", "?")
    second = extended(Trace(first, 30), "sesame.", "!")
    store(run_store, [Episode(Task({}), traces=[first, second], final_text="opensesame")])
    root, child = query("tokens", id=0)["traces"]
    assert (root["parent"], root["inherited"], child["parent"], child["inherited"]) == (None, 0, 0, 30)
    assert child["pieces"] == ["(hidden)", "", "", "", "", "", ".", "!"]
    assert child["tokens"][:6] == [-1] * 6 and child["versions"] == [-1] * 7 + [4]


def test_a_server_on_the_network_allows_addresses_and_its_own_names_only():
    guard = HostHeaderCheck(None, {"localhost", "box"}, is_local=False)
    hosts = ("BOX:8642", "192.0.2.1:8642", "localhost", "box.example.com", "")
    assert [*map(guard.allows, hosts)] == [True, True, True, False, False]


def query_of(run):
    runs = watch([run.path])
    return lambda name, **parameters: run_query(runs, name, parameters)


GENERATING = {("engine", "generating"): 0.9, ("trainer", "training"): 0.2}


def test_only_the_time_within_steps_counts_toward_the_bottleneck(tmp_path):
    def shown():
        usage = query("devices")
        _, engine = usage["workers"]
        return usage["end"] - usage["start"], engine["shares"]["generating"], usage["bottleneck"]["name"]

    run = StoredRun(tmp_path / "run", "run.steps=3")
    query = query_of(run)
    run.work(100, {("trainer", "syncing"): 0.01})  # start-up
    run.step(run.group(1.0), busy=GENERATING)
    run.journal.event("resumed", "It goes on.")
    run.work(500, {("trainer", "training"): 0.5})  # a replay
    assert shown() == (10, 0.9, "generation")
    for _ in range(2):
        run.step(run.group(1.0), busy=GENERATING)
    run.work(300, {("trainer", "checkpointing"): 0.01})  # the last evaluation
    with locked(run.path):
        assert shown() == (30, 0.9, "generation")
    run.end()
    assert shown() == (30, 0.9, "generation")
    assert query("devices")["left_out"] == 500
    assert query("devices")["workers"][0]["slices"]["training"] == [20] * 800


@pytest.mark.parametrize(("request_seconds", "name"), [(99.0, "unclear"), (10.0, "environment")])
def test_idle_workers_are_blamed_on_tools_only_if_episodes_wait_for_them(tmp_path, request_seconds, name):
    run = StoredRun(tmp_path / "run")
    times = {"time/episodes": 100.0, "time/requests": request_seconds}
    run.step(run.group(1.0), busy={("engine", "generating"): 0.2}, metrics=times)
    assert query_of(run.end())("devices")["bottleneck"]["name"] == name


def test_the_rate_of_tokens_is_that_of_the_steps_together(tmp_path):
    run = StoredRun(tmp_path / "run")
    for seconds, rate in ((1, 1000), (3, 200), (1, 0)):
        run.step(run.group(1.0), metrics={"time/step": seconds, "engine/tokens_per_second": rate})
    assert query_of(run.end())("run")["tokens_per_second"] == 1600 / 5


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"first": "-1"}, "A step must be a whole number, 0 or more, not “-1”."),
        ({"last": "1.5", "least": "nan"}, "not “1.5”. A reward must be a number, not “nan”."),
        (
            {"order": "best"},
            "The order must be one of newest, oldest, highest, lowest, overpaid, not “best”.",
        ),
        ({"keys": "["}, "The address can't have keys=[."),
    ],
)
def test_a_bad_filter_is_explained_in_plain_words(query, parameters, message):
    with pytest.raises(InputError) as raised:
        query("episodes", **parameters)
    assert str(raised.value).endswith(message)
