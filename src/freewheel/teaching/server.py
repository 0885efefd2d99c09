"""A teacher on a vLLM or SGLang server that someone else runs."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from freewheel.assistants.chat_server import BUSY_STATUSES
from freewheel.assistants.hosted import read_api_key
from freewheel.assistants.retries import TryAgain
from freewheel.config.sections.second_models import SecondModelSettings
from freewheel.engines.servers.http import ConnectionPool, ServerError
from freewheel.errors import InputError, RunError, suggest
from freewheel.records import TeacherScores, Trace
from freewheel.redaction import KNOWN
from freewheel.runtime.concurrency import run_concurrently
from freewheel.teaching.vocabulary import StudentVocabulary

MALFORMED = (LookupError, TypeError, ValueError, AttributeError)
CONTEXT_MARGIN = 8
"""vLLM samples one token after the prompt, and SGLang refuses a prompt that comes this near to its limit."""
LOWEST_LOGPROB = -100.0
"""vLLM writes a probability of 0 as -9999, which would swamp a batch's gradient."""
HIGHEST_LOGPROB = 1e-3
"""Rounding can put a log-probability just above 0."""


class ServerTeacher:
    """Sends each trace as a prompt of token ids, and reads the log-probabilities of that prompt."""

    def __init__(self, name: str, settings: SecondModelSettings) -> None:
        self.name = f"teacher '{name}'"
        self.context = 0
        self._key = f"models.{name}"
        self._settings = settings
        root = settings.url.rstrip("/").removesuffix("/v1")
        self.http = ConnectionPool(root, read_api_key(self._key, settings) or "")
        self._slots = asyncio.Semaphore(settings.concurrency)
        self._is_adapter = False
        self._logprobs: Callable[[list[int], list[int]], Awaitable[list[float | None]]]

    async def connect(self, student: StudentVocabulary) -> None:
        """Find out which server it is, and refuse a model that has another vocabulary."""
        model = self._settings.model
        probe = {"model": model, "prompt": student.probe, "add_special_tokens": False}
        try:
            async with asyncio.timeout(self._settings.timeout):
                self._read_card({card["id"]: card for card in (await self.http.get("/v1/models"))["data"]})
                student.check_probe(self._key, (await self.http.post("/tokenize", probe))["tokens"])
        except (ServerError, TimeoutError) as error:
            problem = KNOWN.hide(str(error)) or f"It gave no answer in {self._settings.timeout:g} s."
            raise InputError(
                f"{self._key}.url: the teacher's vocabulary can't be checked. {problem} "
                "Start its vLLM or SGLang server first."
            ) from None
        except MALFORMED:
            raise self._unknown_server() from None

    async def score(self, traces: Sequence[Trace]) -> list[TeacherScores]:
        if any(trace.images for trace in traces):
            raise RunError(f"The {self.name} is on a server, which can't score images. Serve it locally.")
        scores = [TeacherScores([], []) for _ in traces]
        await run_concurrently(*map(self._fill_in, scores, traces))
        return scores

    def _read_card(self, cards: dict[str, Any]) -> None:
        model = self._settings.model
        if model not in cards:
            raise InputError(f"{self._key}.model: the server has no '{model}'. {suggest(model, cards)}")
        card = cards[model]
        self._logprobs = {"vllm": self._from_vllm, "sglang": self._from_sglang}[card["owned_by"]]
        self._is_adapter = bool(card.get("parent"))
        # An adapter has the limit of the model that it adapts.
        limit = card.get("max_model_len") or cards[card["parent"]]["max_model_len"]
        self.context = limit - CONTEXT_MARGIN

    def _unknown_server(self) -> InputError:
        return InputError(
            f"{self._key}.url: a teacher must score given tokens, which only vLLM and SGLang do, and this "
            "server is neither. Use one of those, or set name in place of url and model."
        )

    async def _fill_in(self, scores: TeacherScores, trace: Trace) -> None:
        tokens = trace.tokens_between(0, trace.turn_ends[-1]).tolist()
        actions = [position for position, is_action in enumerate(trace.action_mask) if is_action]
        try:
            async with self._slots, asyncio.timeout(self._settings.timeout):
                found = await self._logprobs(tokens, actions)
            logprobs = [
                math.nan if value is None else float(value) for value in found
            ]  # SGLang's NaN is null
        except TimeoutError:
            raise TryAgain(f"gave no answer in {self._settings.timeout:g} s ({self._key}.timeout)") from None
        except ServerError as error:
            problem = KNOWN.hide(str(error)).rstrip(".")
            if error.status is None or error.status >= 500 or error.status in BUSY_STATUSES:
                raise TryAgain(f"failed ({problem})") from None
            raise RunError(f"The {self.name} refused an episode: {problem}.") from None
        except MALFORMED:
            raise TryAgain("answered without the log-probabilities of the prompt's tokens") from None
        if any(map(math.isnan, logprobs)):
            raise TryAgain("answered with log-probabilities that are not numbers")
        if max(logprobs) > HIGHEST_LOGPROB:
            raise RunError(
                f"The {self.name} answers with logits in place of log-probabilities. "
                "Start its server without --logprobs-mode."
            )
        scores.logprobs = [max(logprob, LOWEST_LOGPROB) for logprob in logprobs]

    async def _from_vllm(self, tokens: list[int], actions: list[int]) -> list[float | None]:
        body = {"model": self._settings.model, "prompt": tokens, "max_tokens": 1, "prompt_logprobs": 1}
        reply = await self.http.post("/v1/completions", body | self._settings.extra_body)
        by_position = reply["choices"][0]["prompt_logprobs"]
        return [by_position[position][str(tokens[position])]["logprob"] for position in actions]

    async def _from_sglang(self, tokens: list[int], actions: list[int]) -> list[float | None]:
        # Its prefix cache serves only the tokens before `start`. The token at `start` gets no score.
        start = actions[0] - 1
        body = {
            "input_ids": tokens,
            "sampling_params": {"max_new_tokens": 0, "temperature": 1.0},
            "return_logprob": True,
            "logprob_start_len": start,
            "lora_path": self._settings.model if self._is_adapter else None,
        }
        reply = await self.http.post("/generate", body | self._settings.extra_body)
        entries = reply["meta_info"]["input_token_logprobs"]
        if len(entries) != len(tokens) - start:  # their ids can't be compared: it writes the highest as 0
            raise ValueError("they are the scores of other tokens")
        return [entries[position - start][0] for position in actions]
