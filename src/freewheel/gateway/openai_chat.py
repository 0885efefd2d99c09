"""OpenAI's chat completions, as far as the gateway speaks them: requests in, and answers and errors out."""

import json
import operator
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import count, takewhile
from typing import Any

from freewheel.chat.messages import as_messages
from freewheel.datafiles.json_rows import check_nesting
from freewheel.gateway.request_fields import why_refused
from freewheel.records import Message

MODEL = "policy"
TEXT_KEYS = ("reasoning_content", "tool_call_id", "name")
KEPT_KEYS = ("role", "content", "tool_calls", *TEXT_KEYS)


@dataclass(eq=False)
class RequestError(Exception):
    """An error for the client."""

    message: str
    code: str = "invalid_request"
    status: int = 400
    param: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RequestError, (self.message, self.code, self.status, self.param)

    def copy(self) -> "RequestError":
        """To raise, since one that is raised over and over gathers every frame."""
        return replace(self)

    def as_json(self) -> dict[str, Any]:
        kind = "authentication_error" if self.status == 401 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


@dataclass(frozen=True)
class ChatRequest:
    number: int = field(compare=False)
    messages: list[Message]
    tools: list[dict[str, Any]]
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    seed: str = ""
    """It changes no sample, but tells a second sample from a second try."""
    repeated: int = field(default=0, compare=False)
    """How many first messages it shares with the call before. On its way to the controller it lacks them."""
    max_tool_calls: int | None = None

    def made_whole(self, before: "ChatRequest") -> "ChatRequest":
        tools = before.tools if self.tools == before.tools else self.tools  # one copy for all the turns
        return replace(self, messages=before.messages[: self.repeated] + self.messages, tools=tools)


@dataclass(frozen=True)
class ChatResponse:
    message: Message
    was_cut: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0


@dataclass(frozen=True)
class Delivery:
    streams: bool
    with_usage: bool


class RequestParser:
    """Of one episode's requests. Each repeats the whole history, so only what is new in it is checked."""

    def __init__(self, ignored: Collection[str] = ()) -> None:
        self._ignored = ignored
        self._numbers = count()
        self._messages: list[Any] = []
        self._tools: list[dict[str, Any]] = []

    def read(self, content: bytes) -> tuple[ChatRequest, Delivery]:
        body = _body(content, self._ignored)
        if not isinstance(messages := body.get("messages"), list):
            raise RequestError("messages: expected a list of chat messages.", param="messages")
        repeated = sum(takewhile(bool, map(operator.eq, self._messages, messages[:-1])))
        new, limits = _messages(messages, repeated), _limits(body)
        if (tools := body.get("tools") or []) != self._tools:
            self._tools = _tools(tools)
        self._messages, options = messages, body.get("stream_options")
        seed = str(body.get("seed"))
        call = ChatRequest(
            next(self._numbers), new, self._tools, *limits, seed, repeated, _max_tool_calls(body)
        )
        return call, Delivery(
            bool(body.get("stream")), isinstance(options, dict) and bool(options.get("include_usage"))
        )


def completion(id: str, answer: ChatResponse) -> dict[str, Any]:
    message = answer.message | {"content": answer.message["content"] or (None if _calls(answer) else "")}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(answer)}
    return _head(id, "chat.completion") | {"choices": [choice], "usage": _usage(answer)}


def chunks(id: str, answer: ChatResponse, *, with_usage: bool) -> Iterator[dict[str, Any]]:
    """A turn is streamed once it is whole, since only then can its calls be told from its text."""
    head, message = _head(id, "chat.completion.chunk"), answer.message
    deltas: list[dict[str, Any]] = [{"role": "assistant", "content": ""}]
    deltas += [{key: message[key]} for key in ("reasoning_content", "content") if message.get(key)]
    deltas += [{"tool_calls": [call | {"index": index}]} for index, call in enumerate(_calls(answer))]
    for delta in deltas:
        yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": _finish_reason(answer)}]}
    if with_usage:
        yield head | {"choices": [], "usage": _usage(answer)}


def _body(content: bytes, ignored: Collection[str]) -> dict[str, Any]:
    try:
        body = json.loads(content, parse_constant=_refuse_constant)
        if not isinstance(body, dict):
            raise ValueError("it must be an object")
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body is not valid JSON: {error}.", "invalid_json") from None
    body = {name: value for name, value in body.items() if name not in ignored}
    for name, value in body.items():
        if reason := why_refused(name, value):
            raise RequestError(reason, param=name)
    return body


def _max_tool_calls(body: dict[str, Any]) -> int | None:
    if body.get("tool_choice") == "none":
        return 0
    return None if body.get("parallel_tool_calls") in (None, True) else 1


def _limits(body: dict[str, Any]) -> tuple[int | None, tuple[str, ...]]:
    given = {
        name: body[name] for name in ("max_tokens", "max_completion_tokens") if body.get(name) is not None
    }
    for name, limit in given.items():
        if type(limit) is not int or limit < 1:
            raise RequestError(f"{name} must be a whole number above 0.", param=name)
    stop = [body["stop"]] if isinstance(body.get("stop"), str) else body.get("stop") or []
    if not isinstance(stop, list) or not all(isinstance(each, str) and each for each in stop):
        raise RequestError("stop must be text or a list of texts, and none may be empty.", param="stop")
    return min(given.values(), default=None), tuple(stop)


def _messages(messages: list[Any], skipped: int) -> list[Message]:
    def plain(message: Any) -> Any:
        if not isinstance(message, dict):
            return message
        kept = {key: message[key] for key in KEPT_KEYS if message.get(key) is not None}
        if message.get("function_call") or message.get("audio"):
            raise ValueError("function_call and audio are not served; send tool_calls and text")
        if kept.get("role") == "assistant":
            kept.setdefault("content", message.get("refusal") or "")
            if message.get("reasoning"):  # vLLM's name for it
                kept.setdefault("reasoning_content", message["reasoning"])
        if not all(isinstance(kept.get(key, ""), str) for key in TEXT_KEYS):
            raise ValueError("reasoning_content, tool_call_id and name must be text")
        return kept | {"role": "system"} if kept.get("role") == "developer" else kept

    try:
        return as_messages([*map(plain, messages[skipped:])], first_number=skipped + 1)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"messages: {error}.", param="messages") from None


def _tools(tools: Any) -> list[dict[str, Any]]:
    try:
        check_nesting(tools)
        for function in (each["function"] for each in tools):
            properties = (function.get("parameters") or {}).get("properties") or {}
            if not isinstance(function["name"], str) or not isinstance(properties, dict):
                raise TypeError
    except (KeyError, TypeError, ValueError, AttributeError):
        shape = '[{"type": "function", "function": {"name": ..., "parameters": {...}}}]'
        raise RequestError(f"tools must look like {shape}.", param="tools") from None
    return list(tools)


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is no number")


def _head(id: str, kind: str) -> dict[str, Any]:
    return {"id": id, "object": kind, "created": int(time.time()), "model": MODEL}


def _calls(answer: ChatResponse) -> list[dict[str, Any]]:
    return list(answer.message.get("tool_calls", ()))


def _finish_reason(answer: ChatResponse) -> str:
    return "length" if answer.was_cut else "tool_calls" if _calls(answer) else "stop"


def _usage(answer: ChatResponse) -> dict[str, int]:
    prompt, sampled = answer.prompt_tokens, answer.completion_tokens
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}
