"""What the rest of the system asks of an inference engine: tokens in, tokens out."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

from freewheel.image import Image
from freewheel.records import Snapshot, Trace


class PromptHolder(Protocol):
    """An engine that can keep a conversation's last prompt."""

    def forget(self, conversation: int) -> None: ...


@dataclass(eq=False, slots=True)
class Conversation:
    """Links requests whose prompts mostly begin as the one before did, so that only the rest is sent.

    Which requests are linked affects only their cost, since the tokens are always compared. Close it after
    its last request.
    """

    holder: PromptHolder | None = None
    """The engine that got the last request. It knows the conversation as `id`, and has `prompt`."""
    id: int = 0
    prompt: "array[int]" = field(default_factory=lambda: array("i"))
    images: set[Image] = field(default_factory=set)
    """Those that the holder has been sent."""

    def close(self) -> None:
        if self.holder:
            self.holder.forget(self.id)
        self.holder = None
        self.prompt = array("i")


@dataclass(frozen=True)
class Request:
    """One turn to sample. It holds token ids, so no engine tokenizes or sees a chat template."""

    prompt: Sequence[int]
    max_tokens: int
    temperature: float
    """0 is greedy, and then log-probabilities are taken at temperature 1."""
    stop_tokens: frozenset[int]
    priority: int = 0
    """Lower goes first when an engine is full."""
    top_k: int | None = None
    top_p: float = 1.0
    """A value below 1 needs a `top_k`, which bounds the size of `Completion.supports`."""
    routes_from: int | None = None
    """The first position whose routes are wanted, if the model is a mixture of experts."""
    conversation: Conversation | None = None
    seed: int | None = None
    """Makes the embedded engine's draws repeatable, whatever else is in the batch."""
    images: Sequence[Image] = ()
    """All that the prompt's tokens stand for, and maybe more."""
    wants_support_logprobs: bool = False
    """Only the embedded engine gives them."""
    candidates: int = 0
    """Without a `top_k`, the embedded engine gives a support anyway: this many of the likeliest tokens, and
    one entry for all the others."""

    def remainder(self, sampled: "Completion") -> "Request":
        """The request for the rest of the turn."""
        prompt = array("i", self.prompt) + array("i", sampled.tokens)
        # Keep the expert routes of the tokens so far, even if new weights would choose others.
        routes_from = len(prompt) - 1 if sampled.routes else self.routes_from
        return replace(
            self, prompt=prompt, max_tokens=self.max_tokens - len(sampled.tokens), routes_from=routes_from
        )


@dataclass
class Completion:
    """What an engine sampled, with all that the trainer needs to know about how each token was drawn."""

    tokens: list[int] = field(default_factory=list)
    """The sampled tokens, including the stop token if one was sampled."""
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    """The version of the weights that sampled each token."""
    finish: Literal["stop", "length", "abort"] = "abort"
    prefilled: int = 0
    """How many prompt tokens had to be computed because no cache held them."""
    supports: list[Sequence[int]] = field(default_factory=list)
    """With a `top_k` or `candidates`, the tokens that each one was drawn from."""
    routes: bytes = b""
    """From `routes_from` up to the last sampled token, which no layer has seen. Empty if none was sampled."""
    support_logprobs: list[Sequence[float]] = field(default_factory=list)
    """If the request wants them, the log-probabilities of the tokens of `supports`."""

    def extend(self, rest: "Completion") -> None:
        self.tokens += rest.tokens
        self.logprobs += rest.logprobs
        self.versions += rest.versions
        self.supports += rest.supports
        self.support_logprobs += rest.support_logprobs
        self.routes += rest.routes
        self.prefilled += rest.prefilled
        self.finish = rest.finish

    def as_trace(self, prompt: Sequence[int], images: Sequence[Image] = ()) -> Trace:
        trace = Trace(images=images)
        trace.add_context(prompt)
        trace.add_turn(
            self.tokens, self.logprobs, self.versions, self.supports, self.routes, self.support_logprobs
        )
        return trace


class EngineLost(Exception):
    """Raised by every call to an engine that is gone. The work can be done on another."""


class TokenSource(Protocol):
    """All that an episode needs of an engine."""

    async def generate(self, request: Request) -> Completion:
        """Cancelling the call frees the request's place in the engine."""


class Engine(TokenSource, Protocol):
    """Lets rollouts and the router use any engine, wherever it runs."""

    async def score(
        self, tokens: Sequence[int], count: int, temperature: float, images: Sequence[Image] = ()
    ) -> list[float]:
        """The log-probabilities of the last `count` tokens."""

    async def load(self, snapshot: Snapshot) -> None:
        """Switch weights. Running requests return at once with what they have, as `abort`."""
