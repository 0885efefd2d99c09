"""Before any training: do the engines and the trainer give the same tokens the same probabilities?"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from statistics import fmean

from freewheel.algorithms.diagnostics import kl_estimate
from freewheel.engines.protocol import Engine, Request
from freewheel.errors import RunError
from freewheel.records import Trace

TEXT = "Use the tools to find the answer, and say how you found it. What is the price of 12 cups of tea?"
SAMPLES = 4
TOKENS = 12
EXACT_LIMIT = 1e-4
"""The KL that is allowed with fp32 on both sides."""
ROUNDED_LIMIT = 0.02
"""The KL that is allowed with any lower precision."""

Scorer = Callable[[Trace, float], Awaitable[list[float]]]


@dataclass(frozen=True)
class MismatchCheck:
    """Samples a few tokens from an engine, and fails with the likely cause if the trainer disagrees."""

    prompt: list[int]
    longest: int
    """The most tokens that an engine takes in one sequence."""
    temperature: float
    dtypes: tuple[str, str]
    """The engine's and the trainer's."""
    limit: float | None
    replays_routes: bool = False
    top_k: int | None = None
    top_p: float = 1.0

    async def run(self, name: str, engine: Engine, trainer: Scorer) -> float:
        """The KL between the two, if it is within the limit."""
        tokens = min(TOKENS, self.longest // 2)
        traces = []
        for number in range(SAMPLES):
            prompt = (self.prompt[number:] or self.prompt)[: self.longest - tokens]
            routes_from = 0 if self.replays_routes else None
            request = Request(
                prompt, tokens, self.temperature, frozenset(), 0, self.top_k, self.top_p, routes_from
            )
            traces.append((await engine.generate(request)).as_trace(prompt))

        async def scored(temperature: float) -> list[float]:
            return [logprob for trace in traces for logprob in await trainer(trace, temperature)]

        by_engine = [logprob for trace in traces for logprob in trace.logprobs[-trace.action_tokens :]]
        by_trainer = await scored(self.temperature)
        limit = self.limit or (EXACT_LIMIT if set(self.dtypes) == {"float32"} else ROUNDED_LIMIT)
        kl = kl_estimate(by_trainer, by_engine)
        if kl <= limit:
            return kl
        cause = self._cause(by_engine, by_trainer, await scored(1.0))
        raise RunError(
            f"The {name} and the trainer disagree about the same tokens: their KL is {kl:.2g}, and "
            f"health.max_mismatch allows {limit:g}. {cause}"
        )

    def _cause(self, by_engine: list[float], by_trainer: list[float], untempered: list[float]) -> str:
        gap = _gap(by_engine, by_trainer)
        if _gap(by_engine, untempered) < gap / 4:
            return "The engine reports log-probabilities from before the temperature is applied."
        if min(_gap(by_engine[1:], by_trainer[:-1]), _gap(by_engine[:-1], by_trainer[1:])) < gap / 3:
            return "The engine's log-probabilities are one token out of line."
        if gap < 1 and fmean(by_engine) - fmean(by_trainer) > 0.95 * gap:
            return "The engine's are always the higher, as if it cut the distribution with top-p or top-k."
        if set(self.dtypes) != {"float32"} and gap < 0.5:
            return (
                f"The likely cause is rounding: the engine computes in {self.dtypes[0]} and the trainer in "
                f'{self.dtypes[1]}. Set both to "float32", or raise the limit.'
            )
        return "The engine seems to hold other weights: the sync missed some, or it runs another model."


def _gap(some: list[float], others: list[float]) -> float:
    return fmean(abs(one - other) for one, other in zip(some, others, strict=True))
