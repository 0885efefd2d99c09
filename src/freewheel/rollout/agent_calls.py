"""The controller's side of the gateway: answers an agent's calls, and turns them into the episode's traces.

The calls form a tree. One whose messages go on from an earlier call and its answer continues that call's
tokens. Any other is rendered afresh.
"""

import asyncio
import time
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, takewhile
from typing import Any, TypeAlias

from freewheel.chat.messages import call_arguments
from freewheel.chat.renderer import Renderer
from freewheel.chat.reply import THINK_CLOSE, THINK_OPEN, Reply, Thinking, call_id
from freewheel.config.sections.rollout import PlaySettings
from freewheel.engines.protocol import Completion
from freewheel.envs.runtime.faults import EnvFault
from freewheel.envs.runtime.session import Session
from freewheel.errors import InputError
from freewheel.gateway.openai_chat import ChatRequest, ChatResponse, RequestError
from freewheel.records import Episode, Message, ToolCall, Trace

Sample: TypeAlias = Callable[[Sequence[int], int, int], Awaitable[Completion]]
"""From a context, a budget, and how many of the context's tokens have their routes."""
CHARACTERS_PER_TOKEN = 8
"""More than ordinary text has."""


async def serve_agent(session: Session, answer: Callable[[ChatRequest], Awaitable[ChatResponse]]) -> set[int]:
    """Answer its calls side by side until it ends. Returns the numbers of those whose answers it got."""

    async def serve(call: ChatRequest) -> None:
        try:
            result: ChatResponse | RequestError = await answer(call)
        except RequestError as refusal:
            result = refusal
        await session.answer(call.number, result)

    latest = ChatRequest(0, [], [])
    pending: set[asyncio.Future[Any]] = {listening := asyncio.ensure_future(session.listen())}
    try:
        while True:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for error in [error for each in done if (error := each.exception())]:
                raise error
            if listening in done:
                if isinstance(news := listening.result(), set):
                    return news
                for call in news:
                    pending.add(asyncio.ensure_future(serve(latest := call.made_whole(latest))))
                pending.add(listening := asyncio.ensure_future(session.listen()))
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)


def out_of_turns(limit: int) -> RequestError:
    return RequestError(f"The episode has had its {limit} turns (max_turns).", "max_turns_exceeded")


@dataclass(eq=False)
class _Turn:
    call: ChatRequest
    parent: "_Turn | None"
    """The turn whose tokens it continues."""
    history: list[object]
    """The gist of each of its messages, and then of its answer."""
    context: list[int]
    completion: Completion
    reply: Reply
    message: Message
    thinking: frozenset[Thinking]
    """The kinds in its own tokens and in those that it continues."""
    is_open: bool
    """Whether its tokens say just what the agent was told, so that a later turn can continue them."""
    sequels: list[int] = field(default_factory=list)
    """The calls that go on from its answer, with its tokens or not."""


class Conversations:
    def __init__(self, renderer: Renderer, settings: PlaySettings, token_limit: int, sample: Sample) -> None:
        self._renderer, self._settings, self._limit, self._sample = renderer, settings, token_limit, sample
        self._turns: list[_Turn] = []
        self._history: list[object] = []
        self._begun = self._calls = 0
        self.refused: RequestError | None = None
        """The last limit that the agent ran into, unless it went on after that."""
        self.tools: dict[str, None] = {}
        self._unanswered: dict[str, tuple[ToolCall, float]] = {}
        """Tool calls that have no result yet, by id, with when they were made."""

    @property
    def never_fit(self) -> bool:
        return not self._begun and self.refused is not None

    async def answer(self, call: ChatRequest) -> ChatResponse:
        """Calls must begin in the order in which they were made."""
        history = self._history = [
            *self._history[: call.repeated],
            *map(_gist, call.messages[call.repeated :]),
        ]
        earlier = self._find_earlier(call, history)
        self._note_results(call, earlier)
        if earlier:
            earlier.sequels.append(call.number)
        if self._begun >= self._settings.max_turns:
            self.refused = out_of_turns(self._settings.max_turns)
            raise self.refused
        if self._is_far_too_long(call):
            raise self._overflow("far more")
        parent, context = self._context(call, earlier)
        if len(context) >= self._limit:
            raise self._overflow(str(len(context)))
        self._begun, self.refused = self._begun + 1, None
        budget = min(
            self._settings.max_turn_tokens, self._limit - len(context), call.max_tokens or self._limit
        )
        routed = len(parent.context) + len(parent.completion.tokens) - 1 if parent else 0
        completion = await self._sample(context, budget, routed)
        completion, text = self._cut_at_stop(completion, call.stop, context, routed)
        most = call.max_tool_calls
        reply = self._renderer.parse(context, completion.tokens, call.tools, text, may_call=most != 0)
        is_open = text is None
        if most is not None and len(reply.calls) > most:
            del reply.calls[most:]
            del reply.unparsed[sum(not each.valid for each in reply.calls) :]
            is_open = False
        message = reply.as_message(self._calls)
        self._unanswered |= {
            id: (each, time.monotonic())
            for id, each in zip(map(call_id, count(self._calls)), reply.calls, strict=False)
        }
        self._calls += len(reply.calls)
        self.tools |= (offered := dict.fromkeys(each["function"]["name"] for each in call.tools))
        for each in reply.calls:
            if offered and each.name not in offered:
                each.valid, each.error = False, True
        thinking = frozenset([reply.thinking, *(parent.thinking if parent else ())])
        history = [*history, _gist(message)]
        self._turns.append(
            _Turn(call, parent, history, context, completion, reply, message, thinking, is_open)
        )
        return ChatResponse(message, completion.finish == "length", len(context), len(completion.tokens))

    def fill_in(self, episode: Episode, heard: Collection[int] | None = None) -> None:
        """Each sampled token is an action in at most one trace. `heard` is None if it was cut off."""
        turns = self._turns if heard is None else self._turns_that_count(heard)
        lines: list[list[_Turn]] = []
        for turn in turns:
            if line := next((each for each in lines if each[-1] is turn.parent), None):
                line.append(turn)
            else:
                lines.append([turn])
        # The reward goes to the last turn of the last trace, which must not be a sub-agent's.
        for line in sorted(lines, key=lambda each: each[-1] is turns[-1]):
            episode.traces.append(_trace(line))
            for turn in line:
                new = turn.call.messages[len(turn.parent.history) if turn.parent else 0 :]
                episode.messages += [
                    each | {"weight": 0} if each["role"] == "assistant" else each for each in new
                ]
                episode.messages.append(turn.message)
                episode.tool_calls += turn.reply.calls
                episode.turn_rewards.append(0.0)
        if heard is None or self.never_fit:
            return
        if not turns:
            raise EnvFault("the agent got no answer from the model")
        last = turns[-1]
        episode.final_text = last.reply.text
        if self.refused:
            episode.ending = "max_turns" if self.refused.code == "max_turns_exceeded" else "max_tokens"
        elif last.completion.finish == "length":
            episode.ending = "max_tokens"
        else:
            episode.ending = "finished" if last.reply.calls else "answered"

    def _turns_that_count(self, heard: Collection[int]) -> list[_Turn]:
        """Of several answers to one request, those that the agent went on from, or else the last."""
        turns = [turn for turn in self._turns if turn.call.number in heard]

        def is_retried(turn: _Turn, place: int) -> bool:
            return not turn.sequels and any(
                (other.sequels or index > place) and other.call == turn.call
                for index, other in enumerate(turns)
                if other is not turn
            )

        return [turn for place, turn in enumerate(turns) if not is_retried(turn, place)]

    def _find_earlier(self, call: ChatRequest, history: list[object]) -> _Turn | None:
        """The longest turn that this call goes on from."""
        candidates = [turn for turn in self._turns if turn.history == history[: len(turn.history)]]
        longest = max((len(turn.history) for turn in candidates), default=0)
        alike = [turn for turn in reversed(candidates) if len(turn.history) == longest]
        if len(alike) < 2:
            return next(iter(alike), None)
        return max(alike, key=lambda turn: (_echoes(turn, call), not turn.sequels))

    def _note_results(self, call: ChatRequest, earlier: _Turn | None) -> None:
        latest = [*takewhile(lambda each: each["role"] != "assistant", reversed(call.messages))]
        follows = earlier and len(earlier.history) + len(latest) == len(call.messages)
        ids = [each["id"] for each in earlier.message.get("tool_calls", ())] if earlier and follows else []
        results = [each for each in reversed(latest) if each["role"] == "tool"]
        for place, result in enumerate(results):
            id = result.get("tool_call_id", "")
            if id not in ids and place < len(ids):
                id = ids[place]  # the client has renamed it
            if id in self._unanswered:
                made, since = self._unanswered.pop(id)
                made.result, made.seconds = result["content"], (time.monotonic() - since) / len(results)
                made.error |= made.result.lstrip().casefold().startswith("error")

    def _is_far_too_long(self, call: ChatRequest) -> bool:
        """Told from its beginning, since encoding megabytes would hold up every other episode."""
        size = CHARACTERS_PER_TOKEN * self._limit
        if sum(len(each["content"]) for each in call.messages) <= size:
            return False
        text = "".join(
            each["content"].rpartition(THINK_CLOSE)[2] if each["role"] == "assistant" else each["content"]
            for each in call.messages
        )
        while size < len(text):
            if len(self._renderer.vocabulary.encode(text[:size])) > 2 * self._limit:
                return True
            size *= 2
        return False

    def _overflow(self, tokens: str) -> RequestError:
        message = f"This model's maximum context length is {self._limit} tokens, "
        message += f"and the messages have {tokens}."
        self.refused = RequestError(message, "context_length_exceeded", param="messages")
        return self.refused

    def _context(self, call: ChatRequest, earlier: _Turn | None) -> tuple[_Turn | None, list[int]]:
        shown = call.tools if self._settings.tool_schemas else []
        try:
            new = call.messages[len(earlier.history) :] if earlier else []
            # A template may treat a system or assistant message by what came long before it.
            goes_on = bool(new) and all(each["role"] in ("user", "tool") for each in new)
            if (
                earlier
                and goes_on
                and earlier.is_open
                and (not self._settings.tool_schemas or earlier.call.tools == shown)
            ):
                tokens, is_rewritten = self._renderer.bridge(
                    earlier.completion.tokens[-1], new, earlier.thinking, shows_schemas=bool(shown)
                )
                if not is_rewritten:
                    return earlier, [*earlier.context, *earlier.completion.tokens, *tokens]
            return None, self._renderer.prompt(call.messages, shown)
        except InputError:
            raise  # the recipe's fault, and not the agent's
        except Exception as error:  # a template can raise anything on a client's data
            raise RequestError(
                f"The model's chat template refused the request: {error}", param="messages"
            ) from None

    def _cut_at_stop(
        self, completion: Completion, stops: Sequence[str], context: Sequence[int], routed: int
    ) -> tuple[Completion, str | None]:
        """Up to the token that completes a stop text, and the text before that. None if there is none."""
        if not stops:
            return completion, None
        decode, tokens = self._renderer.vocabulary.decode, completion.tokens
        text, start = decode(tokens[:-1] if tokens[-1] in self._renderer.stop_tokens else tokens), 0
        if self._renderer.opens_in_reasoning(context) or text.lstrip().startswith(THINK_OPEN):
            start = len(text) - len(text.partition(THINK_CLOSE)[2].lstrip())  # it is meant for the answer
        if not (found := [place for stop in stops if (place := text.find(stop, start)) >= 0]):
            return completion, None
        kept = 1 + bisect_left(
            range(1, len(tokens)),
            True,
            key=lambda end: any(stop in decode(tokens[:end])[start:] for stop in stops),
        )
        unrouted = len(context) - routed
        row = len(completion.routes) // (unrouted + len(tokens) - 1)
        columns = {
            name: getattr(completion, name)[:kept] for name in ("tokens", "logprobs", "versions", "supports")
        }
        routes = completion.routes[: (unrouted + kept - 1) * row]
        return replace(completion, **columns, finish="stop", routes=routes), text[: min(found)]


def _echoes(turn: _Turn, call: ChatRequest) -> int:
    """How many of a turn's call ids and reasonings came back, which tells apart samples that say the same."""

    def marks(messages: list[Message]) -> set[str]:
        ids = {str(each.get("id")) for message in messages for each in message.get("tool_calls", ())}
        return ids | {message["reasoning_content"] for message in messages if "reasoning_content" in message}

    return len(marks([*turn.call.messages, turn.message]) & marks(call.messages))


def _gist(message: Message) -> object:
    """What stays the same when a client stores a message and sends it back in its own way."""
    if message["role"] != "assistant":
        return message["role"], message["content"]
    calls = [(each["function"]["name"], call_arguments(each)) for each in message.get("tool_calls", ())]
    return message["role"], message["content"].strip(), calls


def _trace(line: list[_Turn]) -> Trace:
    """A line that branches off another has that one's tokens as mere context."""
    trace, ancestor, routes = Trace(), line[0].parent, b""
    while ancestor:
        routes = ancestor.completion.routes + routes
        ancestor = ancestor.parent
    trace.routes.frombytes(routes)
    for turn in line:
        done = turn.completion
        trace.add_context(turn.context[len(trace) :])
        trace.add_turn(done.tokens, done.logprobs, done.versions, done.supports, done.routes)
    return trace
