"""OpenAI's chat completions: parses their requests, and formats responses and errors."""

import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from freewheel.chat.messages import as_messages
from freewheel.datafiles.json_rows import check_nesting
from freewheel.gateway.bodies import BodyReader
from freewheel.gateway.endpoint import MODEL
from freewheel.gateway.openai_fields import why_refused
from freewheel.gateway.request import ChatRequest, ChatResponse, RequestError
from freewheel.records import Message

TEXT_KEYS = ("reasoning_content", "tool_call_id", "name")
KEPT_KEYS = ("role", "content", "tool_calls", *TEXT_KEYS)


@dataclass(frozen=True)
class StreamOptions:
    """How the client wants its response sent. They have no bearing on what is sampled."""

    stream: bool
    include_usage: bool


class RequestParser:
    """Parses one episode's requests. Each repeats the whole history, so only its new messages are read."""

    def __init__(self, ignored_fields: Collection[str] = ()) -> None:
        self._ignored_fields = ignored_fields
        self._numbers = count()
        self._bodies = BodyReader()
        self._tools: dict[int, list[dict[str, Any]]] = {}
        """Those of each conversation's last request."""

    def parse(self, content: bytes) -> tuple[ChatRequest, StreamOptions]:
        try:
            body = self._bodies.read(content)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"The body is not valid JSON: {error}.", "invalid_json") from None
        fields = _served_fields(body.fields, self._ignored_fields)
        messages = _parse_messages(fields.get("messages"), body.shared)
        max_tokens = _parse_max_tokens(fields)
        stop = _parse_stop(fields)
        conversation = body.history.conversation
        tools = fields.get("tools") or []
        repeats_tools = tools == self._tools.get(conversation)
        if not repeats_tools:
            self._tools[conversation] = _parse_tools(tools)
        self._bodies.remember(body)
        request = ChatRequest(
            number=next(self._numbers),
            messages=messages,
            tools=[] if repeats_tools else self._tools[conversation],
            max_tokens=max_tokens,
            stop=stop,
            seed=str(fields.get("seed")),
            shared_messages=body.shared,
            max_tool_calls=_parse_max_tool_calls(fields),
            conversation=conversation,
            repeats_tools=repeats_tools,
        )
        return request, _parse_stream_options(fields)


def completion(id: str, response: ChatResponse) -> dict[str, Any]:
    message = response.message
    if not message["content"] and _tool_calls(response):
        message = message | {"content": None}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(response)}
    return _header(id, "chat.completion") | {"choices": [choice], "usage": _usage(response)}


def chunks(id: str, response: ChatResponse, *, include_usage: bool) -> Iterator[dict[str, Any]]:
    """A turn is streamed once it is whole, since only then can its calls be told from its text."""
    header = _header(id, "chat.completion.chunk")
    message = response.message
    deltas: list[dict[str, Any]] = [{"role": "assistant", "content": ""}]
    deltas += [{key: message[key]} for key in ("reasoning_content", "content") if message.get(key)]
    deltas += [{"tool_calls": [call | {"index": index}]} for index, call in enumerate(_tool_calls(response))]
    for delta in deltas:
        yield header | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield header | {"choices": [{"index": 0, "delta": {}, "finish_reason": _finish_reason(response)}]}
    if include_usage:
        yield header | {"choices": [], "usage": _usage(response)}


def error_body(error: RequestError) -> dict[str, Any]:
    kind = "authentication_error" if error.status == 401 else "invalid_request_error"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def _served_fields(body: dict[str, Any], ignored_fields: Collection[str]) -> dict[str, Any]:
    body = {name: value for name, value in body.items() if name not in ignored_fields}
    for name, value in body.items():
        reason = why_refused(name, value)
        if reason:
            raise RequestError(reason, param=name)
    return body


def _parse_messages(messages: Any, skipped: int) -> list[Message]:
    """`skipped` messages came before these in the request."""
    if not isinstance(messages, list):
        raise RequestError("messages: expected a list of chat messages.", param="messages")
    try:
        normalized = [_normalize_message(message) for message in messages]
        return as_messages(normalized, first_number=skipped + 1)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"messages: {error}.", param="messages") from None


def _normalize_message(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    if message.get("function_call") or message.get("audio"):
        raise ValueError("function_call and audio are not served; send tool_calls and text")
    kept = {key: message[key] for key in KEPT_KEYS if message.get(key) is not None}
    if kept.get("role") == "developer":
        kept["role"] = "system"
    if kept.get("role") == "assistant":
        kept.setdefault("content", message.get("refusal") or "")
        if message.get("reasoning"):  # vLLM's name for it
            kept.setdefault("reasoning_content", message["reasoning"])
    if not all(isinstance(kept.get(key, ""), str) for key in TEXT_KEYS):
        raise ValueError("reasoning_content, tool_call_id and name must be text")
    return kept


def _parse_max_tokens(body: dict[str, Any]) -> int | None:
    limits = []
    for name in ("max_tokens", "max_completion_tokens"):
        limit = body.get(name)
        if limit is None:
            continue
        if type(limit) is not int or limit < 1:
            raise RequestError(f"{name} must be a whole number above 0.", param=name)
        limits.append(limit)
    return min(limits, default=None)


def _parse_stop(body: dict[str, Any]) -> tuple[str, ...]:
    given = body.get("stop")
    stop = [given] if isinstance(given, str) else given or []
    if not isinstance(stop, list) or not all(isinstance(text, str) and text for text in stop):
        raise RequestError("stop must be text or a list of texts, and none may be empty.", param="stop")
    return tuple(stop)


def _parse_tools(tools: Any) -> list[dict[str, Any]]:
    try:
        check_nesting(tools)
        for tool in tools:
            function = tool["function"]
            parameters = function.get("parameters") or {}
            properties = parameters.get("properties") or {}
            if not isinstance(function["name"], str) or not isinstance(properties, dict):
                raise TypeError
    except (KeyError, TypeError, ValueError, AttributeError):
        shape = '[{"type": "function", "function": {"name": ..., "parameters": {...}}}]'
        raise RequestError(f"tools must look like {shape}.", param="tools") from None
    return list(tools)


def _parse_max_tool_calls(body: dict[str, Any]) -> int | None:
    if body.get("tool_choice") == "none":
        return 0
    return None if body.get("parallel_tool_calls") in (None, True) else 1


def _parse_stream_options(body: dict[str, Any]) -> StreamOptions:
    options = body.get("stream_options")
    include_usage = isinstance(options, dict) and bool(options.get("include_usage"))
    return StreamOptions(bool(body.get("stream")), include_usage)


def _header(id: str, kind: str) -> dict[str, Any]:
    return {"id": id, "object": kind, "created": int(time.time()), "model": MODEL}


def _tool_calls(response: ChatResponse) -> list[dict[str, Any]]:
    return list(response.message.get("tool_calls", ()))


def _finish_reason(response: ChatResponse) -> str:
    if response.is_truncated:
        return "length"
    return "tool_calls" if _tool_calls(response) else "stop"


def _usage(response: ChatResponse) -> dict[str, int]:
    return {
        "prompt_tokens": response.prompt_tokens,
        "completion_tokens": response.completion_tokens,
        "total_tokens": response.prompt_tokens + response.completion_tokens,
    }
