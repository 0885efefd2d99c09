"""Plays an episode whose turns come from a script instead of a model."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from freewheel.chat.reply import parse_reply
from freewheel.config.sections.rollout import PlaySettings
from freewheel.envs.runtime.faults import EnvFault
from freewheel.envs.runtime.session import Session
from freewheel.gateway.openai_chat import ChatRequest, ChatResponse
from freewheel.records import Episode
from freewheel.rollout.agent_calls import out_of_turns, serve_agent
from freewheel.rollout.task_source import TaskSource
from freewheel.rollout.turns import credit, react, score

LAST_WORDS = "I don't know."
"""What an agent is told when it goes on past the end of the script."""


class ScriptContext(Protocol):
    """What a script can see of its episode."""

    @property
    def schemas(self) -> list[dict[str, Any]]: ...
    async def demonstrate(self, result: Any, /) -> str | None: ...


@dataclass
class _AgentContext:
    schemas: list[dict[str, Any]] = field(default_factory=list)
    """The tools of the agent's latest request."""

    async def demonstrate(self, result: Any, /) -> None:
        return None


Script: TypeAlias = Callable[[ScriptContext], Callable[[Any], Awaitable[str | None]]]
"""Given a scene, a function from the last turn's result to the next turn's text, or None."""


def demonstration(scene: ScriptContext) -> Callable[[Any], Awaitable[str | None]]:
    return scene.demonstrate


def saying(turns: Iterable[str]) -> Script:
    fixed = list(turns)

    def script(scene: ScriptContext) -> Callable[[Any], Awaitable[str | None]]:
        left = iter(fixed)

        async def next_turn(result: Any) -> str | None:
            return next(left, None)

        return next_turn

    return script


async def play_script(
    task_source: TaskSource[PlaySettings], episode: Episode, script: Script, *, scored: bool
) -> None:
    """Fill in `episode`. If the environment goes wrong it gets an `error`."""

    async def converse(session: Session) -> float | None:
        # A worked example in the prompt is context, as it is in a real episode.
        episode.messages += [
            message | {"weight": 0} if message["role"] == "assistant" else message
            for message in await session.reset(episode)
        ]
        next_turn, result = script(session), None
        while not episode.ending and episode.turns < task_source.settings.max_turns:
            if (text := await next_turn(result)) is None:
                break
            reply = parse_reply(text)
            episode.messages.append(reply.as_message(len(episode.tool_calls)))
            episode.turn_rewards.append(0.0)
            reaction = await react(session, reply, episode)
            episode.messages += reaction.messages
            episode.final_text, episode.ending = reply.text, reaction.ending
            credit(episode, session.take_credits())
            results = [message["content"] for message in reaction.messages]
            result = results[0] if len(results) == 1 else results
        if not episode.turns:
            raise EnvFault("demonstrate yielded no turn")
        episode.ending = episode.ending or "max_turns"
        return await score(session, episode, task_source.settings.reward.weights) if scored else None

    async def serve(session: Session) -> float | None:
        await session.reset(episode)
        scene = _AgentContext()
        next_turn = script(scene)
        call_numbers = 0

        async def answer(call: ChatRequest) -> ChatResponse:
            nonlocal call_numbers
            if episode.turns >= task_source.settings.max_turns:
                raise out_of_turns(task_source.settings.max_turns)
            episode.turn_rewards.append(0.0)
            scene.schemas = [] if call.max_tool_calls == 0 else call.tools
            text = await next_turn(call.messages[-1]["content"])
            reply = parse_reply(LAST_WORDS if text is None else text)
            episode.messages[:] = [*call.messages, reply.as_message(call_numbers)]
            episode.final_text = reply.text
            call_numbers += len(reply.calls)
            return ChatResponse(episode.messages[-1])

        await serve_agent(session, answer)
        episode.ending = "answered"
        return await score(session, episode, task_source.settings.reward.weights) if scored else None

    try:
        await task_source.play(episode, serve if task_source.settings.agent else converse)
    except EnvFault as fault:
        episode.error = str(fault)
