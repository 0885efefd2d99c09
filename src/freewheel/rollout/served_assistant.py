"""A model behind any OpenAI-compatible server, as the assistant of an episode."""

import asyncio
import random
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import httpx2

from freewheel.chat.messages import call_arguments
from freewheel.chat.reply import Reply, parse_reply, storable_call
from freewheel.config.sections.rollout import SamplingSettings
from freewheel.datafiles.json_rows import check_nesting
from freewheel.errors import InputError, RunError, suggest
from freewheel.gateway.request import CONTEXT_LENGTH_EXCEEDED, ChatRequest, RequestError
from freewheel.network import is_loopback, read_api_key, retry_after_seconds
from freewheel.records import Message, ToolCall
from freewheel.redaction import KNOWN, redacted_url, secrets_in
from freewheel.rollout.assistant import AssistantTurn

RETRIES = 5
RETRY_WAIT_SECONDS = 1.0
MAX_WAIT_SECONDS = 120.0
CONNECT_SECONDS = 10.0
BUSY_STATUSES = (408, 409, 425, 429, 502, 503, 504, 529)
SETUP_STATUSES = (401, 402, 403, 404, 405)
TOKEN_SERVERS = ("vllm", "freewheel")
"""The `owned_by` of the servers that return token ids. Others may refuse a request that asks for them."""
SAMPLING_FIELDS = ("temperature", "top_p", "top_k")
CONTEXT_IS_FULL = re.compile(r"context[ _](length|window|size)|prompt is too long|max_model_len", re.I)


@dataclass(frozen=True)
class ServedModel:
    """Where a model is served."""

    url: str
    name: str | None = None
    """None if the server has only one model."""
    api_key_env: str | None = None
    concurrency: int = 16
    """How many episodes `eval` plays at once."""


class ModelServer:
    """A connection to a served model. An outage raises `RunError`, so it never counts against the model."""

    def __init__(self, client: httpx2.AsyncClient, url: str, name: str, card: dict[str, Any]) -> None:
        self.url = url
        self.name = name
        self.root = str(card.get("root", ""))
        """Where the server got the weights from, if it says."""
        context = card.get("max_model_len")
        self.context = context if isinstance(context, int) else None
        """The most tokens that it takes in a conversation, if it says."""
        self._client = client
        self._returns_tokens = _returns_tokens(card)
        self._limit_field = "max_tokens"

    def assistant(self, sampling: SamplingSettings) -> "ServedAssistant":
        return ServedAssistant(self, sampling)

    async def complete(self, request: ChatRequest, sampling: SamplingSettings) -> AssistantTurn:
        body = self._body(request, sampling)
        limit_field = self._limit_field
        response = await self._post(body | {limit_field: request.max_tokens})
        if _asks_for_newer_limit_field(response) and limit_field == "max_tokens":
            self._limit_field = "max_completion_tokens"
            return await self.complete(request, sampling)
        if response.is_client_error and CONTEXT_IS_FULL.search(response.text):
            response = await self._post(body)  # the prompt may fit, with less room than `max_tokens`
        if not response.is_success:
            raise self._refusal(response)
        try:
            return _read_turn(response.json())
        except (ValueError, LookupError, TypeError, AttributeError):
            raise RequestError(f"the answer is no chat completion: {_excerpt(response)}") from None

    def _body(self, request: ChatRequest, sampling: SamplingSettings) -> dict[str, Any]:
        body: dict[str, Any] = {
            "model": self.name,
            "messages": _as_sent(request.messages, is_strict=not self._returns_tokens),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p if sampling.top_p < 1 else None,
            "top_k": sampling.top_k,
            "stop": list(request.stop) or None,
        }
        if self._returns_tokens:  # they would take what is left out from generation_config.json
            body |= {"top_p": sampling.top_p, "top_k": sampling.support_limit or 0, "return_token_ids": True}
        if request.tools:
            body["tools"] = request.tools
            body["tool_choice"] = "none" if request.max_tool_calls == 0 else None
            body["parallel_tool_calls"] = False if request.max_tool_calls == 1 else None
        return body

    async def _post(self, body: dict[str, Any]) -> httpx2.Response:
        """A plain 500 is returned after the last try, since this request alone may be its cause."""
        body = {name: value for name, value in body.items() if value is not None}
        asked_wait = 0.0
        for attempt in range(RETRIES + 1):
            if attempt:
                backoff = RETRY_WAIT_SECONDS * 2 ** (attempt - 1) * random.uniform(0.5, 1.5)
                await asyncio.sleep(max(backoff, min(asked_wait, MAX_WAIT_SECONDS)))
            try:
                response = await self._client.post("chat/completions", json=body)
            except httpx2.HTTPError as error:
                problem = f"could not be reached ({type(error).__name__})"
                continue
            is_busy = response.status_code in BUSY_STATUSES
            if not is_busy and (not response.is_server_error or attempt == RETRIES):
                return response
            problem = f"answered {_excerpt(response)}"
            asked_wait = retry_after_seconds(response.headers.get("Retry-After", ""))
        raise RunError(f"{self.url} {problem}, after {RETRIES + 1} tries.")

    def _refusal(self, response: httpx2.Response) -> Exception:
        """What would happen to every request is the user's to mend, and fails no episode."""
        if response.status_code in SETUP_STATUSES or response.is_redirect:
            return _setup_error(self.url, response)
        if CONTEXT_IS_FULL.search(response.text):
            return RequestError(_excerpt(response), CONTEXT_LENGTH_EXCEEDED)
        field = next((name for name in SAMPLING_FIELDS if name in response.text), None)
        if field and response.is_client_error:
            return InputError(
                f"{self.url} answered {_excerpt(response)}. Override the recipe's {field} with a value "
                "that this model takes."
            )
        return RequestError(_excerpt(response))


@dataclass(frozen=True)
class ServedAssistant:
    """A served model, with one source's or evaluation's sampling settings."""

    server: ModelServer
    sampling: SamplingSettings

    async def reply(self, request: ChatRequest) -> AssistantTurn:
        return await self.server.complete(request, self.sampling)


@asynccontextmanager
async def connect(served: ServedModel) -> AsyncIterator[ModelServer]:
    """Raises `InputError` if there is no such server or model, or the key is refused."""
    KNOWN.add(secrets_in("url", served.url))
    shown = redacted_url(served.url)
    url = _base_url(served.url)
    async with httpx2.AsyncClient(
        base_url=url.copy_with(query=None),
        params=url.params,
        headers=_authorization(served.api_key_env),
        timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),  # `episode_timeout` bounds the rest
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None),
        trust_env=not is_loopback(url.host),
    ) as client:
        cards = await _list_models(client, shown)
        name = served.name or _only_model(list(cards), shown)
        if name not in cards and any(map(_returns_tokens, cards.values())):  # others have unlisted aliases
            raise InputError(f"{shown} has no model named '{name}'. {suggest(name, cards)}")
        yield ModelServer(client, shown, name, cards.get(name, {}))


def _returns_tokens(card: dict[str, Any]) -> bool:
    return card.get("owned_by") in TOKEN_SERVERS


def _base_url(text: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL):
        url = httpx2.URL(text)
        if url.scheme in ("http", "https") and url.host:
            return url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions") or "/v1")
    raise InputError(f"--url needs an address such as http://127.0.0.1:8000/v1, not {redacted_url(text)}.")


def _authorization(api_key_env: str | None) -> dict[str, str]:
    return {} if api_key_env is None else {"Authorization": f"Bearer {read_api_key(api_key_env)}"}


async def _list_models(client: httpx2.AsyncClient, url: str) -> dict[str, dict[str, Any]]:
    """What the server says of each model, by its name. Empty if the server has no such list."""
    try:
        response = await client.get("models", timeout=CONNECT_SECONDS)
    except httpx2.HTTPError as error:
        raise InputError(f"{url} can't be reached ({type(error).__name__}). Is its server running?") from None
    if response.status_code == 401:
        raise _setup_error(url, response)
    with suppress(ValueError, LookupError, TypeError):
        return {str(model["id"]): dict(model) for model in response.json()["data"]}
    return {}


def _only_model(names: list[str], url: str) -> str:
    if len(names) == 1:
        return names[0]
    examples = ", ".join(sorted(names)[:10])
    found = f"serves {len(names)} models, such as {examples}" if names else "doesn't list its models"
    raise InputError(f"{url} {found}. Name one with --model.")


def _setup_error(url: str, response: httpx2.Response) -> InputError:
    return InputError(
        f"{url} answered {_excerpt(response)}. Check --url and --model, and name the variable that holds "
        "the key with --api-key-env."
    )


def _excerpt(response: httpx2.Response) -> str:
    return f"HTTP {response.status_code} ({KNOWN.hide(response.text)[:300]!r})"


def _asks_for_newer_limit_field(response: httpx2.Response) -> bool:
    """OpenAI's reasoning models refuse `max_tokens`, and some servers know nothing else."""
    text = response.text
    return response.is_client_error and "max_completion_tokens" in text and not CONTEXT_IS_FULL.search(text)


def _as_sent(messages: Sequence[Message], *, is_strict: bool) -> list[Message]:
    """A call that could not be read is not in the history, and a strict server refuses its result."""
    sent = []
    call_ids: set[str] = set()
    for message in messages:
        call_ids.update(call.get("id") for call in message.get("tool_calls", ()))
        if is_strict and message["role"] == "tool" and message.get("tool_call_id") not in call_ids:
            sent.append({"role": "user", "content": message["content"]})
        else:
            sent.append({key: value for key, value in message.items() if key != "weight"})
    return sent


def _read_turn(completion: dict[str, Any]) -> AssistantTurn:
    choice = completion["choices"][0]
    usage = completion.get("usage") or {}
    return AssistantTurn(
        _read_reply(choice["message"]),
        is_truncated=choice.get("finish_reason") == "length",
        prompt_tokens=int(usage.get("prompt_tokens") or 0),
        completion_tokens=int(usage.get("completion_tokens") or 0),
        prompt_ids=[*map(int, completion.get("prompt_token_ids") or ())],
        sampled_ids=[*map(int, choice.get("token_ids") or ())],
    )


def _read_reply(message: Message) -> Reply:
    """Only what the server's parser found is a call, since that is all that its clients get."""
    reply = parse_reply(_storable(message.get("content") or message.get("refusal") or ""), call_format=None)
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    reply.reasoning = _storable(reasoning).strip() or reply.reasoning
    for call in message.get("tool_calls") or ():
        reply.calls.append(_read_call(call))
    for invalid in message.get("invalid_tool_calls") or ():  # from `freewheel serve`, in the order written
        reply.calls.insert(invalid["index"], ToolCall("", {}, invalid["error"], valid=False, error=True))
        reply.unparsed.append(invalid["text"])
    reply.text = reply.text.removesuffix("\n".join(reply.unparsed).rstrip()).rstrip()
    return reply


def _read_call(call: dict[str, Any]) -> ToolCall:
    with suppress(ValueError, RecursionError):
        arguments = call_arguments(call)
        check_nesting(arguments)
        if isinstance(arguments, dict):
            return storable_call(ToolCall(str(call["function"]["name"]), arguments))
    result = "Error: the tool call is not valid (its arguments must be a JSON object)."
    return ToolCall("", {}, result, valid=False, error=True)


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()
