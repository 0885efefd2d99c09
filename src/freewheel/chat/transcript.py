"""Keeps an environment's conversation and its token traces in step."""

from collections.abc import Sequence

from freewheel.chat.oversize import as_stored, is_oversized
from freewheel.chat.renderer import Renderer
from freewheel.chat.reply import Reply, Schemas
from freewheel.chat.template_steps import HIDDEN_RESULT
from freewheel.chat.trace_builder import SampledTokens, TraceBuilder, Turn
from freewheel.image import Image
from freewheel.records import AddedTool, Message, Trace


class Transcript:
    """A conversation that only grows. It appends to `messages` and `traces`, which belong to the caller."""

    def __init__(
        self,
        renderer: Renderer,
        schemas: Schemas,
        limit: int,
        messages: list[Message],
        traces: list[Trace],
        keep_results: int | None = None,
        *,
        shows_schemas: bool = True,
    ) -> None:
        self._renderer = renderer
        self._schemas = schemas
        self._shows_schemas = shows_schemas
        self._limit = limit
        self._messages = messages
        self._traces = traces
        self._builder = TraceBuilder(renderer, traces)
        self._turn: Turn | None = None
        self._prompt_is_outdated = False
        self.call_count = 0
        """How many calls have been parsed, whether or not they ran. It numbers the calls' ids."""
        self._keep_results = keep_results
        self._shown_messages = list(messages)
        """The conversation as the model sees it."""
        self._shown_results: list[int] = []

    @property
    def context(self) -> Sequence[int]:
        """That of the latest turn."""
        assert self._turn is not None and self._turn.cached_context is not None
        return self._turn.cached_context

    @property
    def images(self) -> Sequence[Image]:
        """All that the context's tokens stand for, and any that are no longer shown."""
        return self._builder.images

    @property
    def room(self) -> int:
        return self._limit - len(self._traces[-1])

    def offer(self, schemas: Schemas) -> None:
        """Set the tools of the turns to come. The prompt lists them, so a change starts a new trace."""
        if schemas != self._schemas:
            self._schemas = schemas
            self._prompt_is_outdated = self._shows_schemas

    def observe(self, messages: Sequence[Message]) -> bool:
        """Add what the model sees next. If no room would be left to answer, add no token and return False."""
        calls = self._messages[-1].get("tool_calls", ()) if self._messages else ()
        self._messages.extend(as_stored(messages, self._limit))
        if is_oversized(messages, self._limit):
            return False
        self._shown_messages += messages
        has_hidden_more = self._turn is not None and self._hide_old_results(len(messages))
        schemas = self._schemas if self._shows_schemas else ()
        earlier = self._turn if self._turn and self._turn.sampled else None
        turn = None
        if earlier and not (has_hidden_more or self._prompt_is_outdated):
            turn = self._builder.appended_turn(earlier, messages, schemas, calls)
        turn = turn or self._builder.rendered_turn(self._shown_messages, schemas, earlier)
        if turn.length >= self._limit:
            return False
        self._builder.write_context(turn)
        turn.parent = None  # this conversation never branches, so only the trace has to keep earlier turns
        self._turn = turn
        self._prompt_is_outdated = False
        return True

    @property
    def routed_tokens(self) -> int:
        """How many tokens of the context have their routes already."""
        assert self._turn is not None
        return self._turn.shared

    def add_sampled(
        self,
        tokens: list[int],
        logprobs: list[float],
        versions: list[int],
        supports: Sequence[Sequence[int]] = (),
        routes: bytes = b"",
    ) -> Reply:
        reply = self._renderer.parse(self.context, tokens, self._schemas)
        assert self._turn is not None
        self._turn.set_sampled(SampledTokens(tokens, logprobs, versions, supports, routes), reply.thinking)
        self._builder.write_sampled(self._turn)
        self._messages.append(reply.as_message(self.call_count))
        self._shown_messages.append(self._messages[-1])
        self.call_count += len(reply.calls)
        return reply

    def add_scripted(self, message: Message) -> bool:
        """Add an assistant message as if the model had sampled it. Returns False if it doesn't fit."""
        tokens = self._renderer.write(self.context, message)
        if len(tokens) > self.room:
            return False
        self.add_sampled(tokens, [0.0] * len(tokens), [0] * len(tokens))
        return True

    def _hide_old_results(self, new: int) -> bool:
        """Says whether the context changed. The prompt's results stay, as do the `new` messages."""
        if self._keep_results is None:
            return False
        shown = self._shown_messages
        fresh = [index for index in range(len(shown) - new, len(shown)) if shown[index]["role"] == "tool"]
        old = self._shown_results[: max(0, len(self._shown_results) + len(fresh) - self._keep_results)]
        self._shown_results = self._shown_results[len(old) :] + fresh
        for index in old:
            shown[index] = shown[index] | {"content": HIDDEN_RESULT}
        return bool(old)


def transcribe(
    renderer: Renderer,
    messages: Sequence[Message],
    schemas: Schemas,
    limit: int,
    keep_results: int | None = None,
    added_tools: Sequence[AddedTool] = (),
) -> list[Trace]:
    """The traces that a model would have left had it sampled the assistant's turns, cut off at `limit`.

    An assistant message with `"weight": 0` is context, as in OpenAI's fine-tuning files.
    """
    traces: list[Trace] = []
    transcript = Transcript(renderer, schemas, limit, [], traces, keep_results)
    unseen: list[Message] = []
    turn = 0
    for message in messages:
        if not is_trained_turn(message):
            unseen.append(message)
            continue
        transcript.offer([*schemas, *(tool.schema for tool in added_tools if tool.turn <= turn)])
        if not (transcript.observe(unseen) and transcript.add_scripted(message)):
            break
        unseen = []
        turn += 1
    return [trace for trace in traces if trace.turn_ends]


def is_trained_turn(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))
