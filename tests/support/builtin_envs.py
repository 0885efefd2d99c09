"""Plays scripts in a built-in environment, in this process."""

import asyncio
from contextlib import AsyncExitStack

import psutil

from freewheel.chat.formats.hermes import format_call
from freewheel.records import Episode, Task
from freewheel.rollout.scripted import play_script, saying

from support.chats import make_task_source

TASK = {"question": "What is it?", "answer": "42"}


def play_scripts(env, scripts, tasks=None, **options):
    async def main():
        async with AsyncExitStack() as cleanup:
            task_source = await make_task_source(env, cleanup, options=options, max_turns=30)
            episodes = [Episode(Task(task)) for task in tasks or [TASK] * len(scripts)]
            for episode, script in zip(episodes, scripts, strict=True):
                await play_script(task_source, episode, script, scored=True)
            return episodes

    return asyncio.run(main())


def tool_results(env, tool, argument, values, **options):
    (episode,) = play_scripts(
        env, [saying(format_call(tool, {argument: value}) for value in values)], **options
    )
    assert episode.error is None and not psutil.Process().children(recursive=True)
    return [tool_call.result for tool_call in episode.tool_calls]
