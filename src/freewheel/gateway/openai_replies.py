"""OpenAI's chat completions: formats their responses, whole or as a stream, and their errors."""

import json
import os
import time
from dataclasses import dataclass
from typing import Any

from freewheel.gateway.request import ChatResponse, RequestError

STREAMED_TEXTS = ("reasoning_content", "content")
INVALID_CALLS = "invalid_tool_calls"
"""A message's key for the calls that could not be parsed. It is Freewheel's own."""


@dataclass(frozen=True)
class ReplyOptions:
    """How the client wants its response sent. They have no bearing on what is sampled."""

    stream: bool
    include_usage: bool
    token_ids: bool = False
    """Whether it has the tokens of the prompt and of the turn, where vLLM puts them."""


def completion(model: str, response: ChatResponse, options: ReplyOptions) -> str:
    message = response.message
    if not message["content"] and _tool_calls(response):
        message = message | {"content": None}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(response)}
    body = _header(model, "chat.completion") | {"choices": [choice], "usage": _usage(response)}
    if options.token_ids:
        body["prompt_token_ids"] = list(response.prompt_ids)
        choice["token_ids"] = list(response.sampled_ids)
    return json.dumps(body)


class EventStream:
    """Turns the successive states of one response into server-sent events, which add up to the last state.

    Each state's texts and calls must begin with those of the one before.
    """

    def __init__(self, model: str, options: ReplyOptions) -> None:
        self._header = _header(model, "chat.completion.chunk")
        self._options = options
        self._sent_characters = dict.fromkeys(STREAMED_TEXTS, 0)
        self._sent_calls = 0
        self._sent_tokens = 0

    def begin(self, response: ChatResponse) -> str:
        chunk = self._chunk({"role": "assistant"})
        if self._options.token_ids:
            chunk["prompt_token_ids"] = list(response.prompt_ids)
        return _event(chunk)

    def update(self, response: ChatResponse) -> str:
        """Empty if nothing is new."""
        chunks = [self._chunk(delta) for delta in self._take_deltas(response)]
        if self._options.token_ids and len(response.sampled_ids) > self._sent_tokens:
            chunks = chunks or [self._chunk({})]
            chunks[-1]["choices"][0]["token_ids"] = list(response.sampled_ids[self._sent_tokens :])
            self._sent_tokens = len(response.sampled_ids)
        return "".join(map(_event, chunks))

    def end(self, response: ChatResponse) -> str:
        """Follows the `update` with the whole response."""
        message = response.message
        delta = {INVALID_CALLS: message[INVALID_CALLS]} if INVALID_CALLS in message else {}
        if not message["content"] and not _tool_calls(response):
            delta["content"] = ""
        events = _event(self._chunk(delta, _finish_reason(response)))
        if self._options.include_usage:
            events += _event(self._header | {"choices": [], "usage": _usage(response)})
        return f"{events}data: [DONE]\n\n"

    def _take_deltas(self, response: ChatResponse) -> list[dict[str, Any]]:
        deltas: list[dict[str, Any]] = []
        for key in STREAMED_TEXTS:
            new_text = response.message.get(key, "")[self._sent_characters[key] :]
            if new_text:
                deltas.append({key: new_text})
                self._sent_characters[key] += len(new_text)
        for call in _tool_calls(response)[self._sent_calls :]:
            deltas.append({"tool_calls": [call | {"index": self._sent_calls}]})
            self._sent_calls += 1
        return deltas

    def _chunk(self, delta: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
        return self._header | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def error_body(error: RequestError) -> str:
    kind = "authentication_error" if error.status == 401 else "invalid_request_error"
    if error.status >= 500:
        kind = "server_error"
    details = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    return json.dumps({"error": details})


def error_event(error: RequestError) -> str:
    """Ends a stream that has begun. OpenAI's clients raise it."""
    return f"data: {error_body(error)}\n\n"


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _header(model: str, kind: str) -> dict[str, Any]:
    id = f"chatcmpl-{os.urandom(8).hex()}"
    return {"id": id, "object": kind, "created": int(time.time()), "model": model}


def _tool_calls(response: ChatResponse) -> list[dict[str, Any]]:
    return list(response.message.get("tool_calls", ()))


def _finish_reason(response: ChatResponse) -> str:
    if response.is_truncated:
        return "length"
    return "tool_calls" if _tool_calls(response) else "stop"


def _usage(response: ChatResponse) -> dict[str, Any]:
    usage: dict[str, Any] = {
        "prompt_tokens": response.prompt_tokens,
        "completion_tokens": response.completion_tokens,
        "total_tokens": response.prompt_tokens + response.completion_tokens,
    }
    if response.cached_tokens is not None:
        usage["prompt_tokens_details"] = {"cached_tokens": response.cached_tokens}
    return usage
