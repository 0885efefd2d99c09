"""Keeps a conversation's messages and its token traces in step."""

from collections.abc import Sequence

from freewheel.chat.oversize import as_stored, is_oversized
from freewheel.chat.renderer import Renderer
from freewheel.chat.reply import THINK_CLOSE, THINK_OPEN, Reply, Schemas, Thinking
from freewheel.chat.template_steps import HIDDEN_RESULT
from freewheel.records import AddedTool, Message, Trace


class Transcript:
    """Appends to `messages` and `traces`, which belong to the caller."""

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
        self._renderer, self._schemas, self._limit = renderer, schemas, limit
        self._shows_schemas = shows_schemas
        self._prompt_is_outdated = False
        self._messages, self._traces = messages, traces
        self._thinking: set[Thinking] = set()
        self._calls = 0
        self._keep_results = keep_results
        self._shown_results: list[int] = []
        self._hidden_results: set[int] = set()

    @property
    def context(self) -> Sequence[int]:
        return self._traces[-1].tokens

    @property
    def room(self) -> int:
        return self._limit - len(self._traces[-1])

    def offer(self, schemas: Schemas) -> None:
        """Set the tools of the turns to come. The prompt lists them, so a change starts a new trace."""
        if schemas != self._schemas:
            self._schemas = schemas
            self._prompt_is_outdated = self._shows_schemas

    def observe(self, messages: Sequence[Message]) -> bool:
        """Add what the model sees next. If that would leave no room to answer, add no token and say no."""
        self._messages.extend(as_stored(messages, self._limit))
        if is_oversized(messages, self._limit):
            return False
        schemas = self._schemas if self._shows_schemas else ()
        if self._traces and not self._hide_old_results(len(messages)) and not self._prompt_is_outdated:
            tokens, is_rewritten = self._renderer.bridge(
                self.context[-1], messages, self._thinking, shows_schemas=bool(schemas)
            )
            if not is_rewritten:
                return self._extend(self._traces[-1], tokens)
        trace = Trace()
        shown = [
            message | {"content": HIDDEN_RESULT} if index in self._hidden_results else message
            for index, message in enumerate(self._messages)
        ]
        if fits := self._extend(trace, self._renderer.prompt(shown, schemas)):
            self._traces.append(trace)
            self._prompt_is_outdated = False
            self._thinking = set()
        return fits

    @property
    def routed(self) -> int:
        return self._traces[-1].routed_tokens

    def add_sampled(
        self,
        tokens: list[int],
        logprobs: list[float],
        versions: list[int],
        supports: Sequence[Sequence[int]] = (),
        routes: bytes = b"",
    ) -> Reply:
        reply = self._renderer.parse(self.context, tokens, self._schemas)
        self._traces[-1].add_turn(tokens, logprobs, versions, supports, routes)
        self._messages.append(reply.as_message(self._calls))
        self._calls += len(reply.calls)
        self._thinking.add(reply.thinking)
        return reply

    def add_scripted(self, message: Message) -> bool:
        """Add an assistant message as if the model had sampled it. Says no if it doesn't fit."""
        text = self._renderer.template.turn_text(message)
        vocabulary = self._renderer.vocabulary
        opened = self._renderer.opens_in_reasoning(self.context)
        if opened:
            text = text.lstrip().removeprefix(THINK_OPEN).lstrip()
        if (reasoning := message.get("reasoning_content", "")) or (opened and THINK_CLOSE not in text):
            opening = "" if opened else f"{THINK_OPEN}\n"
            text = f"{opening}{vocabulary.escape(reasoning, special_only=True)}\n{THINK_CLOSE}\n\n{text}"
        end = self._renderer.end_of_calls if message.get("tool_calls") else self._renderer.end_of_turn
        tokens = [*vocabulary.encode(text), end]
        if len(tokens) > self.room:
            return False
        self.add_sampled(tokens, [0.0] * len(tokens), [0] * len(tokens))
        return True

    def _hide_old_results(self, new: int) -> bool:
        """Says whether the context changed. The prompt's results stay, as do the `new` messages."""
        if self._keep_results is None:
            return False
        indices = range(len(self._messages) - new, len(self._messages))
        fresh = [index for index in indices if self._messages[index]["role"] == "tool"]
        old = self._shown_results[: max(0, len(self._shown_results) + len(fresh) - self._keep_results)]
        self._shown_results = self._shown_results[len(old) :] + fresh
        self._hidden_results.update(old)
        return bool(old)

    def _extend(self, trace: Trace, tokens: list[int]) -> bool:
        if fits := len(trace) + len(tokens) < self._limit:
            trace.add_context(tokens)
        return fits


def transcribe(
    renderer: Renderer,
    messages: Sequence[Message],
    schemas: Schemas,
    limit: int,
    keep_results: int | None = None,
    added_tools: Sequence[AddedTool] = (),
) -> list[Trace]:
    """The traces that a model would have left had it spoken the assistant's turns, cut off at `limit`.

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
