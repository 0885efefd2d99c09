"""Each field of OpenAI's request is supported, set by the recipe, irrelevant to the reply, or refused."""

import json
from typing import Any

SUPPORTED = {"messages", "tools", "max_tokens", "max_completion_tokens", "stop", "seed", "stream_options"}
SET_BY_RECIPE = {"model", "temperature", "top_p", "top_k"}
"""Training needs every episode of a source to be sampled alike."""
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
_UNCONSTRAINED = "The model is never forced, since it must learn this. Ask for it in the prompt."
_ADVICE = {
    "n": "Send a request for each sample, each with its own seed.",
    "tool_choice": _UNCONSTRAINED,
    "response_format": _UNCONSTRAINED,
    "chat_template_kwargs": "Set model.template_options in the recipe.",
    "reasoning_effort": "Set model.template_options in the recipe.",
    "functions": "Send them as tools.",
}
_ANY_VALUE = SUPPORTED | SET_BY_RECIPE | BOOKKEEPING


def why_refused(name: str, value: Any) -> str | None:
    """None if the field is served. Null is as good as leaving a field out."""
    served = SERVED_VALUES.get(name, [])
    if name in _ANY_VALUE or value is None or value in served:
        return None
    problem = f"can only be {' or '.join(map(json.dumps, served))}" if served else "is not served"
    advice = _ADVICE.get(name, "Leave it out.")
    return f"{name:.80} {problem}. {advice} To have it ignored, add it to the source's gateway_ignores."
