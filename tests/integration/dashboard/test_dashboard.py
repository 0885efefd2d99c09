"""One real run, and damaged copies of it, as the server and a real browser show them."""

import json
import re
import shutil
import socket
import sqlite3
import subprocess
import tomllib
from contextlib import closing

import pytest
import tomli_w
from playwright.sync_api import expect
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from freewheel.dashboard.report import save_report
from freewheel.dashboard.run_reader import watch
from freewheel.dashboard.server import serve
from freewheel.errors import InputError
from freewheel.store.blobs import pack_traces
from freewheel.store.files import append_lines
from freewheel.store.folder import RunFolder
from freewheel.store.run_store import RunStore

from support.browsing import dashboard
from support.markup_env import MARKUP, SHOWN
from support.models import trace_of
from support.paths import SUPPORT
from support.runs import COMMAND, RunFiles, freewheel, write_recipe
from support.servers import serving, verdict
from support.stored_runs import run_id
from support.waiting import eventually

NAME = "<img src=x onerror=alert()>\x1b[31m run"
VIEWS = ("overview", "episodes", "tools", "rewards", "devices")
STEPS = 4
SECRET = "hunter2"
WHOLE, OTHER, CRASHED, EMPTY, DAMAGED, LINKED = range(6)


@pytest.fixture(scope="module")
def paused_run(tmp_path_factory):
    """A run that has done two steps, and waits for its gate to open."""
    folder = tmp_path_factory.mktemp("watched")
    with serving(lambda body: verdict(5, f"Fair{MARKUP}")) as judge:
        source = {
            "env": f"{SUPPORT / 'markup_env.py'}:MarkupEverywhere",
            "options": {"gate": str(folder / "gate"), "api_key": SECRET},
            "reward": {
                "judge": {"url": judge.url, "model": "any", "rubric": "Good?"},
                "weights": {"odd": 2},
                "solved": "odd",
            },
            "tool_schemas": False,
        }
        recipe = write_recipe(
            folder,
            run={"dir": NAME, "steps": STEPS},
            check={"enabled": False},
            tools={"workers": 0},
            rollout={"max_turn_tokens": 40, "temperature": 0.1},
            algorithm={"name": "ppo"},
            trainer={"lr": 1e-6, "threads": 1},
            engine={"workers": 0},
            schedule={"mode": "sync"},
            warm_start={"source": "left", "steps": 60, "lr": 5e-3, "batch_size": 2},
            health={"audit_share": 1.0},
            trackers={"tensorboard": True},
            eval=[{"source": "left", "every": 2}],
        )
        table = tomllib.loads(recipe.read_text()) | {
            "source": [source | {"name": name} for name in ("left", "right")]
        }
        recipe.write_text(tomli_w.dumps(table))
        with subprocess.Popen([*COMMAND, "train", recipe], stdout=subprocess.PIPE, text=True) as process:
            try:
                run = RunFiles(folder / NAME)
                eventually(lambda: len(run.steps) == 2 or process.poll() is not None)
                run.process = process
                run.gate = folder / "gate"
                yield run
            finally:
                process.kill()


def test_a_running_run_updates_by_itself(paused_run, tab):
    with dashboard(paused_run.path) as server:
        text = tab.open(server.address, "overview")
        assert "running" in text and f"Step 2 of {STEPS}" in text
        paused_run.gate.touch()
        expect(tab.find(".run-summary")).to_contain_text(re.compile(f"finished.*Step {STEPS} of {STEPS}"))
        tab.point(tab.plot("Training reward"), 0.99)
        expect(tab.find("#tip")).to_contain_text(f"Step {STEPS}")
        tab.page.goto("about:blank")


@pytest.fixture(scope="module")
def run(paused_run):
    paused_run.gate.touch()
    paused_run.output = paused_run.process.communicate()[0]
    assert paused_run.process.returncode == 0
    return paused_run


@pytest.fixture(scope="module")
def folders(run, tmp_path_factory):
    root = tmp_path_factory.mktemp("copies")
    other, crashed, damaged = (
        shutil.copytree(run.path, root / name) for name in ("other", "crashed", "damaged")
    )

    recipe = (run.path / "recipe.toml").read_text()
    (other / "recipe.toml").write_text(recipe.replace("lr = 1e-06", "lr = 3e-06"))
    events = [(1, "restart", "The engine is started again."), (3, "rollback", "Step 3 put back step 0.")]
    append_lines(
        other / "events.jsonl",
        [{"step": step, "time": 1, "kind": kind, "message": message} for step, kind, message in events],
    )
    trace = trace_of([5], [6], [7], [8, 9], logprob=-0.5, version=0)
    trace.versions[-1] = 1
    with closing(sqlite3.connect(other / "episodes.db")) as db, db:
        db.execute("UPDATE episodes SET traces = ? WHERE id = 9", (pack_traces([trace]),))

    (crashed / "summary.json").unlink()
    shutil.rmtree(crashed / "checkpoints")
    lines = [json.dumps(row | {"train/entropy": float("nan")}) + "\n" for row in run.steps]
    (crashed / "metrics.jsonl").write_text(f"{lines[0]}\0\0\n{lines[1]}{lines[2][:50]}")

    empty = root / "empty"
    empty.mkdir()
    (empty / "recipe.toml").write_text(recipe)
    RunStore(RunFolder(empty)).close()

    for name in ("episodes.db", "recipe.toml", "summary.json", "usage.json"):
        (damaged / name).write_bytes(b'{"half' * 100)

    linked = root / "linked"
    linked.mkdir()
    for file in run.path.iterdir():
        (linked / file.name).symlink_to(file)
    return [run.path, other, crashed, empty, damaged, linked]


@pytest.fixture(scope="module")
def server(folders):
    with dashboard(*folders) as served:
        served.ids = [*map(run_id, folders)]
        yield served


def only(server, *shown):
    """The part of an address that hides the other runs."""
    return "hide=" + ",".join(id for index, id in enumerate(server.ids) if index not in shown)


def test_train_prints_the_command_and_escapes_stay_text_in_terminals(run, server):
    assert f"freewheel dashboard '{run.path}'".replace("\x1b", "\\x1b") in run.output
    assert "\\x1b[31m run" in server.first_line and "\x1b" not in server.first_line + run.output
    assert server.address.startswith("http://127.0.0.1:")


def test_a_run_feeds_its_tracker(run):
    events = EventAccumulator(str(run.path / "trackers" / "tensorboard")).Reload()
    assert [(scalar.step, scalar.value) for scalar in events.Scalars("train/reward")] == [
        (row["step"], pytest.approx(row["train/reward"])) for row in run.steps
    ]
    assert "events/finished" in events.Tags()["tensors"] and not run.events("tracker_failed")


def test_the_overview_leads_from_an_alert_and_a_point_to_their_episodes(run, server, tab):
    text = tab.open(server.address, f"overview?{only(server, WHOLE)}")
    assert NAME.replace("\x1b", "\\x1b") in text
    titles = tab.find(".chart").evaluate_all("elements => elements.map(element => element.dataset.title)")
    wanted = (
        "Training reward",
        "Validation reward",
        "Entropy",
        "Mismatch and drift",
        "Staleness",
        "Critic's loss",
    )
    assert set(wanted) <= set(titles)
    (alert,) = run.event_rows("alert")
    assert alert["advice"] in tab.find(".alert").inner_text()
    assert f"Episode {alert['examples'][0]['id']}\n" in tab.click(".alert .example")
    assert f"no auditor{SHOWN}" in tab.find(".pane").inner_text()

    tab.open(server.address, f"overview?{only(server, WHOLE)}")
    tab.enter("source", "right")
    tab.point(tab.plot("Training reward"), 3 / STEPS)
    expect(tab.find("#tip .row")).to_contain_text(f"{run.steps[2]['source/right/reward']:g}")
    tab.press()
    assert sorted(tab.listed_ids()) == [row["id"] for row in run.episodes(step=3, source="right")] != []

    tab.open(server.address, f"overview?{only(server, WHOLE)}")
    tab.point(tab.plot("Validation reward"), 0.99)
    assert f"evaluation val at step {STEPS}" in tab.press()
    assert sorted(tab.listed_ids()) == [row["id"] for row in run.episodes(evaluation="val", step=STEPS)]


def test_runs_overlay_with_their_marks_and_the_differences_of_their_recipes(server, tab):
    text = tab.open(server.address, f"overview?{only(server, WHOLE, OTHER)}")
    assert tab.find(".settings tbody tr").all_inner_texts() == ["trainer.lr\t0.000001\t0.000003"]
    assert (
        "Audit failures" in text and tab.find(".alert").count() == 1
    )  # the other run's rollback closed its own
    for step, message in ((1, "restart in other: The engine"), (3, "rollback in other: Step 3")):
        tab.point(tab.plot("Training reward"), step / STEPS)
        expect(tab.find("#tip")).to_contain_text(message)
    assert tab.find("#tip .row").count() == 2
    tab.drag(tab.plot("Training reward"), 1 / STEPS, 3 / STEPS)
    assert tab.find(".chip").inner_text().startswith("Steps 1 to 3")
    assert "time/wait" in tab.enter("metric", "wait")
    assert "Differences" not in tab.click('[name="show 1"]')


def test_episodes_are_filtered(run, server, tab):
    episodes = run.episodes()
    tab.open(server.address, "episodes")
    assert tab.listed_ids() == [row["id"] for row in reversed(episodes)]
    expect(tab.find(".count")).to_contain_text(f"{len(episodes)} episodes")
    for name, value, passes in [
        ("ending", "answered", lambda row: row["ending"] == "answered"),
        ("tool", "shout", lambda row: row["tool_calls"]),
        ("least", "1", lambda row: row["reward"] >= 1),
        ("source", "left", lambda row: row["source"] == "left"),
        ("first", "2", lambda row: row["trained_step"] >= 2),
        ("text", "dog</SCRIPT>", lambda row: row["task"]["word"] == "dog"),
    ]:
        tab.enter(name, value)
        episodes = [*filter(passes, episodes)]
        assert sorted(tab.listed_ids()) == [row["id"] for row in episodes] != [], name
    assert tab.find(".pane mark").first.inner_text() == "DOG</script>"
    tab.page.locator(".entry").first.focus()
    tab.page.keyboard.press("j")
    assert f"Episode {tab.listed_ids()[1]}\n" in tab.wait_until_drawn()
    assert "No episode matches" in tab.enter("tool", "whisper")


def test_an_episode_shows_its_transcript_tokens_group_and_task(run, server, tab):
    (episode,) = run.episodes(id=9)
    word = episode["task"]["word"]
    tab.open(server.address, "episodes?episode=9")
    assert tab.find(".reasoning").inner_text() == "Über easy."
    assert tab.find(".call").inner_text().split("\n") == ["shout", json.dumps({"word": word})]
    assert tab.find(".result").inner_text() == f"{word.upper()}{SHOWN}"
    assert re.fullmatch(r"[\d.]+ [µm]?s", tab.find(".message.tool .aside").inner_text())
    assert tab.find(".assistant .speech").inner_text() == f"Said{SHOWN}"
    assert tab.find(".parts tbody tr").all_inner_texts() == ["judged\t0.5\t1\t+0.5", "odd\t1\t2\t+2"]
    assert tab.find("blockquote").inner_text().split() == f"Judge: 0.5 Fair{SHOWN}".split()

    assert "Step 2 trained on them, at a staleness of 0" in tab.click(".segments >> text=Tokens")
    sampled = tab.find(".trace .sampled").all_text_contents()
    assert len(sampled) == sum(sum(trace["action_mask"]) for trace in episode["traces"])
    assert "Über easy." in "".join(sampled) and f"Said{SHOWN}" in "".join(sampled)
    assert word.upper() in "".join(tab.find(".trace .context").all_text_contents())

    tab.click(".segments >> text=Group")
    assert [text.split() for text in tab.find(".members").all_inner_texts()] == [["#9", "#11"], ["#8", "#10"]]

    tab.click("text=Task over time")
    attempts = [row for row in run.episodes(source=episode["source"]) if row["task_id"] == episode["task_id"]]
    assert tab.find(".dot").count() == len(attempts) > 4
    assert f"Episode {attempts[-1]['id']}\n" in tab.click(".dot >> nth=-1")


def test_the_token_view_shows_where_the_weights_changed(server, tab):
    tab.open(server.address, f"episodes?run={server.ids[OTHER]}&episode=9&tab=tokens")
    kinds = tab.find(".trace > *").evaluate_all("elements => elements.map(element => element.className)")
    assert kinds == ["context", "version", "sampled", "context", "sampled", "version", "sampled"]
    assert tab.find(".trace .version").all_inner_texts() == ["v0", "v1"]
    tab.find(".trace .sampled").last.hover()
    assert tab.find("#tip .row b").all_inner_texts() == ["4", "9", "-0.5", "61%", "1"]


def test_the_tools_view_counts_calls_and_names_what_is_unused(run, server, tab):
    text = tab.open(server.address, "tools")
    calls = sum(len(row["tool_calls"]) for row in run.episodes())
    assert re.search(rf"shout\s+{calls}\s+100%\s+0%", text) and re.search(r"whisper\s+never called", text)
    assert tab.find(".names code").all_inner_texts() == [f"unread{SHOWN}"] * 2
    assert tab.find(".chart canvas").count() == 5
    tab.click("a >> text=shout")
    assert len(tab.listed_ids()) == calls


def test_the_rewards_view_shows_parts_audits_and_when_tasks_were_solved(run, server, tab):
    text = tab.open(server.address, "rewards")
    assert "Part: judged" in text and "Part: odd\nweight 2" in text and "4 of 4 tasks solved" in text
    tab.point(tab.plot("Reward against audit"), 1 / STEPS)
    expect(tab.find("#tip .row")).to_have_text(
        [f"{name}{run.steps[0][f'train/{name}']:g}" for name in ("reward", "audit")]
    )
    tab.point(tab.find(".taskmap canvas"), 0.9, 0.65)  # the last of four rows
    expect(tab.find("#tip")).to_contain_text("It was first solved at step 2")
    tab.press()
    (task,) = {(row["source"], row["task_id"]) for row in run.episodes() if row["id"] in tab.listed_ids()}
    assert next(row["trained_step"] for row in run.episodes(source=task[0]) if row["task_id"] == task[1]) == 2

    tab.open(server.address, "rewards")
    tab.click("text=reward most above audit")
    gaps = {row["id"]: row["reward"] - row["audit"] for row in run.episodes() if row["audit"] is not None}
    assert [gaps[number] for number in tab.listed_ids()] == sorted(gaps.values(), reverse=True)


def test_the_devices_view_agrees_with_the_summary(run, server, tab):
    text = tab.open(server.address, "devices")
    assert "Buffer depth" in text
    assert server.query("devices")["bottleneck"]["name"] == run.summary["bottleneck"]["name"]
    assert {"colocated", "training", "syncing", "idle"} <= set(
        tab.find(".card:has(.lanes) .legend").inner_text().split()
    )
    usage = server.query("devices")
    assert usage["workers"][0]["name"] == "trainer"
    spans = [span for span in run._lines("spans.jsonl") if span["activity"] == "training"]
    trained = sum(span["busy"] for span in spans if usage["start"] < span["start"] < usage["end"])
    share = usage["workers"][0]["shares"]["training"]
    assert share == pytest.approx(trained / (usage["end"] - usage["start"]), abs=0.01)
    tab.drag(tab.find(".track canvas"), 0.01, 0.99)
    assert tab.find(".chip").count() == 1 and tab.find(".bottleneck").count() == 1


def test_every_view_fits_a_phone_and_follows_the_theme(server, tab):
    background = "getComputedStyle(document.body).backgroundColor"
    tab.open(server.address, "tools")
    light = tab.page.evaluate(background)
    tab.click("button.theme")
    assert tab.page.evaluate(background) != light
    tab.page.set_viewport_size({"width": 390, "height": 800})
    for view in (*VIEWS, "episodes?episode=9", "episodes?episode=9&tab=group"):
        tab.open(server.address, view)
        assert tab.page.evaluate("document.documentElement.scrollWidth") <= 390, view
    tab.page.set_viewport_size({"width": 1280, "height": 900})


def test_a_crashed_run_shows_what_there_is(server, tab):
    text = tab.open(server.address, f"overview?{only(server, CRASHED)}")
    assert re.search(rf"crashed\s+crashed\s+2 of {STEPS}", text) and "freewheel resume" in text
    assert "metrics.jsonl has damaged lines, left out: 1." in text
    assert tab.plot("Training reward").count() == 1 and tab.plot("Entropy").count() == 0
    assert "shown by their ids" in tab.open(server.address, f"episodes?run={server.ids[CRASHED]}&tab=tokens")
    assert "bottleneck" in tab.open(server.address, f"devices?run={server.ids[CRASHED]}")


def test_an_empty_run_says_so_in_every_view(server, tab):
    messages = (
        "no rewards to show",
        "No episode matches",
        "No step is done",
        "No step has scored",
        "No worker has",
    )
    for view, message in zip(VIEWS, messages, strict=True):
        assert message in tab.open(server.address, f"{view}?run={server.ids[EMPTY]}&{only(server, EMPTY)}")


def test_damaged_files_are_named_and_hide_no_others(server, tab):
    tab.expected_errors += [
        f"{server.address}api/{name}?run={server.ids[DAMAGED]}" for name in ("audits", "episodes")
    ]
    text = tab.open(server.address, f"overview?{only(server, DAMAGED)}")
    assert all(f"{name} can't be read" in text for name in ("episodes.db", "recipe.toml", "summary.json"))
    assert tab.plot("Training reward").count() == 1
    assert "shout" in tab.open(server.address, f"tools?run={server.ids[DAMAGED]}")
    assert "Part: odd" in tab.open(server.address, f"rewards?run={server.ids[DAMAGED]}")
    assert "Timeline" in tab.open(server.address, f"devices?run={server.ids[DAMAGED]}")
    assert "episodes.db can't be read" in tab.open(server.address, f"episodes?run={server.ids[DAMAGED]}")


def test_nothing_outside_the_run_folders_is_read(server):
    about = server.query("run", run=server.ids[LINKED])
    assert (about["latest"], about["settings"], about["events"]) == ({}, {}, [])
    assert "metrics.jsonl is a link out of the run folder, and is not read." in about["faults"]
    assert "link out of" in server.query("episodes", 400, run=server.ids[LINKED])["error"]
    assert server.query("tools", run=server.ids[LINKED]) == {"tools": [], "sources": []}
    for path in ("recipe.toml", "web/main.js", "api/%2e%2e%2frecipe.toml", "%2e%2e/recipe.toml"):
        assert server.client.get(path).status_code == 404
    assert "doesn't show the run ../other" in server.query("run", 400, run="../other")["error"]
    assert server.query("episodes", source="' OR 1 --", text="%")["episodes"] == []


def test_a_foreign_host_is_refused(server):
    def status(host, path):
        return server.client.get(path, headers={"Host": host}).status_code

    for path in ("", "api/run"):
        assert [status(host, path) for host in ("localhost:9", "127.0.0.1", "[::1]:8642")] == [200] * 3
        foreign = ("example.com", "localhost.example.com:80", "example.com@localhost", "192.0.2.1", "[", "")
        assert [status(host, path) for host in foreign] == [403] * 6


def test_a_report_is_one_file_that_shows_every_view_and_changes_no_run(run, folders, tab, tmp_path):
    def snapshot():
        return {path: path.stat().st_mtime_ns for path in run.path.rglob("*")}

    for suffix in ("-wal", "-shm"):  # which the other tests' own reading has left
        (run.path / f"episodes.db{suffix}").unlink(missing_ok=True)
    before = snapshot()
    report = tmp_path / "report.html"
    freewheel("dashboard", *folders[:LINKED], "--html", report)
    assert snapshot() == before and SECRET not in report.read_text()
    address = report.as_uri()
    assert "Audit failures" in tab.open(address, "overview") and tab.plot("Training reward").count() == 1
    assert f"Said{SHOWN}" in tab.click(".alert:has-text('img src') .onward")
    for view, shown in {
        "episodes?tab=tokens": "sampled by version",
        "episodes?tab=group": "4 episodes of task",
        "episodes?tab=task": "was played",
        "episodes?text=nowhere": "No episode matches",
        "episodes?episode=999": "This report doesn't hold that",
        "tools": "never called",
        "rewards?source=left": "2 of 2 tasks solved",
        "devices": "Timeline",
    }.items():
        assert shown in tab.open(address, view)
    tab.open(address, "episodes?least=1&source=left")
    assert set(tab.listed_ids()) <= {row["id"] for row in run.episodes(source="left") if row["reward"] >= 1}
    assert tab.listed_ids()


def test_bad_input_gets_a_clear_error(run, tmp_path):
    assert "is not a run folder: it has no episodes.db" in freewheel("dashboard", tmp_path, status=2).stderr
    with pytest.raises(InputError, match="does not exist"):
        watch([tmp_path / "missing"])
    with pytest.raises(InputError, match=r"holds some\. To show them all, name .*\*"):
        watch([run.path.parent])
    runs = watch([run.path, run.path])
    assert len(runs) == 1
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(InputError, match=r"--port: \d+ is in use"),
    ):
        serve(runs, "127.0.0.1", taken.getsockname()[1])
    (tmp_path / "notes.html").write_text("precious")
    with pytest.raises(InputError, match="won't be overwritten"):
        save_report(runs, tmp_path / "notes.html")
    with pytest.raises(InputError, match="can't be written"):
        save_report(runs, tmp_path / "missing" / "report.html")
