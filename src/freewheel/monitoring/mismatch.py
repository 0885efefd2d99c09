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
        return await self.compare(name, await self.sample(engine), trainer)

    def request(self, prompt: list[int], tokens: int) -> Request:
        routes_from = 0 if self.replays_routes else None
        return Request(prompt, tokens, self.temperature, frozenset(), 0, self.top_k, self.top_p, routes_from)

    async def sample(self, engine: Engine) -> list[Trace]:
        tokens = min(TOKENS, self.longest // 2)
        traces = []
        for number in range(SAMPLES):
            prompt = (self.prompt[number:] or self.prompt)[: self.longest - tokens]
            traces.append((await engine.generate(self.request(prompt, tokens))).as_trace(prompt))
        return traces

    async def kl(self, traces: list[Trace], trainer: Scorer) -> float:
        return kl_estimate(await _scored(traces, trainer, self.temperature), _sampled(traces))

    async def compare(
        self, name: str, traces: list[Trace], trainer: Scorer, cause: str | None = None
    ) -> float:
        """As `run`, for what the engine has sampled. Without a `cause`, a failure is given the likeliest."""
        limit = self.limit or (EXACT_LIMIT if set(self.dtypes) == {"float32"} else ROUNDED_LIMIT)
        kl = await self.kl(traces, trainer)
        if kl <= limit:
            return kl
        if cause is None:
            by_trainer = await _scored(traces, trainer, self.temperature)
            cause = self._cause(_sampled(traces), by_trainer, await _scored(traces, trainer, 1.0))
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


def _sampled(traces: list[Trace]) -> list[float]:
    return [logprob for trace in traces for logprob in trace.logprobs[-trace.action_tokens :]]


async def _scored(traces: list[Trace], trainer: Scorer, temperature: float) -> list[float]:
    return [logprob for trace in traces for logprob in await trainer(trace, temperature)]


def _gap(some: list[float], others: list[float]) -> float:
    return fmean(abs(one - other) for one, other in zip(some, others, strict=True))
