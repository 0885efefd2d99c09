"""`freewheel play` as a process: in a terminal, under a debugger, and with a model."""

import json
import subprocess
import sys
import termios
import time

import pytest

from freewheel.chat.formats.hermes import format_call

from support.play_projects import in_terminal, shop_assistant, write_desk
from support.runs import COMMAND, freewheel
from support.servers import serving
from support.task_sources import play_turns, with_sources

HEAVY = {"torch", "transformers", "tokenizers", "numpy"}


@pytest.fixture
def recipe(tmp_path):
    return write_desk(tmp_path)


def play_listing_imports(*arguments, **options):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "play", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True, **options)
    timed = [line for line in done.stderr.splitlines() if line.startswith("import time:")]
    imports = {line.rpartition("|")[2].strip() for line in timed}
    assert "freewheel.commands.play.run" in imports
    return done, imports


def test_a_person_plays_without_torch_and_only_the_json_is_on_standard_output(recipe):
    done, imports = play_listing_imports(recipe, "--human", "--json", input="price('noisy')\n3\n")
    assert not imports & HEAVY
    episode = json.loads(done.stdout)
    assert (episode["task_id"], episode["reward"], episode["tool_calls"][0]["name"]) == ("tea", 1.5, "price")
    assert "printed by the tool\n" in done.stderr and "printed by its child\n" in done.stderr


def test_a_served_model_plays_without_torch(recipe):
    with serving(shop_assistant) as server:
        done, imports = play_listing_imports(recipe, "--url", server.url, "--model", "any", "--index", "1")
    assert not imports & HEAVY
    assert "assistant  4\n" in done.stdout


def test_breakpoints_in_plain_and_async_methods_outlast_the_timeouts(recipe):
    limits = ["rollout.episode_timeout=0.001", "tools.timeout=0.001"]
    recipe.with_name("desk.py").write_text(recipe.with_name("desk.py").read_text().partition("def close")[0])
    with in_terminal("play", recipe, *limits, "--human") as terminal:
        terminal.expect("assistant> ")
        terminal.type("price('debug')\n")
        terminal.expect("(Pdb) ")
        terminal.type("self.prices['debug'] = '\\x1b[2J' + item.upper()\n")
        terminal.expect("(Pdb) ")
        terminal.type("continue\n")
        terminal.expect("\\x1b[2JDEBUG")
        terminal.expect("assistant> ")
        terminal.type("debu\x7fug\n")
        terminal.expect("(Pdb) ")
        terminal.type("p episode.turns * 111\n")
        terminal.expect("222")
        terminal.type("continue\n")
        terminal.expect("0.25 x 2")
        assert terminal.exit_status() == 0
    assert b"\x1b[2J" not in terminal.shown


@pytest.mark.parametrize(
    ("typed", "keys", "message"),
    [
        ("", "\x03", "error: The episode was stopped."),
        pytest.param("price('debug')\n", "quit\n", "the debugger quit in the tool", marks=pytest.mark.long),
    ],
)
def test_stopping_closes_the_environment_and_leaves_the_terminal_usable(recipe, typed, keys, message):
    with in_terminal("play", recipe, "--human") as terminal:
        terminal.expect("assistant> ")
        if typed:
            terminal.type(typed)
            terminal.expect("(Pdb) ")
        terminal.type(keys)
        terminal.expect(message)
        assert terminal.exit_status() == 1
        assert termios.tcgetattr(terminal.descriptor)[3] & termios.ECHO
    assert recipe.with_name("closed").exists()
    assert b"Fatal" not in terminal.shown and b"KeyboardInterrupt" not in terminal.shown


@pytest.mark.long
def test_ctrl_c_at_the_debuggers_prompt_leaves_the_terminal_usable(recipe):
    with in_terminal("play", recipe, "--human") as terminal:
        terminal.expect("assistant> ")
        terminal.type("price('debug')\n")
        terminal.expect("(Pdb) ")
        while b"The episode was stopped" not in terminal.read() and terminal.process.poll() is None:
            terminal.type("\x03")
            time.sleep(0.5)  # the pace of the key presses
        assert terminal.exit_status() != 0
        assert termios.tcgetattr(terminal.descriptor)[3] & termios.ECHO


@pytest.mark.long
def test_a_worker_reports_a_breakpoint_and_where_a_tool_timed_out(recipe):
    async def scenario(source):
        return [
            await play_turns(source, [format_call("price", {"item": item})]) for item in ("debug", "stuck")
        ]

    stopped, stuck = with_sources(recipe, scenario, "tools.workers=1", "tools.timeout=3")
    assert "Only `freewheel play` gives breakpoint() a terminal" in stopped.error
    assert stuck.error == "the tool price took over 3 s" and "time.sleep(1000)" in stuck.traceback


@pytest.mark.long
def test_the_recipes_model_plays_and_its_prompt_is_shown_as_it_was_rendered(recipe):
    done, imports = play_listing_imports(recipe, "--json")
    assert "torch" not in imports
    assert json.loads(done.stdout)["messages"][-1]["role"] == "assistant"
    shown = " ".join(done.stderr.split())
    assert "<|im_start|>user How much is tea?<|im_end|> <|im_start|>assistant" in shown
    assert '"name": "price"' in shown


@pytest.mark.long
def test_a_run_prints_its_summary_as_json_and_a_step_of_it_can_be_chatted_with(recipe):
    run = recipe.with_name("run")
    small = ["run.steps=1", "rollout.group_size=2", "trainer.batch_size=2", "check.enabled=false"]
    summary = json.loads(freewheel("train", recipe, *small, f"run.dir={run}", "--json").stdout)
    assert (summary["status"], summary["steps"]) == ("finished", 1)
    done = freewheel("play", run, "--step", 1, "--chat", "--json", input="Hello there\n")
    assert f"Using {run}/checkpoints/" in done.stderr and "Hello there<|im_end|>" in done.stderr
    assert json.loads(done.stdout)["reward"] is None
    exported = json.loads(freewheel("export", run, run.with_name("out"), "--step", 1, "--json").stdout)
    assert exported["step"] == 1
    assert json.loads(freewheel("tasks", run, "--json").stdout)[0]["source"] == "desk"
