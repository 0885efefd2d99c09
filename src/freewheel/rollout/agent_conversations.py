"""Answers an agent's requests with the policy, and turns them into the episode's messages and traces.

An agent sends its whole history each time, and may branch, retry or run sub-agents. A request whose messages
continue an earlier request and its response continues that turn's tokens. Any other is rendered afresh.
"""

import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TypeAlias

from freewheel.chat.formats.reasoning import THINK
from freewheel.chat.messages import call_arguments
from freewheel.chat.renderer import Renderer
from freewheel.chat.reply import Reply, call_id
from freewheel.chat.trace_builder import SampledTokens, TraceBuilder, Turn, split_into_branches
from freewheel.config.sections.rollout import PlaySettings
from freewheel.engines.protocol import Completion
from freewheel.envs.runtime.faults import EnvFault
from freewheel.errors import InputError
from freewheel.gateway.request import ChatRequest, ChatResponse, RequestError
from freewheel.records import Ending, Episode, Message, ToolCall
from freewheel.rollout.agent_requests import MAX_TURNS_EXCEEDED, max_turns_error
from freewheel.rollout.stop_texts import cut_at_stop_text
from freewheel.rollout.turns import as_context

Generate: TypeAlias = Callable[[Sequence[int], int, int], Awaitable[Completion]]
"""Takes a context, the most tokens to sample, and how many of the context's tokens have their routes."""
CHARACTERS_PER_TOKEN = 8
"""More than ordinary text has."""


@dataclass(eq=False)
class _Exchange:
    """One request and its response, kept so that a later request can be matched to it."""

    request: ChatRequest
    turn: Turn
    history: list[object]
    """The match key of each of the request's messages, and then of the response."""
    reply: Reply
    message: Message
    is_truncated: bool
    can_continue: bool
    """Whether its tokens say just what the agent was told, so that a later turn can extend them."""
    has_follow_up: bool = False
    """Whether a later request continued from its response, with its tokens or not."""


class AgentConversations:
    """All that one agent has asked the policy in one episode."""

    def __init__(
        self,
        episode: Episode,
        renderer: Renderer,
        settings: PlaySettings,
        token_limit: int,
        generate: Generate,
    ) -> None:
        self._episode = episode
        self._renderer = renderer
        self._settings = settings
        self._token_limit = token_limit
        self._generate = generate
        self._builder = TraceBuilder(renderer, episode.traces)
        self._exchanges: list[_Exchange] = []
        self._latest_history: list[object] = []
        self._turns_started = 0
        self._call_count = 0
        self._awaiting_result: dict[str, tuple[ToolCall, float]] = {}
        """Tool calls by id, with the time at which they were made."""
        self.limit_error: RequestError | None = None
        """The last limit that the agent ran into, unless it went on after that."""
        self.tool_names: dict[str, None] = {}

    @property
    def prompt_never_fit(self) -> bool:
        return not self._turns_started and self.limit_error is not None

    @property
    def is_out_of_turns(self) -> bool:
        return self.limit_error is not None and self.limit_error.code == MAX_TURNS_EXCEEDED

    async def respond(self, request: ChatRequest) -> ChatResponse:
        """Calls of this must begin in the order in which the requests were made."""
        shared = request.shared_messages
        history = [*self._latest_history[:shared], *map(match_key, request.messages[shared:])]
        self._latest_history = history
        turn = self._start_turn(request, history)
        context = turn.context()
        room = self._token_limit - len(context)
        max_tokens = min(self._settings.max_turn_tokens, room, request.max_tokens or room)
        completion = await self._generate(context, max_tokens, turn.routed_tokens)
        completion, cut_text = cut_at_stop_text(
            self._renderer, completion, request.stop, context, turn.routed_tokens
        )
        may_call = request.max_tool_calls != 0
        reply = self._renderer.parse(context, completion.tokens, request.tools, cut_text, may_call=may_call)
        dropped_calls = _drop_extra_calls(reply, request.max_tool_calls)
        message = reply.as_message(self._call_count)
        self._record_calls(request, reply)
        sampled = SampledTokens(
            completion.tokens,
            completion.logprobs,
            completion.versions,
            completion.supports,
            completion.routes,
        )
        turn.set_sampled(sampled, reply.thinking)
        exchange = _Exchange(
            request=request,
            turn=turn,
            history=[*history, match_key(message)],
            reply=reply,
            message=message,
            is_truncated=completion.finish == "length",
            can_continue=cut_text is None and not dropped_calls,
        )
        self._exchanges.append(exchange)
        return ChatResponse(message, exchange.is_truncated, len(context), len(completion.tokens))

    def fill_in_episode(self, delivered: Collection[int] | None) -> None:
        """`delivered` has the requests whose responses the agent got. It is None if the agent was cut off."""
        if delivered is None:
            self._write(self._exchanges)
            return
        exchanges = _without_retries([item for item in self._exchanges if item.request.number in delivered])
        self._write(exchanges)
        if self.prompt_never_fit:
            return
        if not exchanges:
            raise EnvFault("the agent got no answer from the model")
        self._episode.final_text = exchanges[-1].reply.text
        self._episode.ending = self._ending(exchanges[-1])

    def _start_turn(self, request: ChatRequest, history: list[object]) -> Turn:
        """Raises RequestError if the request is past a limit, or the template refuses it."""
        earlier = self._find_earlier(request, history)
        self._record_results(request, earlier)
        if earlier:
            earlier.has_follow_up = True
        if self._turns_started >= self._settings.max_turns:
            self.limit_error = max_turns_error(self._settings.max_turns)
            raise self.limit_error
        if self._is_far_too_long(request):
            raise self._context_error("far more")
        turn = self._render(request, earlier)
        if turn.context_length >= self._token_limit:
            raise self._context_error(str(turn.context_length))
        self._turns_started += 1
        self.limit_error = None
        return turn

    def _find_earlier(self, request: ChatRequest, history: list[object]) -> _Exchange | None:
        """The longest exchange that this request continues."""
        matches = [item for item in self._exchanges if item.history == history[: len(item.history)]]
        if not matches:
            return None
        longest = max(len(match.history) for match in matches)
        newest_first = [match for match in reversed(matches) if len(match.history) == longest]
        if len(newest_first) == 1:
            return newest_first[0]
        return max(newest_first, key=lambda match: (_count_echoes(match, request), not match.has_follow_up))

    def _render(self, request: ChatRequest, earlier: _Exchange | None) -> Turn:
        schemas = request.tools if self._settings.tool_schemas else []
        new_messages = request.messages[len(earlier.history) :] if earlier else []
        parent = earlier.turn if earlier and self._can_extend(earlier, request, new_messages) else None
        calls = request.messages[len(earlier.history) - 1].get("tool_calls", ()) if earlier else ()
        try:
            return self._builder.next_turn(parent, new_messages, lambda: request.messages, schemas, calls)
        except InputError:
            raise  # the recipe's fault, and not the agent's
        except Exception as error:  # a template can raise anything on a client's data
            message = f"The model's chat template refused the request: {error}"
            raise RequestError(message, param="messages") from None

    def _can_extend(self, earlier: _Exchange, request: ChatRequest, new_messages: list[Message]) -> bool:
        if not earlier.can_continue or not new_messages:
            return False
        if self._settings.tool_schemas and earlier.request.tools != request.tools:
            return False
        # A template may treat a system or assistant message by what came long before it.
        return all(message["role"] in ("user", "tool") for message in new_messages)

    def _is_far_too_long(self, request: ChatRequest) -> bool:
        """Encodes only its beginning, since encoding megabytes would hold up every other episode."""
        size = CHARACTERS_PER_TOKEN * self._token_limit
        if sum(len(message["content"]) for message in request.messages) <= size:
            return False
        text = "".join(map(_content_without_reasoning, request.messages))
        while size < len(text):
            if len(self._renderer.vocabulary.encode(text[:size])) > 2 * self._token_limit:
                return True
            size *= 2
        return False

    def _context_error(self, token_count: str) -> RequestError:
        message = f"This model's maximum context length is {self._token_limit} tokens, "
        message += f"and the messages have {token_count}."
        self.limit_error = RequestError(message, "context_length_exceeded", param="messages")
        return self.limit_error

    def _record_calls(self, request: ChatRequest, reply: Reply) -> None:
        offered = dict.fromkeys(tool["function"]["name"] for tool in request.tools)
        self.tool_names |= offered
        for call in reply.calls:
            self._awaiting_result[call_id(self._call_count)] = (call, time.monotonic())
            self._call_count += 1
            if offered and call.name not in offered:
                call.valid = False
                call.error = True

    def _record_results(self, request: ChatRequest, earlier: _Exchange | None) -> None:
        """The agent runs its own tools, so their results and times are read from its next request."""
        latest = list(takewhile(lambda message: message["role"] != "assistant", reversed(request.messages)))
        results = [message for message in reversed(latest) if message["role"] == "tool"]
        expected_ids = []
        if earlier and len(earlier.history) + len(latest) == len(request.messages):
            expected_ids = [call["id"] for call in earlier.message.get("tool_calls", ())]
        for index, result in enumerate(results):
            id = result.get("tool_call_id", "")
            if id not in expected_ids and index < len(expected_ids):
                id = expected_ids[index]  # the client has renamed it
            if id in self._awaiting_result:
                call, made_at = self._awaiting_result.pop(id)
                call.result = result["content"]
                call.seconds = (time.monotonic() - made_at) / len(results)
                call.error |= call.result.lstrip().casefold().startswith("error")

    def _write(self, exchanges: list[_Exchange]) -> None:
        episode = self._episode
        if exchanges and self._settings.tool_schemas:
            episode.tools = list(exchanges[-1].request.tools)
        exchange_of = {exchange.turn: exchange for exchange in self._exchanges}
        branches = split_into_branches(exchange.turn for exchange in exchanges)
        # The reward goes to the last turn of the last trace, which must not be a sub-agent's.
        branches.sort(key=lambda branch: branch[-1] is exchanges[-1].turn)
        for branch in branches:
            for turn in branch:
                self._builder.write_context(turn)
                self._builder.write_sampled(turn)
                exchange = exchange_of[turn]
                inherited = len(exchange_of[turn.parent].history) if turn.parent else 0
                episode.messages += as_context(exchange.request.messages[inherited:])
                episode.messages.append(exchange.message)
                episode.tool_calls += exchange.reply.calls
                episode.turn_rewards.append(0.0)

    def _ending(self, last: _Exchange) -> Ending:
        if self.is_out_of_turns:
            return "max_turns"
        if self.limit_error or last.is_truncated:
            return "max_tokens"
        return "finished" if last.reply.calls else "answered"


def _drop_extra_calls(reply: Reply, limit: int | None) -> bool:
    """Returns whether there were any."""
    if limit is None or len(reply.calls) <= limit:
        return False
    del reply.calls[limit:]
    invalid_count = sum(not call.valid for call in reply.calls)
    del reply.unparsed[invalid_count:]
    return True


def _without_retries(exchanges: list[_Exchange]) -> list[_Exchange]:
    """Of several responses to one request, keeps those that the agent continued, or else the last."""

    def is_superseded(exchange: _Exchange, position: int) -> bool:
        return not exchange.has_follow_up and any(
            (other.has_follow_up or index > position) and other.request == exchange.request
            for index, other in enumerate(exchanges)
        )

    return [exchange for position, exchange in enumerate(exchanges) if not is_superseded(exchange, position)]


def _count_echoes(exchange: _Exchange, request: ChatRequest) -> int:
    """How many of its call ids and reasonings came back, which tells apart samples that say the same."""
    sent = _ids_and_reasonings([*exchange.request.messages, exchange.message])
    return len(sent & _ids_and_reasonings(request.messages))


def _ids_and_reasonings(messages: list[Message]) -> set[str]:
    ids = {str(call.get("id")) for message in messages for call in message.get("tool_calls", ())}
    return ids | {message["reasoning_content"] for message in messages if "reasoning_content" in message}


def match_key(message: Message) -> object:
    """What stays the same when a client stores a message and sends it back in its own way."""
    if message["role"] != "assistant":
        return message["role"], message["content"]
    calls = [(call["function"]["name"], call_arguments(call)) for call in message.get("tool_calls", ())]
    return message["role"], message["content"].strip(), calls


def _content_without_reasoning(message: Message) -> str:
    content: str = message["content"]
    return content.rpartition(THINK.closing)[2] if message["role"] == "assistant" else content
