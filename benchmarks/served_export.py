"""Scores a run's export through a real vLLM, and compares it with Freewheel's own result on the same tasks.

vLLM is started by the command in the export's model card. It gets only messages and tools, so it renders
the prompts and parses the calls itself. The prompts of plain transformers are compared too.
"""

import argparse
import asyncio
import copy
import itertools
import json
import math
import re
import shlex
import tempfile
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import httpx2
from measure import print_header, print_row
from transformers import AutoTokenizer
from vllm_server import HOST, serving

from freewheel.chat.messages import call_arguments
from freewheel.chat.reply import Reply
from freewheel.commands.export.model_card import SERVED_NAME
from freewheel.commands.export.run import export_policy
from freewheel.commands.frozen_model import frozen_model
from freewheel.config.loading import load_recipe
from freewheel.config.recipe import Recipe
from freewheel.config.sections.rollout import EvalSettings
from freewheel.envs.runtime.faults import EnvFault
from freewheel.envs.runtime.session import Session
from freewheel.model.folder import base_of
from freewheel.monitoring.eval_scores import Z_95
from freewheel.records import Episode, Message, ToolCall
from freewheel.rollout.eval_episodes import play_all
from freewheel.rollout.task_source import TaskSource, TaskSources
from freewheel.rollout.turns import add_intermediate_rewards, score, step_env
from freewheel.startup.pinned_model import as_trained
from freewheel.store.folder import RunFolder

CONCURRENCY = 16


@dataclass
class Turn:
    prompt: list[int]
    sampled: list[int]


@dataclass
class Served:
    episode: Episode
    turns: list[Turn] = field(default_factory=list)


async def play_own(recipe: Recipe, settings: EvalSettings) -> tuple[list[Episode], list[dict[str, Any]]]:
    """As `freewheel eval` does. Also the tools that every episode has."""
    async with AsyncExitStack() as cleanup:
        frozen = await frozen_model(recipe, [(settings, settings)], cleanup)
        (runner,) = frozen.runners
        work = play_all(settings, runner, frozen.router, itertools.count(), frozen.concurrency)
        return await frozen.serve(work), [tool.schema for tool in runner.task_source.host.tools.values()]


async def play_served(settings: EvalSettings, own: list[Episode], port: int) -> list[Served]:
    task_sources = TaskSources()
    task_source = await task_sources.load(settings)
    played = [Served(Episode(episode.task, episode.id, episode.source, episode.group)) for episode in own]
    room = asyncio.Semaphore(CONCURRENCY)
    async with AsyncExitStack() as cleanup:
        await task_sources.start(cleanup, trial=False)
        client = httpx2.AsyncClient(base_url=f"http://{HOST}:{port}/v1", timeout=None, trust_env=False)
        await cleanup.enter_async_context(client)

        async def play(served: Served) -> None:
            async with room:
                try:
                    await task_source.play(
                        served.episode, lambda session: converse(task_source, session, served, client)
                    )
                except EnvFault as fault:
                    served.episode.error = str(fault)

        await asyncio.gather(*map(play, played))
    return played


async def converse(
    task_source: TaskSource[EvalSettings], session: Session, served: Served, client: Any
) -> float:
    episode = served.episode
    settings = task_source.settings
    episode.messages += await session.reset(episode)
    while episode.ending is None:
        request = {
            "model": SERVED_NAME,
            "messages": episode.messages,
            "tools": list(session.schemas) or None,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "top_k": settings.support_limit or 0,
            "max_tokens": settings.max_turn_tokens,
            "return_token_ids": True,
        }
        response = await client.post("/chat/completions", json=request)
        if response.is_error:
            raise EnvFault(f"vLLM answered {response.status_code}: {response.text}")
        (choice,) = response.json()["choices"]
        served.turns.append(Turn(response.json()["prompt_token_ids"], choice["token_ids"]))
        reply = as_reply(choice["message"])
        first_call = len(episode.tool_calls)
        episode.messages.append(reply.as_message(first_call))
        episode.turn_rewards.append(0.0)
        episode.final_text = reply.text
        if choice["finish_reason"] == "length":
            episode.ending = "max_tokens"
            break
        env_response = await step_env(session, reply, episode, first_call)
        episode.messages += env_response.messages
        episode.ending = env_response.ending or ("max_turns" if episode.turns >= settings.max_turns else None)
        add_intermediate_rewards(episode, session.take_intermediate_rewards())
    return await score(session, episode, settings.reward.weights)


def as_reply(message: Message) -> Reply:
    """Only what vLLM's parser found is a call."""
    calls = []
    for call in message.get("tool_calls") or ():
        try:
            arguments = call_arguments(call)
        except ValueError:
            arguments = None
        if isinstance(arguments, dict):
            calls.append(ToolCall(call["function"]["name"], arguments))
        else:
            calls.append(ToolCall("", {}, "Error: the arguments are not an object.", valid=False, error=True))
    return Reply((message.get("content") or "").strip(), message.get("reasoning") or "", calls, [])


def own_turns(episode: Episode) -> list[Turn]:
    turns = []
    for trace in episode.traces:
        start = 0
        for end in trace.turn_ends:
            start = trace.action_mask.index(1, start)
            turns.append(Turn(list(trace.tokens[:start]), list(trace.tokens[start:end])))
            start = end
    return turns


def plain_prompts(tokenizer: Any, episode: Episode, tools: list[dict[str, Any]]) -> list[list[int]]:
    """What transformers makes of the messages before each sampled turn."""
    messages = copy.deepcopy(episode.messages)
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = call_arguments(call)
    places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    prompts = []
    for turn, place in enumerate(places[len(places) - len(own_turns(episode)) :]):
        offered = [*tools, *(tool.schema for tool in episode.added_tools if tool.turn <= turn)]
        encoded = tokenizer.apply_chat_template(messages[:place], offered or None, add_generation_prompt=True)
        prompts.append(encoded["input_ids"])
    return prompts


def print_prompts(out: Path, own: list[Episode], served: list[Served], tools: list[dict[str, Any]]) -> None:
    """vLLM's prompts can be compared only until it has sampled a different turn."""
    tokenizer = AutoTokenizer.from_pretrained(out)
    counts: Counter[tuple[str, bool, str]] = Counter()

    def compare(program: str, number: int, prompt: list[int], trained: list[int]) -> None:
        same_text = tokenizer.decode(prompt) == tokenizer.decode(trained)
        counts[program, number > 0, "tokens" if prompt == trained else "text" if same_text else "other"] += 1

    for episode, other in zip(own, served, strict=True):
        turns = own_turns(episode)
        for number, prompt in enumerate(plain_prompts(tokenizer, episode, tools)):
            compare("transformers", number, prompt, turns[number].prompt)
        for number, (ours, theirs) in enumerate(zip(turns, other.turns, strict=False)):
            compare("vLLM", number, theirs.prompt, ours.prompt)
            if ours.sampled != theirs.sampled:
                break
    print_header("Prompts of", "Turns", "The trained tokens", "Their text, split otherwise", "Other text")
    for program, is_later in itertools.product(("transformers", "vLLM"), (False, True)):
        cells = [counts[program, is_later, kind] for kind in ("tokens", "text", "other")]
        print_row(program, "later" if is_later else "first", *cells)


def print_scores(own: list[Episode], served: list[Served]) -> None:
    """A failed episode scores 0."""
    pairs = list(zip(own, served, strict=True))
    ours = [episode.reward or 0.0 for episode in own]
    theirs = [other.episode.reward or 0.0 for other in served]
    changes = [after - before for before, after in zip(ours, theirs, strict=True)]
    reach = Z_95 * stdev(changes) / math.sqrt(len(changes)) if len(changes) > 1 else math.inf
    change = fmean(changes)
    alike = [
        [turn.sampled for turn in own_turns(episode)] == [turn.sampled for turn in other.turns]
        for episode, other in pairs
    ]
    print_header("Episodes", "Freewheel", "vLLM", "Paired difference (95% interval)", "Same sampled tokens")
    interval = f"{change:+.3f} ({change - reach:+.3f} to {change + reach:+.3f})"
    print_row(len(own), f"{fmean(ours):.3f}", f"{fmean(theirs):.3f}", interval, sum(alike))
    print()
    for (episode, other), is_alike in zip(pairs, alike, strict=True):
        if episode.reward != other.episode.reward or episode.error:
            cause = episode.error or other.episode.error or f"{'the same' if is_alike else 'other'} tokens"
            print(
                f"- {episode.task.id}: {episode.reward} and {other.episode.reward}, with {json.dumps(cause)}"
            )


def serve_command(out: Path, program: str) -> list[str]:
    found = re.search(r"```sh\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)
    assert found is not None
    words = shlex.split(found[1].replace("\\\n", " "))
    return [program, *(str(base_of(out)) if word == "BASE" else word for word in words[1:])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the `vllm` command")
    parser.add_argument("run", type=Path)
    parser.add_argument("overrides", nargs="*", help="such as eval.val.max_tasks=20")
    parser.add_argument("--step", type=int, help="by default the one that `freewheel export` takes")
    parser.add_argument("--merge", action="store_true", help="add LoRA adapters into their model")
    parser.add_argument("--recipe", help="take the evaluation `val` from this recipe, not the run's")
    parser.add_argument(
        "--flags", default="--enforce-eager --max-model-len 4096", help="further ones for vLLM"
    )
    arguments = parser.parse_args()
    run = RunFolder.existing(arguments.run.absolute())
    recipe = load_recipe(arguments.recipe or run.recipe, arguments.overrides)
    settings = next((evaluation for evaluation in recipe.eval if evaluation.name == "val"), None)
    if settings is None or settings.agent:
        raise SystemExit("The recipe needs an evaluation named val, of an environment.")
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "export"
        choice = export_policy(run.path, out, arguments.step, merge=arguments.merge)
        checkpoint = run.checkpoints.path(choice.step)
        trained = as_trained(load_recipe(run.recipe), run).model.model_copy(update={"name": str(checkpoint)})
        recipe = recipe.model_copy(update={"model": trained, "warm_start": None})
        own, tools = asyncio.run(play_own(recipe, settings))
        command = [*serve_command(out, arguments.program), *shlex.split(arguments.flags)]
        with serving(command, out) as port:
            served = asyncio.run(play_served(settings, own, port))
        print(f"{checkpoint.name}, served by `{shlex.join(['vllm', *command[1:]])}`\n")
        print_scores(own, served)
        print()
        print_prompts(out, own, served, tools)


if __name__ == "__main__":
    main()
