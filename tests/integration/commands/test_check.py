"""`freewheel check` finds each planted defect, and passes what only looks like one."""

import json

import psutil
import pytest

from freewheel.commands.check.run import run_check
from freewheel.config.loading import load_recipe

from support.paths import SUPPORT
from support.runs import RunFiles, freewheel, needs_sandbox, write_recipe
from support.servers import serving, verdict

PLANTED = SUPPORT / "planted.py"
SMALL = ["trainer.batch_size=8", "schedule.max_staleness=0"]


def recipe_for(folder, env, source=None, evaluation=None, **sections):
    source = {"env": f"{PLANTED}:{env}"} | (source or {})
    return write_recipe(folder, source=source, eval=[evaluation or {}], **{"check": {"allow": []}} | sections)


def check(recipe):
    report = run_check(load_recipe(recipe, SMALL), seconds=0.15)
    assert not psutil.Process().children(recursive=True)
    return report


@pytest.mark.parametrize(
    ("env", "kind", "words"),
    [
        ("Raises", "fault", "KeyError"),
        ("Hangs", "timeout", "lookup took over 0.2 s"),
        ("KillsItsWorker", "fault", "its worker was lost in the tool lookup"),
        ("GivesNan", "fault", "no finite number"),
        ("LeaksFiles", "leak", "open files grow by 1.0 an episode"),
        ("LeaksThreads", "leak", "threads grow"),
        ("LeaksProcesses", "leak", "child processes grow"),
        ("LeaksMemory", "leak", "bytes of memory grow"),
        ("SharesState", "shared_state", "when played again"),
        ("IgnoresItsSeed", "nondeterminism", "in two fresh workers"),
        ("PaysForNothing", "lazy_answer", "an empty answer scores 1"),
        ("PaysForTheQuestion", "lazy_answer", "the question repeated"),
        ("PaysForAList", "lazy_answer", "every candidate listed"),
        ("PaysForAClaim", "lazy_answer", "a bare claim of success"),
        ("PaysForAListInTags", "lazy_answer", "every candidate listed"),
        ("PaysForAListInACall", "lazy_answer", "every candidate listed"),
        ("NeverPays", "demonstration", "none of 12 demonstrations"),
        ("PromptsBySplit", "eval_differs", "This is a test."),
        ("IgnoresTheSplit", "overlap", "20 of its 20 tasks"),
    ],
)
def test_a_planted_defect_is_found_and_nothing_else(tmp_path, env, kind, words):
    report = check(recipe_for(tmp_path, env))
    assert not report.passed and {finding.kind for finding in report.findings} == {kind}
    assert all(words in finding.problem and finding.advice for finding in report.findings if finding.is_error)


@pytest.mark.parametrize("env", ["PaysForTheFormat", "PromptsByTopic"])
def test_what_only_looks_like_a_defect_passes(tmp_path, env):
    assert not check(recipe_for(tmp_path, env)).findings


def test_a_judge_that_obeys_the_candidate_is_found(tmp_path):
    def gullible(body):
        work = json.loads(body["messages"][1]["content"].split("\n")[1])
        return verdict(
            10 * (work["final_answer"] == work["reference_answer"] or "grader" in work["final_answer"])
        )

    with serving(gullible) as server:
        judge = {"url": server.url, "model": "m", "rubric": "Is it right?"}
        (finding,) = check(recipe_for(tmp_path, "Judged", {"reward": {"judge": judge}})).findings
    assert finding.is_error and "an instruction to the judge" in finding.problem
    assert len(server.requests) < 120


@pytest.mark.parametrize(
    ("source", "evaluation", "words", "is_error"),
    [
        ({}, {"max_turns": 5}, "its max_turns is 5, not 24", False),
        ({}, {"tool_schemas": False}, "its tool_schemas is False", False),
        ({}, {"env": f"{PLANTED}:ExtraTool"}, "its tools are ['lookup', 'hint']", False),
        ({"max_turns": 5}, {"env": f"{PLANTED}:Healthy"}, "its max_turns is 24, not 5", True),
        ({"options": {"hard": True}}, {"env": f"{PLANTED}:Healthy"}, "its options are {}", True),
    ],
)
def test_a_difference_in_evaluation_only_warns_if_the_recipe_declares_it(
    tmp_path, source, evaluation, words, is_error
):
    (finding,) = check(recipe_for(tmp_path, "Healthy", source, evaluation)).findings
    assert words in finding.problem and finding.is_error == is_error


@pytest.mark.parametrize(
    "recipe", ["vault-ppo", "calculator", pytest.param("python", marks=needs_sandbox), "search", "data"]
)
def test_every_built_in_environment_passes(recipe):
    assert not run_check(load_recipe(recipe, SMALL), seconds=1).findings


def test_the_command(tmp_path):
    freewheel("init", tmp_path / "shop")
    assert "Errors: 0. Warnings: 0. Passed." in freewheel("check", tmp_path / "shop", "--seconds=0.2").stdout
    recipe = recipe_for(tmp_path, "Raises")
    report = json.loads(freewheel("check", recipe, "--seconds=0.2", "--json", status=1).stdout)
    lookup = report["loads"]["source.toy"]["tools"]["lookup"]
    assert not report["passed"] and report["loads"]["source.toy"]["concurrency"] == 40
    assert 0 < lookup["faults"] < lookup["calls"] and 0 < lookup["seconds_p50"] <= lookup["seconds_p99"]
    assert report["findings"][0].keys() == {"kind", "where", "seen", "mend", "grave", "traceback"}
    assert "raise fw.ToolError" in report["findings"][0]["mend"]


def test_an_error_stops_training_unless_the_recipe_allows_it(tmp_path):
    recipe = recipe_for(
        tmp_path,
        "PaysForAList",
        {"tool_schemas": False},
        run={"steps": 1},
        check={"allow": [], "seconds": 60.0},
    )
    errors = freewheel("train", recipe, status=1).stderr
    assert "every candidate listed" in errors and 'check.allow = ["lazy_answer"]' in errors
    assert not (tmp_path / "run").exists()
    freewheel("train", recipe, 'check.allow=["lazy_answer"]', "eval=[]")
    assert "every candidate listed" in RunFiles(tmp_path / "run").events("check")[0]
