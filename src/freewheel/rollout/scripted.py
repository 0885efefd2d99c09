"""Plays an episode whose turns come from a script instead of a model."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias

from freewheel.chat.reply import Reply, parse_reply
from freewheel.config.sections.rollout import PlaySettings
from freewheel.envs.runtime.faults import EnvFault
from freewheel.envs.runtime.session import Session
from freewheel.gateway.request import ChatRequest
from freewheel.records import Episode, Message
from freewheel.rollout.assistant import AgentEpisode, AssistantTurn
from freewheel.rollout.task_source import TaskSource
from freewheel.rollout.turns import add_intermediate_rewards, as_context, score, step_env

FALLBACK_REPLY = "I don't know."
"""What an agent is told when it goes on past the end of the script."""


class ScriptContext(Protocol):
    """What a script can see of its episode."""

    @property
    def schemas(self) -> list[dict[str, Any]]: ...
    async def demonstrate(self, result: Any, /) -> str | None: ...


NextTurn: TypeAlias = Callable[[Any], Awaitable[str | None]]
"""From the last turn's result to the next turn's text, or to None when the script has ended."""
Script: TypeAlias = Callable[[ScriptContext], NextTurn]
"""Makes the function that writes an episode's turns. It is called again if the episode restarts."""
OnAgentTurn: TypeAlias = Callable[[ChatRequest, Reply], None]
"""Is told each request of an agent that the script answers, and the answer."""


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
    task_source: TaskSource[PlaySettings],
    episode: Episode,
    script: Script,
    *,
    scored: bool,
    on_agent_turn: OnAgentTurn = lambda request, reply: None,
) -> None:
    """Fill in `episode`. If the environment goes wrong it gets an `error`."""
    settings = task_source.settings

    async def play(session: Session) -> float | None:
        if settings.agent:
            assistant = _ScriptedAssistant(session, script, on_agent_turn)
            await AgentEpisode(session, episode, assistant, settings).play()
        else:
            await _play_env(session, episode, script, settings.max_turns)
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
        result = _as_result(response.messages)
    if not episode.turns:
        raise EnvFault("demonstrate yielded no turn")
    episode.ending = episode.ending or "max_turns"


class _ScriptedAssistant:
    """Answers an agent's requests from a script. It is also that script's context."""

    def __init__(self, session: Session, script: Script, on_turn: OnAgentTurn) -> None:
        self.schemas: list[dict[str, Any]] = []
        """The tools of the agent's latest request."""
        self._session = session
        self._next_turn = script(self)
        self._on_turn = on_turn
        self._has_begun = False
        self._one_at_a_time = asyncio.Lock()

    async def demonstrate(self, result: Any, /) -> str | None:
        return await self._session.demonstrate(result)

    async def reply(self, request: ChatRequest) -> AssistantTurn:
        async with self._one_at_a_time:  # an agent may make requests side by side
            self.schemas = [] if request.max_tool_calls == 0 else request.tools
            result = _as_result(after_last_turn(request.messages)) if self._has_begun else None
            self._has_begun = True
            text = await self._next_turn(result)
        if text is None:
            return AssistantTurn(parse_reply(FALLBACK_REPLY))
        reply = parse_reply(text)
        self._on_turn(request, reply)
        return AssistantTurn(reply)


def after_last_turn(messages: Sequence[Message]) -> list[Message]:
    """The messages that follow the assistant's last, or all of them if it has none."""
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return list(messages[max(turns, default=-1) + 1 :])


def _as_result(messages: Sequence[Message]) -> Any:
    """What a script's `yield` gives back."""
    results = [message["content"] for message in messages]
    return results[0] if len(results) == 1 else results
