"""The manual's Python runs, its TOML loads as a recipe, and its commands parse."""

import asyncio
import importlib
import json
import math
import re
import runpy
import shlex
import shutil
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
import tomli_w
import torch
import typer
from typer.main import get_command

import freewheel as fw
from freewheel.algorithms.objectives import ObjectiveInputs, find_objective
from freewheel.algorithms.sequences import Sequences
from freewheel.chat.formats.hermes import format_turn
from freewheel.chat.reply import parse_reply
from freewheel.cli.app import app
from freewheel.cli.starter import write_starter
from freewheel.commands.check.determinism import choose_cases
from freewheel.commands.check.restoring import find_bad_restores
from freewheel.config.algorithm_registry import OBJECTIVES
from freewheel.config.loading import BUILT_IN, load_recipe
from freewheel.config.resuming import load_resumed
from freewheel.image import images_in
from freewheel.rollout.group_reward import add_group_reward
from freewheel.rollout.scripted import demonstration, play_script
from freewheel.trainer.algorithm_inputs import AlgorithmInputs
from freewheel.trainer.plugins import load_advantage, load_objective

from support import manual
from support.contexts import contexts_seen
from support.paths import ROOT
from support.pictures import picture
from support.sandboxes import OBEDIENT_AGENT
from support.served_models import scripted_server
from support.servers import says, serving, verdict
from support.task_sources import play_sampled, play_turns, with_sources
from support.trl_example import run_trl_example

SHOP = {"name": "shop", "env": "shop.py:Shop", "tasks": "train.jsonl"}
MINIMAL_RECIPE = {"model": {"name": "tiny"}, "source": [SHOP]}
# It has every source and evaluation that a command in the manual overrides.
COMMAND_RECIPE = MINIMAL_RECIPE | {
    "run": {"dir": "run"},
    "source": [{"agent": ["node"], "name": "agent", "tasks": "train.jsonl"}, SHOP, SHOP | {"name": "essay"}],
    "eval": [{"source": "shop"}],
}
PLACEHOLDERS = {"[KEY=VALUE...]": ""}
SCHEMA = {"name": "note", "parameters": {"type": "object", "properties": {"text": {"type": "string"}}}}
TASK = {"question": "How much is tea?", "answer": "3.5", "item": "tea", "order": 7, "tools": [SCHEMA]}
JSON_HEADERS = {"Content-Type": "application/json"}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A working folder in which the examples' modules can import each other."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SHOP_KEY", "key-of-the-shop")
    monkeypatch.setenv("SLACK_HOOK", "http://127.0.0.1/hook")
    Path("train.jsonl").write_text(json.dumps(TASK))
    yield
    sys.modules.pop("shop", None)


def write_recipe(table):
    Path("recipe.toml").write_text(tomli_w.dumps(table))
    return Path("recipe.toml")


def recipe_with(**source):
    return write_recipe(MINIMAL_RECIPE | {"source": [{"name": "example", "tasks": "train.jsonl"} | source]})


def call(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    tool_call = {"id": "a", "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [tool_call]}


def play(recipe, *turns):
    texts = [turn if isinstance(turn, str) else format_turn(turn) for turn in turns]
    episode = with_sources(recipe, lambda source: play_turns(source, texts))
    assert not episode.error
    assert not any(tool_call.error for tool_call in episode.tool_calls)
    return episode


def demonstrate(recipe):
    async def work(source):
        episode = fw.Episode(source.tasks[0])
        await play_script(source, episode, demonstration, scored=True)
        return episode

    return with_sources(recipe, work)


def run_in_module(block):
    """For an addition to Freewheel's own source: it sees the names of the file that it belongs in."""
    name = block.file_name.removeprefix("In src/").removesuffix(".py").replace("/", ".")
    namespace = dict(vars(importlib.import_module(name)))
    exec(block.text, namespace)
    return namespace


def registered_objective():
    (block,) = [block for block in manual.blocks("python") if block.file_name.endswith("_registry.py")]
    return run_in_module(block)["OBJECTIVES"]["reinforce"]


def run_shop(block, monkeypatch):
    recipe = recipe_with(env="shop.py:Shop")
    assert play(recipe, call("price", item="tea"), "3.5").reward == 1
    assert play(recipe, "4.0").reward == 0


def run_taught_shop(block, monkeypatch):
    assert demonstrate(recipe_with(env="taught_shop.py:TaughtShop")).reward == 1


def run_restart(block, monkeypatch):
    source = {"env": "restart.py:Restart", "max_turns": 30}
    recipe = write_recipe(MINIMAL_RECIPE | {"source": [source]})
    turns = [*[format_turn(call("search", query="tea"))] * 20, "No luck.", "I give up."]
    episode = with_sources(recipe, lambda source: play_turns(source, turns))
    *_, last_of_attempt, restarted = contexts_seen(episode)
    assert last_of_attempt[-1]["content"].startswith("You are out of turns.")
    assert restarted[-1]["content"].endswith("A failed attempt: No luck.")
    assert all(message["role"] in ("system", "user") for message in restarted)


def run_desk(block, monkeypatch):
    turns = [call("note", text="hi"), call("log_in", password="x"), call("refund", order=7), "Done."]
    assert play(recipe_with(env="desk.py:Desk"), *turns).reward == 1


def run_stack(block, monkeypatch):
    async def work(source):
        assert source.continues_episodes
        return await find_bad_restores(source, await choose_cases(source), thorough=True)

    recipe = recipe_with(env="stack.py:Stack")
    assert play(recipe, *[call("push", item="tea")] * 3, "Done.").reward == 1
    assert with_sources(recipe, work) == []


def run_team(block, monkeypatch):
    table = tomllib.loads(manual.blocks("toml", [block.page])[0].text)
    episode = play(write_recipe(MINIMAL_RECIPE | table), call("delegate", questions=["Tea?", "Jam?"]), "3.5")
    assert episode.reward == 1
    assert [clerk.messages[0]["content"] for clerk in episode.sub_episodes] == ["Tea?", "Jam?"]


def run_sums(block, monkeypatch):
    recipe = write_recipe(MINIMAL_RECIPE | {"source": [{"env": "sums.py:Sums"}]})
    assert play(recipe, "7").reward == 1


def run_maths(block, monkeypatch):
    assert play(recipe_with(env="maths.py:Maths"), r"\boxed{7/2}").reward == 1


def run_capitals(block, monkeypatch):
    episode = play(recipe_with(env="capitals.py:Capitals"), "3.5 or 4.0")
    assert episode.reward == 1
    assert runpy.run_path("capitals.py")["Capitals"].audit(None, episode) == 0


def run_essay(block, monkeypatch):
    with serving(lambda body: verdict(8)) as server:
        judge = {"url": server.url, "model": "grader", "rubric": "Is it right?"}
        episode = play(recipe_with(env="essay.py:Essay", reward={"judge": judge}), "3.5")
    assert episode.reward_parts == {"quality": 0.8, "length": -0.003}


def run_riddles(block, monkeypatch):
    async def work(source):
        group = [await play_turns(source, [answer]) for answer in ("3.5", "3.5", "4")]
        await add_group_reward(source, group)
        return [episode.reward for episode in group]

    assert with_sources(recipe_with(env="riddles.py:Riddles"), work) == [1.05, 1.05, 0.1]


def run_quiz(block, monkeypatch):
    episode = with_sources(
        recipe_with(env="quiz.py:Quiz"), lambda source: play_sampled(source, ["3.5\nMore"])
    )
    assert (episode.final_text, episode.reward) == ("3.5", 1)


def with_model(name, url, env):
    source = {"name": "example", "tasks": "train.jsonl", "env": env}
    return write_recipe(MINIMAL_RECIPE | {"source": [source], "models": {name: {"url": url, "model": "m"}}})


def run_reader(block, monkeypatch):
    with serving(lambda body: says("It is 3.5.")) as server:
        recipe = with_model("expert", server.url, "reader.py:Reader")
        episode = play(recipe, call("ask_expert", question="Tea?"), "3.5")
    assert (episode.reward, episode.tool_calls[0].result) == (1, "It is 3.5.")


def run_booking(block, monkeypatch):
    with serving(lambda body: says("Tea." if len(body["messages"]) == 2 else "###STOP###")) as server:
        episode = play(
            with_model("user", server.url, "booking.py:Booking"), call("order", item="tea"), "Done."
        )
    assert (episode.reward, episode.ending) == (1, "answered")


def run_chart(block, monkeypatch):
    picture(0, 99, 99).save("chart.png")
    Path("train.jsonl").write_text(json.dumps(TASK | {"file": "chart.png"}))
    episode = play(recipe_with(env="chart.py:Chart"), call("zoom", x=40, y=40), "3.5")
    assert (episode.reward, len(images_in(episode.messages))) == (1, 2)


def run_agent(block, monkeypatch):
    episode = with_sources(recipe_with(agent="agent.py:run"), lambda source: play_sampled(source, ["3.5"]))
    assert episode.reward == 1


def run_tutor(block, monkeypatch):
    episode = fw.play(recipe_with(agent="agent.py:run", env="tutor.py:Tutor"), demonstrate=True)
    assert episode.reward_parts == {"correct": 1}


def use_unsorted_words():
    if not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")
    Path("train.jsonl").write_text(json.dumps({"words": "pear\napple\n"}))


def run_shell_env(block, monkeypatch):
    use_unsorted_words()
    recipe = recipe_with(env="shell_env.py:ShellTask")
    assert play(recipe, call("bash", command="sort words.txt > sorted.txt"), "Done.").reward == 1
    assert play(recipe, call("bash", command="mkfifo sorted.txt"), "Done.").reward == 0


def run_sorting(block, monkeypatch):
    use_unsorted_words()
    Path("obey.py").write_text(OBEDIENT_AGENT)
    recipe = recipe_with(agent=["python", "-IS", "obey.py"], env="sorting.py:Sorting")
    assert fw.play(recipe, turns=["sort -o words.txt words.txt", "Done."]).reward == 1


def run_test_till(block, monkeypatch):
    runpy.run_path(block.file_name)["test_the_right_sum_is_rewarded"]()


def run_plugins(block, monkeypatch):
    """Loading one calls it, and checks its result."""
    algorithm = {"advantage": "mine.py:rank", "objective": "mine.py:reinforce"}
    settings = load_recipe(write_recipe(MINIMAL_RECIPE | {"algorithm": algorithm})).algorithm
    inputs = AlgorithmInputs(
        plugins=dict.fromkeys([settings.advantage, settings.objective], block.text.encode())
    )
    assert load_advantage(settings, inputs)(torch.tensor([0.0, 1.0]), settings).tolist() == [-0.5, 0.5]
    assert load_objective(settings, inputs)


def run_experiment(block, monkeypatch):
    """Its overrides are loaded, but no run is started: the controller's tests train from Python."""
    recipes = []

    def train(recipe):
        recipes.append(recipe)
        return {"status": "finished", "steps": recipe.run.steps}

    monkeypatch.setattr("freewheel.commands.train.run.run_training", train)
    monkeypatch.setattr(
        "freewheel.commands.train.run.resume_training",
        lambda run, overrides: train(load_recipe("recipe.toml", overrides)),
    )
    write_recipe(MINIMAL_RECIPE)
    runpy.run_path("experiment.py")
    assert [recipe.run.steps for recipe in recipes] == [1, 2]


def run_tutorial_shop(block, monkeypatch):
    Path(block.file_name).unlink()
    write_starter(Path("shop"))
    assert block.text == f"# {block.file_name}\n{Path(block.file_name).read_text()}"
    assert demonstrate("shop/recipe.toml").reward_parts == {"correct": 1, "looked_up": 1}


def run_tutorial_client(block, monkeypatch):
    def answer(body):
        last = body["messages"][-1]
        message = {"content": last["content"]} if last["role"] == "tool" else call("price", item="red kettle")
        return 200, {"choices": [{"message": message}]}, JSON_HEADERS

    monkeypatch.syspath_prepend(Path("shop").absolute())
    with serving(answer) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        assert runpy.run_path(block.file_name)["message"].content == "120"


def run_stream(block, monkeypatch):
    printed = []

    async def run():
        async with scripted_server(["It is 120."]) as client:
            code = block.text.replace("http://127.0.0.1:8000/v1", str(client.base_url))
            await asyncio.to_thread(exec, code, {"print": lambda text, **_: printed.append(text)})

    asyncio.run(run())
    assert "".join(printed) == "It is 120."


def run_objective(block, monkeypatch):
    """With the registration that follows it on the page."""
    function = run_in_module(block)["reinforce"]
    monkeypatch.setattr("freewheel.algorithms.objectives.reinforce", function, raising=False)
    monkeypatch.setitem(OBJECTIVES, "reinforce", registered_objective())
    settings = load_recipe("vault-grpo", ["algorithm.objective=reinforce"]).algorithm
    logprobs = torch.tensor([-1.0, -2.0])
    tokens = ObjectiveInputs(logprobs, logprobs, torch.tensor([3.0, 3.0]), Sequences.of([2], logprobs.device))
    objective, clipped = find_objective(settings.objective)(tokens, settings)
    assert objective.tolist() == [-3, -6]
    assert not clipped.any()
    twice_as_likely = replace(tokens, old_logprobs_A=logprobs - math.log(2))
    objective, _ = find_objective(settings.objective)(twice_as_likely, settings)
    assert objective.tolist() == pytest.approx([-6, -12])


def run_registration(block, monkeypatch):
    assert "reinforce" in run_in_module(block)["OBJECTIVES"]


def run_call_format(block, monkeypatch):
    call_format = runpy.run_path(block.file_name)["FORMAT"]
    (parsed,) = parse_reply('<call>price {"item": "tea"}</call>', call_format).calls
    assert (parsed.name, parsed.arguments, parsed.valid) == ("price", {"item": "tea"}, True)
    (broken,) = parse_reply("<call>price {</call>", call_format).calls
    assert not broken.valid


RUNNERS = {
    "shop.py": run_shop,
    "taught_shop.py": run_taught_shop,
    "desk.py": run_desk,
    "team.py": run_team,
    "restart.py": run_restart,
    "stack.py": run_stack,
    "sums.py": run_sums,
    "maths.py": run_maths,
    "capitals.py": run_capitals,
    "essay.py": run_essay,
    "riddles.py": run_riddles,
    "quiz.py": run_quiz,
    "reader.py": run_reader,
    "booking.py": run_booking,
    "chart.py": run_chart,
    "agent.py": run_agent,
    "tutor.py": run_tutor,
    "shell_env.py": run_shell_env,
    "sorting.py": run_sorting,
    "test_till.py": run_test_till,
    "mine.py": run_plugins,
    "experiment.py": run_experiment,
    "finetune.py": run_trl_example,
    "shop/shop.py": run_tutorial_shop,
    "shop/ask.py": run_tutorial_client,
    "In src/freewheel/algorithms/objectives.py": run_objective,
    "In src/freewheel/config/algorithm_registry.py": run_registration,
    "stream.py": run_stream,
    "compact.py": run_call_format,
}


@pytest.mark.parametrize("block", manual.blocks("python"), ids=str)
def test_python_example_does_what_its_page_says(block, monkeypatch):
    assert block.file_name in RUNNERS, "Begin the block with `# NAME.py`, and give that name a runner."
    for neighbour in manual.blocks("python", [block.page]):
        file = Path(neighbour.file_name)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(neighbour.text)
    RUNNERS[block.file_name](block, monkeypatch)


@pytest.mark.parametrize("block", manual.blocks("toml"), ids=str)
def test_toml_example_loads_as_a_recipe(block):
    load_recipe(write_recipe(MINIMAL_RECIPE | tomllib.loads(block.text)))


def test_the_tutorial_shows_the_recipe_that_init_writes():
    (block,) = manual.blocks("toml", [ROOT / "docs" / "tutorial.md"])
    write_starter(Path("shop"))
    assert tomllib.loads(block.text) == tomllib.loads(Path("shop/recipe.toml").read_text())


def test_no_example_escapes_these_tests_by_its_language():
    assert {block.language for block in manual.blocks()} <= {"python", "toml", "sh", "yaml", "text"}


def commands_in(snippets):
    """Each `freewheel ...` with the snippet that holds it, as the words after `freewheel`."""
    commands = []
    for snippet in snippets:
        text = re.sub(r"\bN\b", "1", snippet.text.replace("\\\n", " "))
        for placeholder, value in PLACEHOLDERS.items():
            text = text.replace(placeholder, value)
        for line in re.findall(r"^freewheel ([^;>\n]+)", text, re.MULTILINE):
            commands.append((snippet, shlex.split(line, comments=True)))
    return commands


def assert_is_valid(name, *arguments):
    if name.startswith("--"):
        assert any(name in option.opts for option in get_command(app).params)
        return
    command = get_command(app).commands[name]
    parameters = command.make_context(name, list(arguments)).params
    overrides = list(parameters.get("overrides") or ())
    stand_in = write_recipe(COMMAND_RECIPE)
    built_in = BUILT_IN / f"{parameters.get('recipe')}.toml"
    if name == "resume":
        load_resumed(stand_in, overrides)
    else:
        load_recipe(built_in if built_in.is_file() else stand_in, overrides)


@pytest.mark.parametrize(("block", "words"), commands_in(manual.blocks("sh")), ids=str)
def test_command_in_a_block_parses_and_has_valid_overrides(block, words, monkeypatch):
    if block.page.name == "CONTRIBUTING.md":  # its command follows the registration of a new objective
        monkeypatch.setitem(OBJECTIVES, "reinforce", registered_objective())
    assert_is_valid(*words)


def test_the_ray_job_runs_a_valid_command():
    ray_job = manual.read(ROOT / "examples" / "cluster" / "rayjob.yaml")
    (command,) = re.findall(r"entrypoint: freewheel (.+)", ray_job)
    assert_is_valid(*shlex.split(command))


def test_commands_in_sentences_have_valid_names_flags_and_overrides():
    """A sentence may leave a command's arguments out, as in "run `freewheel export --merge` first"."""
    commands = commands_in(manual.inline_code())
    assert commands
    for span, words in commands:
        try:
            assert_is_valid(*words)
        except typer.BadParameter as error:
            assert type(error).__name__ == "MissingParameter", f"{span}: {error}"
