"""OpenAI's chat completions: parses their requests. `openai_replies.py` formats the responses."""

from collections.abc import Collection
from itertools import count
from typing import Any

from freewheel.chat.messages import as_messages
from freewheel.datafiles.json_rows import check_nesting
from freewheel.gateway.bodies import BodyReader
from freewheel.gateway.openai_fields import TRAINING, FieldRules, parse_sampling
from freewheel.gateway.openai_replies import ReplyOptions
from freewheel.gateway.request import ChatRequest, RequestError
from freewheel.records import Message

TEXT_KEYS = ("reasoning_content", "tool_call_id", "name")
KEPT_KEYS = ("role", "content", "tool_calls", *TEXT_KEYS)


class RequestParser:
    """Parses one episode's requests. Each repeats the whole history, so only its new messages are read."""

    def __init__(self, ignored_fields: Collection[str] = (), rules: FieldRules = TRAINING) -> None:
        self._ignored_fields = ignored_fields
        self._rules = rules
        self._numbers = count()
        self._bodies = BodyReader()
        self._tools: dict[int, list[dict[str, Any]]] = {}
        """Those of each conversation's last request."""

    def parse(self, content: bytes) -> tuple[ChatRequest, ReplyOptions]:
        try:
            body = self._bodies.read(content)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"The body is not valid JSON: {error}.", "invalid_json") from None
        fields = _served_fields(body.fields, self._ignored_fields, self._rules)
        messages = _parse_messages(fields.get("messages"), body.shared)
        max_tokens = _parse_max_tokens(fields)
        stop = _parse_stop(fields)
        sampling = parse_sampling(fields) if self._rules.obeys_sampling else None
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
            sampling=sampling,
        )
        return request, _parse_reply_options(fields)


def _served_fields(
    body: dict[str, Any], ignored_fields: Collection[str], rules: FieldRules
) -> dict[str, Any]:
    body = {name: value for name, value in body.items() if name not in ignored_fields}
    for name, value in body.items():
        reason = rules.why_refused(name, value)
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


def _parse_reply_options(body: dict[str, Any]) -> ReplyOptions:
    options = body.get("stream_options")
    include_usage = isinstance(options, dict) and bool(options.get("include_usage"))
    return ReplyOptions(bool(body.get("stream")), include_usage, bool(body.get("return_token_ids")))
