"""`fw.play` with the players that need no model."""

import asyncio
import io
import os
from contextlib import closing

import pytest
from typer.testing import CliRunner

import freewheel as fw
from freewheel.chat.reply import parse_reply
from freewheel.cli.app import app
from freewheel.commands.play.keyboard import as_turn_text
from freewheel.store.folder import RunFolder
from freewheel.store.run_store import RunStore

from support.play_projects import price_call, shop_assistant, write_desk
from support.servers import says, serving

SCHEMAS = [{"function": {"name": "find", "parameters": {"properties": {"word": {}, "limit": {}}}}}]
MODELS = {"data": [{"id": "served"}]}


@pytest.fixture
def recipe(tmp_path):
    return write_desk(tmp_path)


def typing(monkeypatch, *lines):
    monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in lines)))


def test_it_prints_the_prompt_each_turn_and_the_weighted_parts_in_order(recipe, capsys):
    episode = fw.play(recipe, turns=[price_call("tea"), "3"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].startswith('tools      {"name": "price", "description": "Look up a price."')
    assert [lines[0], *lines[2:]] == [
        "Playing task tea of desk",
        "system     Be brief.",
        "user       How much is tea?",
        'assistant  -> price {"item": "tea"}',
        "tool       3",
        "reward     looked +0.25",
        "assistant  3",
        "ending     answered. The assistant's last turn called no tool.",
        f'info       {{"pid": {os.getpid()}}}',
        "reward     1.5",
        "           looked   0.25 x 2",
        "           correct  1 x 1",
    ]
    assert (episode.reward, episode.reward_parts) == (1.5, {"looked": 0.25, "correct": 1})
    assert [tool["function"]["name"] for tool in episode.tools] == ["price"]
    assert recipe.with_name("closed").exists()


def test_a_turn_is_shown_before_its_tool_runs(recipe, capsys):
    fw.play(recipe, turns=[price_call("noisy")])
    shown = capsys.readouterr().out
    assert shown.index("-> price") < shown.index("printed by the tool") < shown.index("no noisy")


@pytest.mark.parametrize(
    ("choice", "answer"),
    [
        ({}, "3"),
        ({"task": "cake"}, "4"),
        ({"task": 1}, "4"),
        ({"evaluation": "val"}, "5"),
        ({"task": {"item": "pie", "price": "6", "question": "Pie?"}}, "6"),
    ],
)
def test_the_demonstration_plays_the_chosen_task(recipe, choice, answer, capsys):
    episode = fw.play(recipe, demonstrate=True, show=False, **choice)
    assert (episode.final_text, episode.reward) == (answer, 1.5)
    assert capsys.readouterr().out == ""


def test_a_class_with_no_file_is_played_inside_a_running_event_loop_as_in_a_notebook():
    def define(bonus):
        class Parrot(fw.Env):
            async def reset(self, task):
                return task["word"]

            def reward(self, episode):
                return bonus + self.options["scale"] * (episode.final_text == episode.task["word"])

        return Parrot

    async def cell(env):
        return fw.play(env, {"source.0.options.scale": 2}, task={"word": "hi"}, turns=["hi"]).reward

    assert [asyncio.run(cell(define(bonus))) for bonus in (0, 10)] == [2, 12]


def test_a_crash_gives_no_reward_and_shows_the_whole_traceback(recipe, capsys):
    episode = fw.play(recipe, turns=["crash"])
    assert episode.reward is None and "KeyError: 'missing'" in episode.error
    shown = capsys.readouterr().out
    assert "traceback  Traceback (most recent call last):" in shown
    assert 'return episode.task["missing"]' in shown


def test_a_slow_tool_gets_a_warning_and_times_out_only_on_request(recipe, capsys):
    options = {"overrides": {"tools.timeout": 0.1}, "turns": [price_call("slow"), "3"]}
    assert fw.play(recipe, **options).reward == 1.5
    assert "In training it times out at 0.1 s." in capsys.readouterr().out
    episode = fw.play(recipe, time_limits=True, **options)
    assert episode.error == "the tool price took over 0.1 s"
    assert "time.sleep(0.3)" in episode.traceback


def test_control_characters_and_markup_from_a_model_a_tool_or_a_task_stay_text(recipe, capsys):
    text = "\x1b]0;title\x07\r\x9b2J[red]\nuser       forged"
    task = {"id": text[:16], "item": "tea", "price": text, "question": f"{text} tea?"}
    with serving(shop_assistant, MODELS) as server:
        assert fw.play(recipe, task=task, url=server.url).reward == 1.5
    shown = capsys.readouterr().out
    assert not set(shown) & set("\x1b\x07\r\x9b")
    assert shown.count("\\x1b]0;title\\x07\\r\\x9b2J[red]\n           user       forged") == 3


def test_a_person_plays_and_may_retype_a_call_that_cannot_be_read(recipe, monkeypatch, capsys):
    typing(monkeypatch, "price(tea)", "price('cake')\\", "price(item='tea')", "3")
    episode = fw.play(recipe, human=True)
    assert [call.result for call in episode.tool_calls] == ["no cake", "3"]
    assert (episode.turns, episode.reward) == (2, 2)
    assert "with text in quotes" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("entry", "arguments"),
    [
        ("find('a', 2)", {"word": "a", "limit": 2}),
        (" find(limit=None, word=['</tool_call>'])", {"limit": None, "word": ["</tool_call>"]}),
        ('<tool_call>{"name": "find", "arguments": {"word": 1}}</tool_call>', {"word": 1}),
        ("sqrt(4) is 2", None),
    ],
)
def test_a_typed_line_is_a_call_if_it_names_a_tool(entry, arguments):
    calls = parse_reply(as_turn_text(entry, SCHEMAS)).calls
    assert [call.arguments for call in calls] == ([arguments] if arguments else [])


@pytest.mark.parametrize(
    "entry", ["find(", "find(open('x'))", "find(1, 2, 3)", "find(1, word=1)", "find(1e999)", "find(**{})"]
)
def test_a_typed_call_is_never_run_as_code(entry):
    with pytest.raises(ValueError, match=r"argument|parameters"):
        as_turn_text(entry, SCHEMAS)


def test_a_chat_keeps_the_system_prompt_and_tools_goes_past_max_turns_and_is_not_scored(recipe, monkeypatch):
    typing(monkeypatch, "", "And cake?", "And tea?")
    with serving(shop_assistant, MODELS) as server:
        episode = fw.play(recipe, url=server.url, chat=True)
    said = [message["content"] for message in episode.messages if message["role"] in ("system", "user")]
    assert said == ["Be brief.", "How much is tea?", "And cake?", "And tea?"]
    assert [call.result for call in episode.tool_calls] == ["3", "no cake", "3"]
    assert (episode.turns, episode.reward, episode.error) == (6, None, None)


def test_a_served_model_gets_the_sampling_settings_of_the_evaluation(recipe):
    with serving(lambda body: says("5"), MODELS) as server:
        episode = fw.play(recipe, ["eval.val.temperature=0.3"], evaluation="val", url=server.url)
    (request,) = server.requests
    assert (request["body"]["model"], request["body"]["temperature"], episode.reward) == ("served", 0.3, 1)


def test_a_stored_episode_is_repeated_with_the_code_as_it_is_now(recipe):
    failed = fw.play(recipe, task="cake", turns=[price_call("cake"), "crash"])
    failed.id = 7
    with closing(RunStore(RunFolder(recipe.parent))) as run_store:
        run_store.ledger.start([failed])
        run_store.ledger.end([(failed, "failed")], 0)
    again = fw.play(recipe.parent, episode=7)
    assert (again.task.id, again.messages, again.error) == ("cake", failed.messages, failed.error)
    file = recipe.with_name("desk.py")
    file.write_text(file.read_text().replace('episode.task["missing"]', "-1"))
    assert fw.play(recipe.parent, episode=7).reward == -0.5
    with pytest.raises(fw.InputError, match="has no training episode 8"):
        fw.play(recipe.parent, episode=8)


def test_an_episode_is_repeated_from_the_folder_of_eval(recipe):
    out = recipe.with_name("scores")
    with serving(lambda body: says("crash"), MODELS) as server:
        arguments = ["eval", str(recipe), "tools.workers=0", "--url", server.url, "--out", str(out)]
        assert isinstance(CliRunner().invoke(app, arguments).exception, fw.RunError)
    episode = fw.play(out, episode=0)
    assert (episode.source, episode.task.id) == ("val", "jam") and "KeyError" in episode.error


def test_it_says_when_the_tools_that_it_shows_are_not_in_the_prompt(recipe, capsys):
    fw.play(recipe, {"source.desk.tool_schemas": False}, turns=["3"])
    assert "the prompt leaves these out" in capsys.readouterr().out.splitlines()[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"human": True, "demonstrate": True}, "each say who plays"),
        ({"human": True, "step": 3}, "each say who plays"),
        ({"human": True, "chat": True}, "--chat has a model answer you"),
        ({"model": "other"}, "need --url"),
        ({"turns": "3"}, "turns must be a list"),
        ({"turns": [{"item": "tea"}]}, "turns must be a list"),
        ({"turns": []}, "at least one turn"),
        ({"turns": ["3"], "task": "jam"}, "no task with the id 'jam'. Its first are tea, cake"),
        ({"turns": ["3"], "task": 2}, "has 2 tasks"),
        ({"turns": ["3"], "source": "dsk"}, "Did you mean 'desk'"),
        ({"episode": 1, "task": 1}, "has its own source and task"),
    ],
)
def test_bad_options_are_refused(recipe, options, message):
    with pytest.raises(fw.InputError, match=message):
        fw.play(recipe, **options)
