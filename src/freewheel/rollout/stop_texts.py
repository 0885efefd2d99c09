"""Cuts a completion at a request's `stop` texts. Engines know only stop tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from freewheel.chat.renderer import Renderer
from freewheel.engines.protocol import Completion


def cut_at_stop_text(
    renderer: Renderer, completion: Completion, stops: Sequence[str], context: Sequence[int], routed: int
) -> tuple[Completion, str | None]:
    """The completion up to the token that ends a stop text, and the text before that stop, if there is one.

    `routed` is how many tokens of the context had their routes before this completion.
    """
    if not stops:
        return completion, None
    decode = renderer.vocabulary.decode
    tokens = completion.tokens
    text = decode(tokens[:-1] if tokens[-1] in renderer.stop_tokens else tokens)
    # A stop text is not meant for the reasoning.
    start = renderer.template.reasoning.answer_start(text, renderer.opens_in_reasoning(context))
    positions = [text.find(stop, start) for stop in stops]
    found = [position for position in positions if position >= 0]
    if not found:
        return completion, None

    def has_stop(token_count: int) -> bool:
        beginning = decode(tokens[:token_count])[start:]
        return any(stop in beginning for stop in stops)

    kept = 1 + bisect_left(range(1, len(tokens)), True, key=has_stop)
    return _truncate(completion, kept, len(context) - routed), text[: min(found)]


def _truncate(completion: Completion, kept: int, unrouted_context: int) -> Completion:
    # Routes cover the context's new tokens, and every sampled token but the last.
    bytes_per_token = len(completion.routes) // (unrouted_context + len(completion.tokens) - 1)
    return replace(
        completion,
        tokens=completion.tokens[:kept],
        logprobs=completion.logprobs[:kept],
        versions=completion.versions[:kept],
        supports=completion.supports[:kept],
        routes=completion.routes[: (unrouted_context + kept - 1) * bytes_per_token],
        finish="stop",
    )
