"""An external agent stores `info`, and with a class beside it gives demonstrations and is rescored."""

import json
import sys
from contextlib import closing

import pytest
import tomli_w

import freewheel as fw
from freewheel.chat.transcript import is_trained_turn
from freewheel.commands.rescore import rescore
from freewheel.config.loading import load_recipe
from freewheel.rollout.demonstrations import demonstrate_all
from freewheel.store.folder import RunFolder
from freewheel.store.run_store import RunStore

from support.play_projects import price_call
from support.runs import freewheel
from support.task_sources import with_sources

AGENT = """
import json, os, sys, types, urllib.request

TOOLS = [{"type": "function", "function": {"name": "price", "parameters": {"type": "object"}}}]

def ask(endpoint, messages, tools):
    body = json.dumps({"model": endpoint.model, "messages": messages, "tools": tools}).encode()
    headers = {"Authorization": f"Bearer {endpoint.api_key}"}
    request = urllib.request.Request(f"{endpoint.base_url}/chat/completions", body, headers)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]

def run(task, endpoint):
    messages = [{"role": "user", "content": task["question"]}]
    endpoint.info["lookups"] = 0
    while True:
        messages.append(ask(endpoint, messages, TOOLS))
        if not messages[-1].get("tool_calls"):
            break
        endpoint.info["lookups"] += 1
        messages.append({"role": "tool", "tool_call_id": messages[-1]["tool_calls"][0]["id"], "content": "3"})
    if task.get("summarises"):
        ask(endpoint, [{"role": "user", "content": f"Sum up: {messages[-1]['content']}"}], [])
    return {"correct": float(messages[-1]["content"]) == 3}

if __name__ == "__main__":
    given = {name: os.environ[f"OPENAI_{name.upper()}"] for name in ("base_url", "api_key", "model")}
    endpoint = types.SimpleNamespace(info={}, **given)
    print(json.dumps(run(json.load(sys.stdin), endpoint) | {"info": endpoint.info}))
"""
TUTOR = """
import freewheel as fw

class Teaching(fw.Env):
    def demonstrate(self, task):
        price = yield {"name": "price", "arguments": {"item": "tea"}}
        yield price
        yield "Tea is cheap."

class Tutor(Teaching):
    def reward(self, episode):
        return {"effort": self.options["each"] * self.info["lookups"], "said": float(episode.final_text)}
"""
AGENTS = {"function": "agent.py:run", "program": [sys.executable, "agent.py"]}
SCORED = {"env": "tutor.py:Tutor", "options": {"each": 10}}
TURNS = [price_call("tea"), "3"]


def write_project(folder, task=None, **source):
    (folder / "agent.py").write_text(AGENT)
    (folder / "tutor.py").write_text(TUTOR)
    (folder / "train.jsonl").write_text(json.dumps({"question": "Tea?"} | (task or {})))
    source = {"agent": AGENTS["function"], "tasks": "train.jsonl"} | source
    recipe = {"model": {"name": "tiny"}, "tools": {"workers": 0}, "source": [source]}
    (folder / "recipe.toml").write_text(tomli_w.dumps(recipe))
    return folder / "recipe.toml"


def store_two_episodes(recipe):
    episodes = [fw.play(recipe, turns=turns) for turns in (TURNS, ["20"])]
    episodes[1].id = 1
    folder = RunFolder(recipe.parent)
    with closing(RunStore(folder)) as run_store:
        run_store.ledger.start(episodes)
        run_store.ledger.end([(episode, "trained") for episode in episodes], 0)
    return folder


def rescored(folder, overrides):
    result = rescore(folder, load_recipe(folder.recipe, overrides), None)
    assert not result.unscored
    return [(change.old_reward, change.new_reward, change.new_rank) for change in result.changes]


@pytest.mark.parametrize("kind", AGENTS)
def test_info_is_kept_and_a_class_beside_the_agent_scores_from_it(tmp_path, kind, capsys):
    episode = fw.play(write_project(tmp_path, agent=AGENTS[kind]), turns=TURNS)
    assert (episode.info, episode.reward_parts) == ({"lookups": 1}, {"correct": 1})
    assert capsys.readouterr().out.splitlines()[2:6] == [
        "user       Tea?",
        'assistant  -> price {"item": "tea"}',
        "tool       3",
        "assistant  3",
    ]
    episode = fw.play(write_project(tmp_path, agent=AGENTS[kind], **SCORED), demonstrate=True)
    assert (episode.source, episode.reward_parts) == ("agent", {"effort": 10, "said": 3})


@pytest.mark.parametrize(("kind", "info"), [("function", {"lookups": 0}), ("program", {})])
def test_an_agent_that_crashes_leaves_its_traceback(tmp_path, kind, info):
    episode = fw.play(write_project(tmp_path, agent=AGENTS[kind]), turns=["three"])
    assert (episode.reward, episode.info) == (None, info)
    assert 'float(messages[-1]["content"])' in episode.traceback and "ValueError" in episode.error


def test_a_demonstration_trains_each_turn_once_in_the_context_that_the_agent_gave_it(tmp_path):
    recipe = write_project(tmp_path, {"summarises": True}, env="tutor.py:Teaching")
    main, summary = with_sources(recipe, lambda source: demonstrate_all(source, None))
    assert [is_trained_turn(message) for message in main.messages] == [False, True, False, True]
    assert main.messages[1]["tool_calls"][0]["id"] == main.messages[2]["tool_call_id"]
    assert main.messages[3]["content"] == "3"
    assert [schema["function"]["name"] for schema in main.schemas] == ["price"]
    assert [message["content"] for message in summary.messages] == ["Sum up: 3", "Tea is cheap."]
    assert summary.schemas == []


def test_a_class_that_is_added_after_the_run_rescores_its_episodes(tmp_path):
    folder = store_two_episodes(write_project(tmp_path))
    added = {"source.agent.env": f"{tmp_path}/tutor.py:Tutor", "source.agent.options.each": 10}
    assert rescored(folder, added) == [(1, 13, 2), (0, 20, 1)]


@pytest.mark.parametrize("kind", AGENTS)
def test_an_agents_own_parts_get_new_weights_unless_its_code_has_changed(tmp_path, kind):
    folder = store_two_episodes(write_project(tmp_path, agent=AGENTS[kind]))
    assert rescored(folder, {"source.agent.reward.weights.correct": -2}) == [(1, -2, 2), (0, 0, 1)]
    (tmp_path / "agent.py").write_text(AGENT.replace("== 3", "== 20"))
    with pytest.raises(fw.RunError, match="computes its own reward, and has changed"):
        rescored(folder, {})


@pytest.mark.long
def test_a_run_with_workers_is_warm_started_from_an_agents_demonstration(tmp_path):
    recipe = write_project(tmp_path, env="tutor.py:Teaching")
    (tmp_path / "agent.py").write_text(AGENT.replace('float(messages[-1]["content"]) == 3', "1"))
    settings = ["tools.workers=1", "run.steps=1", "rollout.group_size=2", "trainer.batch_size=2"]
    settings += ["warm_start.source=agent", "warm_start.steps=2", "warm_start.batch_size=2"]
    settings += ["check.enabled=false", "rollout.max_turn_tokens=4", f"run.dir={tmp_path}/run"]
    freewheel("train", recipe, *settings)
    rows = freewheel("episodes", tmp_path / "run", "--jsonl").stdout.splitlines()
    assert {json.dumps(json.loads(row)["info"]) for row in rows} == {'{"lookups": 0}'}
    weighted = freewheel("rescore", tmp_path / "run", "source.agent.reward.weights.correct=2", "--json")
    assert {change["new_reward"] for change in json.loads(weighted.stdout)["changes"]} == {2}
