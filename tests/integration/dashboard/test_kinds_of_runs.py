"""Runs that collapsed, stopped, failed or were forked, and their figures, in a real browser."""

import re
import shutil

import pytest
import tomli_w
from playwright.sync_api import expect

from freewheel.commands.fork.run import create_fork
from freewheel.dashboard import report
from freewheel.dashboard.report import save_report
from freewheel.dashboard.run_reader import watch
from freewheel.records import ToolCall
from freewheel.store.files import append_lines, locked
from freewheel.store.folder import RunFolder

from support.browsing import dashboard_in_thread
from support.stored_runs import StoredRun

TRACEBACK = "\n".join(["Traceback (most recent call last):", *(f'  File "<f{n}>"' for n in range(300)), "Oh"])


def ids_of(episodes):
    return sorted(episode.id for episode in episodes)


def steady_steps(run, count, passes):
    for _ in range(count):
        groups = [run.group(*(float(n < passes) for n in range(8)), task=f"t{task}") for task in range(2)]
        run.step([episode for group in groups for episode in group])


def collapsed_run(path, *overrides):
    """Its validation peaks at step 15, which has no checkpoint."""
    run = StoredRun(path, *overrides)
    for reward in (0.7, 0.8, 0.95, 0.85):
        steady_steps(run, 5, passes=7)
        if run.journal.step % 10 == 0:
            run.checkpoint()
        run.evaluate(reward)
    steady_steps(run, 15, passes=7)
    while not run.health.monitor.collapse:
        assert run.journal.step < 60
        steady_steps(run, 1, passes=0)
    return run


def test_a_finished_run_that_collapsed_says_what_to_export(tmp_path, tab):
    run = collapsed_run(tmp_path / "shop", "health.on_collapse=warn")
    run.checkpoint()
    with dashboard_in_thread(run.path) as address:
        with locked(run.path):
            assert "Training goes on" in tab.open(address, "overview")
        run.end()
        expect(tab.find(".run-summary")).to_contain_text("finished")
        text = tab.wait_until_drawn()
    assert "The policy has collapsed" in tab.find(".alert.bad").inner_text() and "goes on" not in text
    assert (
        tab.find(".export .command").inner_text() == f"freewheel export {run.path} ./shop-step-20 --step 20"
    )
    assert "is from a collapse of the policy. Step 20 is the best healthy one" in text
    assert "peaked at 0.950 at step 15, but the run has no checkpoint of that step" in text


def test_a_rollback_closes_the_collapse_and_leads_to_what_it_set_aside(tmp_path, tab):
    run = collapsed_run(tmp_path / "shop", "health.on_collapse=rollback")
    set_aside = run.group(0.0, 0.0, 0.0)
    run.step([], dropped={"stale": set_aside}, restores=20)
    rollback = run.journal.step
    steady_steps(run, 2, passes=7)
    with dashboard_in_thread(run.end().path) as address:
        tab.open(address, "overview")
        assert tab.find(".alert.bad").count() == 0
        assert {"collapse", "rollback"} <= set(tab.find(".marks").inner_text().split())
        tab.point(tab.plot("Training reward"), rollback / (rollback + 2))
        expect(tab.find("#tip")).to_contain_text("put back the weights of step 20")
        tab.open(address, "devices")
        tab.point(tab.plot("Dropped episodes"), 17 / 19, 0.05)
        assert f"stale at step {rollback}" in tab.press()
        assert sorted(tab.listed_ids()) == ids_of(set_aside)


def test_stopped_and_failed_runs_are_named_in_each_of_their_notices(tmp_path, tab):
    stopped = StoredRun(tmp_path / "halted")
    steady_steps(stopped, 2, passes=4)
    failed = StoredRun(tmp_path / "broken")
    (crash,) = failed.group(None, error="reward raised Oh", traceback=TRACEBACK)
    failed.step(failed.group(1.0), dropped={"failed": [crash]})
    for run in (stopped.end("stopped"), failed.end("failed", "Every episode fails.")):
        with run.folder.metrics.open("a") as file:
            file.write("damaged\n")
    with dashboard_in_thread(stopped.path, failed.path) as address:
        tab.open(address, "overview")
        assert tab.find("#view > .notice").all_inner_texts() == [
            f"halted: It was stopped after 2 steps. freewheel resume {stopped.path} continues it.",
            "halted: metrics.jsonl has damaged lines, left out: 1.",
            "broken: Every episode fails.",
            "broken: metrics.jsonl has damaged lines, left out: 1.",
        ]
        assert "failed at step 1" in tab.open(address, f"episodes?run={failed.id}&state=failed")
        assert tab.find(".pane details[open] pre").inner_text() == TRACEBACK


def test_sources_audits_and_judges_are_told_apart(tmp_path, tab):
    recipe = tmp_path / "two.toml"
    sources = [{"name": name, "env": "vault"} for name in ("easy", "hard")]
    recipe.write_text(tomli_w.dumps({"model": {"name": "tiny"}, "source": sources}))
    run = StoredRun(tmp_path / "run", recipe=recipe)
    verdicts = [{"score": 1.0, "reason": "It <b>says</b> so."}, {"score": 0.5, "reason": "Wordy."}]
    honest = run.group(1.0, 1.0, source="easy", audit=1.0)
    overpaid = run.group(1.0, source="hard", audit=0.0, info={"judge": verdicts})
    unaudited = run.group(0.0, source="hard", audit_error="The auditor is down.")
    run.step(honest + overpaid + unaudited, dropped={"stale": run.group(1.0, source="hard", audit=0.5)})
    with dashboard_in_thread(run.end().path) as address:
        tab.open(address, "overview")
        tab.point(tab.plot("Training reward"), 0.99)
        expect(tab.find("#tip .row")).to_have_text(["all0.75", "easy1", "hard0.5"])
        text = tab.open(address, "rewards?source=hard")
        assert "the newest 1 " in text and "1 of 1 task solved" in text
        tab.click("text=reward most above audit")
        assert tab.listed_ids()[0] == overpaid[0].id
        quotes = [quote.split() for quote in tab.find("blockquote").all_inner_texts()]
        assert quotes == [["Judge:", "1", "It", "<b>says</b>", "so."], ["Judge:", "0.5", "Wordy."]]
        assert "The audit failed: The auditor is down." in tab.open(address, "episodes?text=auditor")


def test_a_trainer_that_is_lent_to_generation_shows_it_apart(tmp_path, tab):
    run = StoredRun(tmp_path / "run", "schedule.mode=hybrid")
    lent = {("trainer", "generating"): 0.6, ("trainer", "switching"): 0.1, ("trainer", "training"): 0.25}
    for _ in range(3):
        run.step(run.group(1.0), busy=lent | {("engine", "generating"): 0.95})
    with dashboard_in_thread(run.end().path) as address:
        text = tab.open(address, "devices")
    assert [row.split() for row in tab.find("tr").all_inner_texts()] == [
        ["Worker", "Share", "of", "that", "time", "Generating", "Training", "Colocated", "Switching", "Idle"],
        ["trainer", "\N{EN DASH}", "25%", "60%", "10%", "5%"],
        ["engine", "95%", *["\N{EN DASH}"] * 3, "5%"],
    ]
    assert "Generation is the bottleneck" in text and "hybrid" not in text


def test_a_fork_is_drawn_on_its_parent_and_outlives_it(tmp_path, tab):
    def tooltip_at(step):
        tab.point(tab.plot("Training reward"), step / 8)
        expect(tab.find("#tip > b")).to_have_text(f"Step {step}")
        return tab.find("#tip").text_content()

    parent = StoredRun(tmp_path / "shop", "model.name=some/model", "model.revision=" + "a" * 40)
    steady_steps(parent, 4, passes=2)
    parent.checkpoint()
    steady_steps(parent, 4, passes=4)
    create_fork(parent.end().folder, RunFolder(tmp_path / "slow"), 4, [])
    fork = StoredRun(tmp_path / "slow")
    steady_steps(fork, 4, passes=6)
    with dashboard_in_thread(parent.path, fork.end().path) as address:
        assert "Forked from step 4 of shop" in tab.open(address, "overview")
        assert "shop0.25slow (step 4)0.25" in tooltip_at(2)  # the fork's curve starts at step 4
        assert "shop0.5slow0.75" in tooltip_at(6)
        tab.open(address, f"episodes?run={fork.id}&first=2&last=2")
        assert "trained at step 2" in tab.click(".foot a")
    shutil.rmtree(parent.path)
    with dashboard_in_thread(fork.path) as address:
        assert "Forked from step 4 of shop" in tab.open(address, "overview")
        assert "forked Forked from step 4" in tooltip_at(4)
        assert "all0.25" in tooltip_at(2)
        assert "belong to the run that this one was forked from, shop." in tab.press()


@pytest.fixture
def with_stale(tmp_path):
    """Its one group has a mean of 0.75, or of 0.462 with the stale episodes."""
    run = StoredRun(tmp_path / "run")
    group = run.group(*[1.0] * 6, *[0.0] * 7)
    run.step(group[:8], dropped={"stale": group[8:]})
    return run.end()


def test_stale_episodes_are_in_no_mean(with_stale, tab):
    with dashboard_in_thread(with_stale.path) as address:
        text = tab.open(address, "episodes?episode=12&tab=group")
        assert "13 episodes of task t0, with a mean reward of 0.75 over 8 of them" in text
        assert "leaves out episodes that are stale" in text
        expect(tab.find(".count")).to_have_text("13 episodesmean reward 0.75 over 8 of them")
        tab.click("text=Task over time")
        assert tab.find(".pane tbody tr").inner_text().split() == ["1", "0.75"]
        assert tab.find(".dot.uncounted").count() == 5
        tab.open(address, "rewards")
        tab.point(tab.find(".taskmap canvas"), 0.5, 0.2)
        expect(tab.find("#tip")).to_contain_text("6 of 8 passed")
        tab.press()
        assert sorted(tab.listed_ids()) == [*range(8)]


def test_troubled_calls_and_ids_lead_to_their_episodes(tmp_path, tab):
    run = StoredRun(tmp_path / "run")
    fine = run.group(*[1.0] * 60, task="door-7", tool_calls=[ToolCall("open", {})])
    refused = run.group(
        0.0, 0.0, tool_calls=[ToolCall("look", {}), ToolCall("open", {}, "Shut.", error=True)]
    )
    malformed = run.group(0.0, tool_calls=[ToolCall("", {}, "Not JSON.", valid=False, error=True)])
    hung = run.group(None, error="It hung.", tool_calls=[ToolCall("look", {}, fault="timeout")])
    run.step(fine + refused + malformed, dropped={"failed": hung})
    with dashboard_in_thread(run.end().path) as address:
        for link, episodes, excerpt in [
            ("tr:has-text('open') td:nth-child(4) a", refused, "open → Shut."),
            ("tr:has-text('look') td:nth-child(5) a", hung, "look →"),
            (".malformed a", malformed, "a malformed call → Not JSON."),
        ]:
            tab.open(address, "tools")
            assert excerpt in tab.click(link)
            assert sorted(tab.listed_ids()) == ids_of(episodes)
        assert "Episode 3\n" in tab.enter("text", "#3")
        tab.enter("text", "door-7")
        assert tab.find(".found-tasks").inner_text() == "Task door-7 has 60 episodes in training →"
        tab.click(".found-tasks a")
        expect(tab.find(".count")).to_contain_text("60 episodes")


def test_a_warm_start_alone_shows_its_losses(tmp_path, tab):
    run = StoredRun(tmp_path / "run", "run.steps=0")
    append_lines(
        run.folder.warm_start, [{"step": 1, "loss": 3}, {"step": 2, "loss": 1, "validation_loss": 2}]
    )
    run.checkpoint()
    with dashboard_in_thread(run.end().path) as address:
        text = tab.open(address, "overview")
    assert "--step 0" in text and "damaged" not in text
    tab.point(tab.plot("Warm start's loss"), 0.99)
    expect(tab.find("#tip .row")).to_have_text(["loss1", "validation loss2"])


def test_a_search_for_metrics_shows_them_all(tmp_path, tab):
    run = StoredRun(tmp_path / "run")
    run.step(run.group(1.0), metrics={f"mine/{number:03}": number for number in range(130)})
    with dashboard_in_thread(run.end().path) as address:
        assert "130 METRICS" in tab.open(address, "overview?metric=mine/")
        tab.find('.chart[data-title="mine/129"]').scroll_into_view_if_needed()
        tab.point(tab.plot("mine/129"), 0.99)
        expect(tab.find("#tip .row b")).to_have_text("129")


def test_a_report_gives_the_figures_of_the_run_and_says_what_it_is(tmp_path, tab, monkeypatch):
    run = StoredRun(tmp_path / "run")
    for step in range(4):
        run.step(run.group(*[float(step < 3)] * 3, 0.5, reward_parts={"odd\ud800": 1.0}))
    monkeypatch.setattr(report, "EPISODE_BYTES", 1)  # one episode
    with locked(run.path):
        save_report(watch([run.path]), tmp_path / "report.html")
    run.end()
    address = (tmp_path / "report.html").as_uri()
    tab.page.set_viewport_size({"width": 390, "height": 800})
    text = tab.open(address, "overview")
    assert "running when saved" in text and "left" not in text
    expect(tab.find("#connection")).to_be_in_viewport()
    assert re.match(r"Saved report of .*\. It doesn't update\.", tab.find("#connection").inner_text())
    assert "Part: odd\\ud800" in tab.open(address, "rewards")
    tab.open(address, "episodes")
    expect(tab.find(".count")).to_have_text("1 of the run's 16 episodesmean reward 0.688")
    tab.open(address, "episodes?last=4")
    expect(tab.find(".count")).to_have_text("1 in the sample")
    assert "mean reward of 0.125. 1 of them" in tab.open(address, "episodes?episode=15&tab=group")
    tab.click("text=Task over time")
    assert tab.find(".pane tbody tr").last.inner_text().split() == ["4", "0.125"]
    assert tab.find(".pane tbody tr").count() == 4
