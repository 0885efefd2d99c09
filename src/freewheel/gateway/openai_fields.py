"""Each field of OpenAI's request is supported, set by the recipe, irrelevant to the reply, or refused."""

import json
from dataclasses import dataclass
from typing import Any

from freewheel.gateway.request import RequestError, Sampling

MAX_TEMPERATURE = 100
SUPPORTED = {"messages", "tools", "max_tokens", "max_completion_tokens", "stop", "seed", "stream_options"}
SET_BY_RECIPE = {"model", "temperature", "top_p", "top_k"}
"""Training needs every episode of a source to be sampled alike. `freewheel serve` obeys the last three."""
BOOKKEEPING = {
    "user",
    "safety_identifier",
    "metadata",
    "store",
    "service_tier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
}
SERVED_VALUES: dict[str, list[Any]] = {
    "stream": [True, False],
    "tool_choice": ["auto", "none"],
    "parallel_tool_calls": [True, False],
    "n": [1],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "logprobs": [False],
    "top_logprobs": [0],
    "logit_bias": [{}],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "min_p": [0],
    "chat_template_kwargs": [{}],
}
_ANY_VALUE = SUPPORTED | SET_BY_RECIPE | BOOKKEEPING
_UNCONSTRAINED = "The model is never forced, since it must learn this. Ask for it in the prompt."
_NOT_CONSTRAINED_HERE = "Sampling is not constrained, as it was not in training. Ask for it in the prompt."
_OPTIONS_AS_TRAINED = "The template's options are those of training. --source chooses among a run's sources."
_ADVICE = {
    "n": "Send a request for each sample, each with its own seed.",
    "functions": "Send them as tools.",
}


@dataclass(frozen=True)
class FieldRules:
    """What differs between the gateway of a run and that of `freewheel serve`."""

    obeys_sampling: bool
    advice: dict[str, str]
    how_to_ignore: str

    def why_refused(self, name: str, value: Any) -> str | None:
        """None if the field is served. Null is as good as leaving a field out."""
        served = SERVED_VALUES.get(name, [])
        if self.obeys_sampling and name == "return_token_ids":
            served = [True, False]
        if name in _ANY_VALUE or value is None or value in served:
            return None
        problem = f"can only be {' or '.join(map(json.dumps, served))}" if served else "is not served"
        advice = self.advice.get(name) or _ADVICE.get(name, "Leave it out.")
        return f"{name:.80} {problem}. {advice} To have it ignored, {self.how_to_ignore}."


TRAINING = FieldRules(
    obeys_sampling=False,
    advice={
        "tool_choice": _UNCONSTRAINED,
        "response_format": _UNCONSTRAINED,
        "chat_template_kwargs": "Set model.template_options in the recipe.",
        "reasoning_effort": "Set model.template_options in the recipe.",
    },
    how_to_ignore="add it to the source's gateway_ignores",
)
SERVING = FieldRules(
    obeys_sampling=True,
    advice={
        "tool_choice": _NOT_CONSTRAINED_HERE,
        "response_format": _NOT_CONSTRAINED_HERE,
        "chat_template_kwargs": _OPTIONS_AS_TRAINED,
        "reasoning_effort": _OPTIONS_AS_TRAINED,
    },
    how_to_ignore="name it with --ignore when you start the server",
)


def parse_sampling(fields: dict[str, Any]) -> Sampling:
    top_k = _whole_number(fields, "top_k", -1)
    return Sampling(
        temperature=_number(fields, "temperature", MAX_TEMPERATURE),
        top_p=_number(fields, "top_p", 1),
        top_k=0 if top_k == -1 else top_k,  # vLLM takes either for no limit
        seed=_whole_number(fields, "seed", -(2**63)),
    )


def _number(fields: dict[str, Any], name: str, highest: int) -> float | None:
    value = fields.get(name)
    if value is None:
        return None
    if type(value) not in (int, float) or not 0 <= value <= highest:
        raise RequestError(f"{name} must be a number from 0 to {highest}.", param=name)
    return float(value)


def _whole_number(fields: dict[str, Any], name: str, lowest: int) -> int | None:
    value = fields.get(name)
    if value is None:
        return None
    if type(value) is not int or not lowest <= value < 2**63:
        raise RequestError(f"{name} must be a whole number from {lowest} to {2**63 - 1}.", param=name)
    return value
