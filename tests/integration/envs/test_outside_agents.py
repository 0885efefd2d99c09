"""The examples, public collections and self-play, in whole runs and by script."""

import asyncio
import json
import os
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from pytest import approx

import freewheel as fw
from freewheel.chat.hermes import format_call
from freewheel.config.loading import load_recipe
from freewheel.config.sections.rollout import SamplingSettings
from freewheel.engines.router import Router
from freewheel.envs.adapters.reasoning_gym import HARMLESS
from freewheel.rollout.runner import RolloutRunner
from freewheel.rollout.scripted import play_script, saying
from freewheel.rollout.task_source import TaskSources

from support.chats import ScriptedEngine, make_renderer
from support.models import curt_model
from support.paths import ROOT
from support.runs import TOY_ENVS, RunFiles, freewheel, write_recipe

EXAMPLES = ROOT / "examples"
PRICING = [format_call("price", {"item": "tea"}), "7.0"]


@pytest.fixture(autouse=True)
def this_python(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def with_stages(recipe, work, *overrides):
    async def main():
        task_sources = TaskSources()
        loaded = [
            await task_sources.load(each)
            for each in load_recipe(recipe, ["tools.workers=0", *overrides]).source
        ]
        async with AsyncExitStack() as cleanup:
            await task_sources.start(cleanup, trial=False)
            return await work(*loaded)

    return asyncio.run(main())


async def say(task_source, turns, task=0):
    await play_script(task_source, episode := fw.Episode(task_source.tasks[task]), saying(turns), scored=True)
    return episode


async def sample(task_source, turns, *peers):
    """With an engine that says these turns, to whichever episode asks next."""
    renderer, episode = make_renderer(), fw.Episode(task_source.tasks[0])
    runner, *others = (
        RolloutRunner(each, renderer, 10**6, SamplingSettings()) for each in (task_source, *peers)
    )
    runner.peers = {each.task_source.settings.name: each for each in others}
    await runner.play(episode, Router([ScriptedEngine(turns, renderer.end_of_turn)]))
    return episode


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("openai", []),
        ("openai", [f'source.shop.agent=["python", "{EXAMPLES / "openai_agent.py"}"]']),
        ("pydantic-ai", []),
        ("mcp", []),
    ],
    ids=["openai", "command", "pydantic-ai", "mcp"],
)
def test_each_example_calls_its_tool_and_scores_in_one_trace(name, overrides):
    limits = ["rollout.max_episode_tokens=4000", "rollout.max_turn_tokens=99"]
    episode = with_stages(
        EXAMPLES / f"{name}.toml", lambda task_source: sample(task_source, PRICING), *limits, *overrides
    )
    assert (episode.error, episode.reward, len(episode.traces), episode.turns) == (None, 1.0, 1, 2)
    assert [(each.name, each.result) for each in episode.tool_calls] == [("price", "3.5")]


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
    assert {each["source"] for each in trained} == {each["name"] for each in sources}
    assert run.worst_mismatch < 1e-6 and not run.summary["episodes"]["failed"]
    assert any("tools/price/calls" in row for row in run.steps)
    assert all(len(each["info"]["attempts"]) == 2 for each in trained if each["source"] == "setter")
    assert any("set_by" in each["task"] for each in trained if each["source"] == "toy")


@pytest.mark.long
@pytest.mark.parametrize("name", ["openai", "mcp"])
def test_an_example_passes_the_check(name):
    report = json.loads(freewheel("check", EXAMPLES / f"{name}.toml", "--seconds", 1, "--json").stdout)
    assert report["passed"] and ("price" in json.dumps(report)) == (name == "mcp")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"agent": "a.py:run"}, "set either env"),
        ({"env": "", "agent": f"{EXAMPLES / 'mcp_env.py'}:runs"}, "has no function 'runs'"),
        ({"env": "", "agent": "json:loads"}, "wrong signature"),
        ({"env": "", "agent": "python agent.py"}, "a command as a list of words"),
        ({"env": "", "agent": ["no-such-program"]}, "'no-such-program' is not found"),
        ({"env": "", "agent": ["true"]}, 'Set tasks = "file.jsonl"'),
        ({"env": "", "agent": ["true"], "options": {"a": 1}}, "takes no mcp, options"),
        ({"mcp": [{}]}, "give either command"),
        ({"env": "gem:game:GuessTheNumbr-v0-easy"}, "Did you mean 'game:GuessTheNumber-v0-easy'"),
        ({"env": "gem:rg:leg_counting"}, "reasoning-gym:leg_counting"),
        ({"env": "gem:game:Sudoku-v0-easy", "options": {"train_tasks": 0}}, "train_tasks is 0"),
    ],
)
def test_a_source_that_cannot_work_is_explained(tmp_path, source, message):
    with pytest.raises(fw.InputError, match=message):
        with_stages(write_recipe(tmp_path, source=source), say)


def test_a_gem_game_pays_for_each_turn_and_its_episodes_do_not_share_their_luck(tmp_path):
    import gem

    game = gem.make("game:GuessTheNumber-v0-hard")
    game.reset(seed=48 + 3)
    wrong = game.game_number % 20 + 1
    turns = [f"\\boxed{{{guess}}}" for guess in (wrong, wrong, game.game_number)]
    expected = [game.step(turn)[1] for turn in turns]

    async def work(task_source):
        episodes = await asyncio.gather(*(say(task_source, turns, task) for task in [3, 4, 5] * 6))
        return (
            episodes[::3],
            await sample(task_source, ["I think " * 20]),
            await say(task_source, [PRICING[0]]),
        )

    episodes, cut, dodged = with_stages(
        write_recipe(tmp_path, source={"env": "gem:game:GuessTheNumber-v0-hard"}),
        work,
        "rollout.max_episode_tokens=2000",
    )
    assert expected == [0, 0, 1]
    assert {(tuple(each.turn_rewards), each.ending, each.messages[0]["content"]) for each in episodes} == {
        (tuple(expected), "finished", episodes[0].messages[0]["content"])
    }
    assert cut.ending == "max_tokens" and cut.reward == dodged.reward < 0


def test_reasoning_gym_scores_the_last_answer_with_its_own_verifier(tmp_path):
    from reasoning_gym import create_dataset

    entry = create_dataset("leg_counting", seed=0, size=100, max_animals=3)[48]
    right = f"<answer>{entry['answer']}</answer>"

    async def work(task_source):
        return [
            await say(task_source, [turn])
            for turn in (f"<answer>-1</answer> no, {right}", "<answer>x</answer>", entry["answer"])
        ]

    source = {"env": "reasoning-gym:leg_counting", "options": {"max_animals": 3}}
    episodes = with_stages(write_recipe(tmp_path, source=source), work)
    assert [each.reward for each in episodes] == [1, 0, 0] and episodes[0].messages[1]["content"] == entry[
        "question"
    ]


@pytest.mark.parametrize("name", HARMLESS)
def test_an_answer_never_runs_as_code_and_right_ones_still_score(name, tmp_path):
    from reasoning_gym import create_dataset

    answers = [each["answer"] for each in create_dataset(name, seed=0, size=56)][48:]
    code = f"__import__('os').mkdir({str(tmp_path / 'ran')!r})"

    async def work(task_source):
        await say(task_source, [f"<answer>{code}</answer>"])
        return [
            await say(task_source, [f"<answer>{each}</answer>"], task) for task, each in enumerate(answers)
        ]

    episodes = with_stages(write_recipe(tmp_path, source={"env": f"reasoning-gym:{name}"}), work)
    # Some of its own answers leave the integral unsolved, which would pass for every task.
    assert [each.reward for each in episodes] == ["Integral" not in each for each in answers]
    assert not (tmp_path / "ran").exists()


def test_the_framework_example_is_scored_when_it_runs_out_of_turns():
    limits = ["rollout.max_episode_tokens=4000", "rollout.max_turn_tokens=99", "rollout.max_turns=1"]
    episode = with_stages(
        EXAMPLES / "pydantic-ai.toml", lambda task_source: sample(task_source, PRICING), *limits
    )
    assert (episode.error, episode.reward, episode.ending) == (None, 0.0, "max_turns")


def propose(example, **changes):
    """The turns that find an example's evidence and propose it."""
    from freewheel.envs.builtin.search.archipelago import archipelago

    ids = {row["title"]: row["id"] for row in archipelago()[0]}
    proposal = {
        "question": example["question"],
        "answer": example["answer"],
        "evidence": [ids[each] for each in example["hops"]],
    }
    return [
        *(format_call("search", {"query": each}) for each in example["hops"][1:]),
        format_call("propose", proposal | changes),
    ]


@pytest.mark.parametrize(("solved", "challenge", "offers"), [(0, 0, 0), (1, 0.75, 1), (2, 1, 1), (4, 0, 1)])
def test_a_proposer_is_paid_for_a_question_that_is_answered_only_sometimes(solved, challenge, offers):
    async def work(proposer, solver):
        example = proposer.tasks[0]["example"]
        return await sample(
            proposer, [*propose(example), *[example["answer"]] * solved, *["No idea"] * 4], solver
        )

    episode = with_stages(
        "search-self-play", work, "rollout.max_turn_tokens=500", "rollout.max_episode_tokens=4000"
    )
    assert episode.reward_parts == approx({"supported": 1, "challenge": challenge})
    assert [(each.source, dict(each.task)) for each in episode.proposed_tasks] == [
        ("solve", episode.info["proposal"])
    ] * offers


@pytest.mark.parametrize(
    ("changes", "flaw"),
    [
        ({"answer": "Atlantis"}, "does not hold the answer"),
        ({"evidence": ["p0", "p1"]}, "that you have seen"),
        ({"question": "Which island am I thinking of?"}, "leads to it"),
        ({"answer": ""}, "from 1 to 6 words"),
        ({"answer": "port"}, "gives its answer away"),
    ],
)
def test_a_question_that_its_evidence_does_not_support_earns_nothing_and_is_not_attempted(changes, flaw):
    async def work(proposer, solver):
        return await sample(proposer, propose(proposer.tasks[0]["example"], **changes), solver)

    episode = with_stages(
        "search-self-play", work, "rollout.max_turn_tokens=500", "rollout.max_episode_tokens=4000"
    )
    assert (episode.reward, episode.proposed_tasks) == (0, []) and flaw in episode.tool_calls[-1].result


def test_a_question_must_start_from_the_tasks_own_passage():
    async def work(proposer, solver):
        other = proposer.tasks[-1]["example"]
        turns = [format_call("search", {"query": other["hops"][0]}), *propose(other)]
        return await sample(proposer, turns, solver)

    episode = with_stages(
        "search-self-play", work, "rollout.max_turn_tokens=500", "rollout.max_episode_tokens=4000"
    )
    assert episode.reward == 0 and "the passage that you were given" in episode.tool_calls[-1].result


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_the_self_play_recipe_trains_both_roles(tmp_path):
    freewheel("train", "search-self-play", f"run.dir={tmp_path}")
    run = RunFiles(tmp_path)
    run.assert_each_step_was_done_once()
    episodes = {each["id"]: each for each in run.episodes()}
    backward = [
        episodes[record.episodes[index]]
        for record in run.records()
        for index in {index for update in record.updates for names in update for index, _ in names}
    ]
    assert any(each["reward_parts"].get("challenge") for each in backward)
    assert any(each["source"] == "solve" and "hops" not in each["task"] for each in backward)
