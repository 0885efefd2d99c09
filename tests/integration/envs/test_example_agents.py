"""The agents and the MCP server in examples/, by script and in a whole run."""

import json
import os
import sys
from pathlib import Path

import pytest

import freewheel as fw
from freewheel.chat.formats.hermes import format_call
from freewheel.config.loading import load_recipe

from support.models import curt_model
from support.paths import ROOT
from support.runs import TOY_ENVS, RunFiles, freewheel, write_recipe
from support.task_sources import play_sampled, play_turns, with_sources

EXAMPLES = ROOT / "examples"
PRICING = [format_call("price", {"item": "tea"}), "7.0"]


@pytest.fixture(autouse=True)
def this_python(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("openai", []),
        ("openai", [f'source.shop.agent=["python", "{EXAMPLES / "openai_agent.py"}"]']),
        ("pydantic-ai", []),
        ("mcp", []),
        ("anthropic", []),
        pytest.param(
            "anthropic",
            [f'source.shop.agent=["python", "{EXAMPLES / "anthropic_agent.py"}"]'],
            marks=pytest.mark.long,
        ),
        ("agents-sdk", []),
    ],
    ids=["openai", "command", "pydantic-ai", "mcp", "anthropic", "anthropic-command", "agents-sdk"],
)
def test_each_example_calls_its_tool_and_scores_in_one_trace(name, overrides):
    limits = ["rollout.max_episode_tokens=4000", "rollout.max_turn_tokens=99"]
    episode = with_sources(
        EXAMPLES / f"{name}.toml", lambda task_source: play_sampled(task_source, PRICING), *limits, *overrides
    )
    assert (episode.error, episode.reward, len(episode.traces), episode.turns) == (None, 1.0, 1, 2)
    assert [(tool_call.name, tool_call.result) for tool_call in episode.tool_calls] == [("price", "3.5")]


@pytest.mark.long
def test_agents_an_mcp_server_a_game_and_two_roles_train_in_one_run(tmp_path):
    def example(name):
        source = load_recipe(EXAMPLES / f"{name}.toml").source[0]
        return source.model_dump(include={"env", "agent", "mcp", "tasks"}, exclude_none=True) | {"name": name}

    recipe = write_recipe(
        tmp_path,
        model=curt_model(tmp_path),
        run={"steps": 8},
        rollout={"max_episode_tokens": 2000, "max_turn_tokens": 12},
        algorithm={"name": "ppo"},
        trainer={"batch_size": 12, "threads": 1},
        tools={"workers": 1},
        check={"enabled": False},
    )
    sources = [
        *map(example, ("openai", "pydantic-ai", "mcp")),
        {"name": "game", "env": "gem:game:GuessTheNumber-v0-easy"},
    ]
    sources += [
        {"name": name, "env": f"{TOY_ENVS}:{env}", "tool_workers": 0}
        for name, env in (("setter", "Setter"), ("toy", "Letters"))
    ]
    fw.train(recipe, {"source": sources})
    run = RunFiles(tmp_path / "run")
    run.assert_each_step_was_done_once()
    trained = run.episodes(state="trained")
    assert {episode["source"] for episode in trained} == {source["name"] for source in sources}
    assert run.worst_mismatch < 1e-6 and not run.summary["episodes"]["failed"]
    assert any("tools/price/calls" in row for row in run.steps)
    assert all(len(episode["info"]["attempts"]) == 2 for episode in trained if episode["source"] == "setter")
    assert any("set_by" in episode["task"] for episode in trained if episode["source"] == "toy")


@pytest.mark.long
@pytest.mark.parametrize("name", ["openai", "mcp", "anthropic", "agents-sdk"])
def test_an_example_passes_the_check(name):
    report = json.loads(freewheel("check", EXAMPLES / f"{name}.toml", "--seconds", 1, "--json").stdout)
    assert report["passed"] and ("price" in json.dumps(report)) == (name == "mcp")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"agent": ["true"]}, "Letters.reset would never run"),
        ({"env": ""}, "set either env"),
        ({"env": "", "agent": f"{EXAMPLES / 'mcp_env.py'}:runs"}, "has no function 'runs'"),
        ({"env": "", "agent": "json:loads"}, "wrong signature"),
        ({"env": "", "agent": "python agent.py"}, "a command as a list of words"),
        ({"env": "", "agent": ["no-such-program"]}, "'no-such-program' is not found"),
        ({"env": "", "agent": ["true"]}, 'Set tasks = "file.jsonl"'),
        ({"env": "", "agent": ["true"], "options": {"a": 1}}, "takes no options or judge"),
        ({"mcp": [{}]}, "give either command"),
        ({"env": "gem:game:GuessTheNumbr-v0-easy"}, "Did you mean 'game:GuessTheNumber-v0-easy'"),
        ({"env": "gem:rg:leg_counting"}, "reasoning-gym:leg_counting"),
        ({"env": "gem:game:Sudoku-v0-easy", "options": {"train_tasks": 0}}, "train_tasks is 0"),
    ],
)
def test_a_source_that_cannot_work_is_explained(tmp_path, source, message):
    with pytest.raises(fw.InputError, match=message):
        with_sources(write_recipe(tmp_path, source=source), play_turns)


@pytest.mark.parametrize("name", ["pydantic-ai", "anthropic", "agents-sdk"])
def test_a_framework_example_is_scored_when_it_runs_out_of_turns(name):
    limits = ["rollout.max_episode_tokens=4000", "rollout.max_turn_tokens=99", "rollout.max_turns=1"]
    episode = with_sources(
        EXAMPLES / f"{name}.toml", lambda task_source: play_sampled(task_source, PRICING), *limits
    )
    assert (episode.error, episode.reward, episode.ending) == (None, 0.0, "max_turns")


@pytest.mark.parametrize("name", ["anthropic", "agents-sdk"])
@pytest.mark.filterwarnings("ignore:Tool 'made_up' not found")
@pytest.mark.parametrize("turn", ["x" * 200, format_call("made_up", {}), ""], ids=["cut", "unknown", "empty"])
def test_a_harness_is_scored_whatever_the_model_says(name, turn):
    limits = ["rollout.max_episode_tokens=4000", "rollout.max_turn_tokens=99"]
    episode = with_sources(
        EXAMPLES / f"{name}.toml", lambda task_source: play_sampled(task_source, [turn, "No"]), *limits
    )
    assert (episode.error, episode.reward, len(episode.traces)) == (None, 0.0, 1)
