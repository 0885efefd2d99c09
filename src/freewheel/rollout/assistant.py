"""Plays an episode whose turns come as messages, from a server or a person, instead of as sampled tokens."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from freewheel.chat.oversize import as_stored, is_oversized
from freewheel.chat.reply import Reply, call_id
from freewheel.chat.template_steps import HIDDEN_RESULT
from freewheel.config.sections.rollout import PlaySettings
from freewheel.envs.runtime.faults import EnvFault
from freewheel.envs.runtime.session import Session
from freewheel.gateway.request import CONTEXT_LENGTH_EXCEEDED, ChatRequest, ChatResponse, RequestError
from freewheel.image import text_of
from freewheel.records import Ending, Episode, Exceeded, Message, ToolCall, Trace
from freewheel.rollout.agent_requests import MAX_TURNS_EXCEEDED, max_turns_error, serve_agent
from freewheel.rollout.task_source import TaskSource
from freewheel.rollout.turns import add_intermediate_rewards, as_context, score, step_env


@dataclass
class AssistantTurn:
    """One turn, and what its writer knows of its tokens."""

    reply: Reply
    is_truncated: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_ids: list[int] = field(default_factory=list)
    sampled_ids: list[int] = field(default_factory=list)


class Assistant(Protocol):
    """Whoever writes the assistant's turns."""

    async def reply(self, request: ChatRequest) -> AssistantTurn:
        """`request` has the whole conversation and the tools on offer.

        A `RequestError` refuses this request, and fails the episode unless it says that the context is full.
        """


async def play_episode(task_source: TaskSource[PlaySettings], episode: Episode, assistant: Assistant) -> None:
    """Fill in `episode`. If the environment goes wrong it gets an `error`, and never a reward."""
    settings = task_source.settings
    conversation = AgentEpisode if settings.agent else _EnvEpisode

    async def play(session: Session) -> float:
        await conversation(session, episode, assistant, settings).play()
        if episode.proposed_tasks:
            raise EnvFault("it has a task for another source, and only a training run plays those")
        return await score(session, episode, settings.reward.weights)

    started = time.monotonic()
    try:
        await task_source.play(episode, play)
    except EnvFault as fault:
        episode.error = str(fault)
        episode.exceeded = fault.exceeded if episode.turns else None
    finally:
        episode.seconds = time.monotonic() - started


class _Conversation:
    """One episode's turns, under the same limits as when Freewheel's own engine samples them."""

    def __init__(
        self, session: Session, episode: Episode, assistant: Assistant, settings: PlaySettings
    ) -> None:
        self._session = session
        self._episode = episode
        self._assistant = assistant
        self._settings = settings
        self._call_count = 0

    async def _take_turn(self, request: ChatRequest) -> AssistantTurn:
        """Only the assistant can count tokens, so the limit on the context is applied to its answer."""
        limit = self._settings.max_episode_tokens
        too_long = RequestError(f"The messages don't fit in {limit} tokens.", CONTEXT_LENGTH_EXCEEDED)
        if is_oversized(request.messages, limit):
            raise too_long
        turn = await self._assistant.reply(request)
        if turn.prompt_tokens >= limit:
            raise too_long
        turn.is_truncated |= turn.prompt_tokens + turn.completion_tokens > limit
        _add_to_traces(self._episode.traces, turn)
        self._episode.turn_rewards.append(0.0)
        self._episode.final_text = turn.reply.text
        return turn


class _EnvEpisode(_Conversation):
    """The assistant and the environment take turns until one of them, or a limit, ends the episode."""

    async def play(self) -> None:
        episode = self._episode
        prompt = as_context(await self._session.reset(episode))
        episode.messages += as_stored(prompt, self._settings.max_episode_tokens)
        if is_oversized(prompt, self._settings.max_episode_tokens):
            raise EnvFault(f"its prompt does not fit in {self._settings.max_episode_tokens} tokens")
        while episode.ending is None:
            episode.ending = await self._play_turn(len(prompt))
            add_intermediate_rewards(episode, self._session.take_intermediate_rewards())

    async def _play_turn(self, prompt_size: int) -> Ending | None:
        episode = self._episode
        settings = self._settings
        shown = hide_old_results(episode.messages, prompt_size, settings.keep_tool_results)
        request = ChatRequest(episode.turns, shown, self._session.schemas, settings.max_turn_tokens)
        try:
            turn = await self._take_turn(request)
        except RequestError as error:
            if error.code == CONTEXT_LENGTH_EXCEEDED and episode.turns:
                return "max_tokens"
            raise EnvFault(f"the model refused turn {episode.turns + 1}: {error.message}") from None
        first_call = self._call_count
        self._call_count += len(turn.reply.calls)
        episode.messages.append(turn.reply.as_message(first_call))
        if turn.is_truncated:
            return "max_tokens"
        response = await step_env(self._session, turn.reply, episode, first_call)
        episode.messages += as_stored(response.messages, settings.max_episode_tokens)
        if response.ending or episode.turns >= settings.max_turns:
            return response.ending or "max_turns"
        return "max_tokens" if is_oversized(response.messages, settings.max_episode_tokens) else None


class AgentEpisode(_Conversation):
    """An agent has its own loop, and each of its requests is passed on to the assistant."""

    async def play(self) -> None:
        self._turns_started = 0
        self._latest: list[Message] = []
        self._awaiting_result: dict[str, ToolCall] = {}
        self._ending: Ending = "answered"
        self._limit_reached: Exceeded | None = None
        await self._session.reset(self._episode)
        try:
            await serve_agent(self._session, self._respond)
        except EnvFault as fault:
            fault.exceeded = fault.exceeded or self._limit_reached
            raise
        if not self._episode.turns:
            raise EnvFault("the agent got no answer from the model")
        self._episode.ending = self._limit_reached or self._ending

    async def _respond(self, request: ChatRequest) -> ChatResponse:
        self._record_results(request.messages)
        try:
            turn = await self._take_turn(self._within_limits(request))
        except RequestError as error:
            self._limit_reached = _LIMITS.get(error.code)
            raise
        message = turn.reply.as_message(self._call_count)
        self._record_turn(request.messages, message, turn.reply)
        self._limit_reached = "max_tokens" if turn.is_truncated else None
        self._ending = "finished" if turn.reply.calls else "answered"
        return ChatResponse(message, turn.is_truncated, turn.prompt_tokens, turn.completion_tokens)

    def _within_limits(self, request: ChatRequest) -> ChatRequest:
        if self._turns_started >= self._settings.max_turns:
            raise max_turns_error(self._settings.max_turns)
        self._turns_started += 1
        return request.limited_to(self._settings.max_turn_tokens)

    def _record_turn(self, history: list[Message], message: Message, reply: Reply) -> None:
        """A request that doesn't continue the one before, as a sub-agent's doesn't, is stored whole."""
        size = len(self._latest)
        continues = len(history) > size + 1 and history[:size] == self._latest
        if size and not continues:
            self._episode.branches.append((len(self._episode.messages), None))
        self._episode.messages += as_context(history[size + 1 :] if size and continues else history)
        self._episode.messages.append(message)
        self._latest = history
        for call in reply.calls:
            self._episode.tool_calls.append(call)
            self._awaiting_result[call_id(self._call_count)] = call
            self._call_count += 1

    def _record_results(self, messages: Sequence[Message]) -> None:
        for message in messages:
            call = self._awaiting_result.pop(message.get("tool_call_id", ""), None)
            if call:
                call.result = text_of(message["content"])


_LIMITS: dict[str, Exceeded] = {MAX_TURNS_EXCEEDED: "max_turns", CONTEXT_LENGTH_EXCEEDED: "max_tokens"}


def hide_old_results(messages: Sequence[Message], prompt_size: int, keep: int | None) -> list[Message]:
    """As in a `Transcript`, the prompt's results stay, and so do those of the latest turn."""
    shown = list(messages)
    if keep is None:
        return shown
    later = range(prompt_size, len(messages))
    latest_turn = max((index for index in later if messages[index]["role"] == "assistant"), default=0)
    results = [index for index in later if messages[index]["role"] == "tool"]
    for index in results[:-keep]:
        if index < latest_turn:
            shown[index] = messages[index] | {"content": HIDDEN_RESULT}
    return shown


def _add_to_traces(traces: list[Trace], turn: AssistantTurn) -> None:
    """The traces are for reading, not for training: they have no log-probabilities."""
    if not (turn.prompt_ids and turn.sampled_ids):
        return
    if not traces or traces[-1].tokens.tolist() != turn.prompt_ids[: len(traces[-1])]:
        traces.append(Trace())
    trace = traces[-1]
    trace.add_context(turn.prompt_ids[len(trace) :])
    count = len(turn.sampled_ids)
    trace.add_turn(turn.sampled_ids, [0.0] * count, [0] * count)
