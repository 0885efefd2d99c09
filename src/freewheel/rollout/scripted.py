"""Plays an episode whose turns come from a script instead of a model."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from freewheel.chat.reply import parse_reply
from freewheel.config.sections.rollout import PlaySettings
from freewheel.envs.runtime.faults import EnvFault
from freewheel.envs.runtime.session import Session
from freewheel.gateway.request import ChatRequest, ChatResponse
from freewheel.records import Episode
from freewheel.rollout.agent_requests import max_turns_error, serve_agent
from freewheel.rollout.task_source import TaskSource
from freewheel.rollout.turns import add_intermediate_rewards, as_context, score, step_env

FALLBACK_REPLY = "I don't know."
"""What an agent is told when it goes on past the end of the script."""


class ScriptContext(Protocol):
    """What a script can see of its episode."""

    @property
    def schemas(self) -> list[dict[str, Any]]: ...
    async def demonstrate(self, result: Any, /) -> str | None: ...


@dataclass
class _AgentContext:
    """An agent has no demonstrations, and its tools are those of its latest request."""

    schemas: list[dict[str, Any]] = field(default_factory=list)

    async def demonstrate(self, result: Any, /) -> None:
        return None


NextTurn: TypeAlias = Callable[[Any], Awaitable[str | None]]
"""From the last turn's result to the next turn's text, or to None when the script has ended."""
Script: TypeAlias = Callable[[ScriptContext], NextTurn]
"""Makes the function that writes an episode's turns. It is called again if the episode restarts."""


def demonstration(context: ScriptContext) -> NextTurn:
    """The script of the environment's own `demonstrate`."""
    return context.demonstrate


def saying(turns: Iterable[str]) -> Script:
    """A script that says these turns, whatever their results."""
    fixed = list(turns)

    def script(context: ScriptContext) -> NextTurn:
        remaining = iter(fixed)

        async def next_turn(result: Any) -> str | None:
            return next(remaining, None)

        return next_turn

    return script


async def play_script(
    task_source: TaskSource[PlaySettings], episode: Episode, script: Script, *, scored: bool
) -> None:
    """Fill in `episode`. If the environment goes wrong it gets an `error`."""
    settings = task_source.settings
    play_turns = _play_agent if settings.agent else _play_env

    async def play(session: Session) -> float | None:
        await play_turns(session, episode, script, settings.max_turns)
        return await score(session, episode, settings.reward.weights) if scored else None

    try:
        await task_source.play(episode, play)
    except EnvFault as fault:
        episode.error = str(fault)


async def _play_env(session: Session, episode: Episode, script: Script, max_turns: int) -> None:
    episode.messages += as_context(await session.reset(episode))
    next_turn = script(session)
    result = None
    call_count = 0
    while not episode.ending and episode.turns < max_turns:
        text = await next_turn(result)
        if text is None:
            break
        reply = parse_reply(text)
        episode.messages.append(reply.as_message(call_count))
        episode.turn_rewards.append(0.0)
        response = await step_env(session, reply, episode, call_count)
        call_count += len(reply.calls)
        episode.messages += response.messages
        episode.final_text = reply.text
        episode.ending = response.ending
        add_intermediate_rewards(episode, session.take_intermediate_rewards())
        results = [message["content"] for message in response.messages]
        result = results[0] if len(results) == 1 else results
    if not episode.turns:
        raise EnvFault("demonstrate yielded no turn")
    episode.ending = episode.ending or "max_turns"


async def _play_agent(session: Session, episode: Episode, script: Script, max_turns: int) -> None:
    await session.reset(episode)
    context = _AgentContext()
    next_turn = script(context)
    call_count = 0

    async def respond(request: ChatRequest) -> ChatResponse:
        nonlocal call_count
        if episode.turns >= max_turns:
            raise max_turns_error(max_turns)
        episode.turn_rewards.append(0.0)
        context.schemas = [] if request.max_tool_calls == 0 else request.tools
        text = await next_turn(request.messages[-1]["content"])
        reply = parse_reply(FALLBACK_REPLY if text is None else text)
        episode.messages[:] = [*request.messages, reply.as_message(call_count)]
        episode.final_text = reply.text
        call_count += len(reply.calls)
        return ChatResponse(episode.messages[-1])

    await serve_agent(session, respond)
    episode.ending = "answered"
