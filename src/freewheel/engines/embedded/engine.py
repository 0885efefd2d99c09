"""Continuous batching: each step extends every running sequence, and new ones join between steps."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import torch

from freewheel.config.sections.workers import InferenceSettings
from freewheel.engines.embedded.drafting import guess
from freewheel.engines.embedded.kv_cache import KVCache
from freewheel.engines.embedded.prefix_tree import Path, PrefixTree
from freewheel.engines.embedded.sampling import Ask, Draw, sample
from freewheel.engines.embedded.state_cache import STATES_PER_SEQUENCE
from freewheel.engines.protocol import Completion, Request
from freewheel.model.attention.tree import Segment
from freewheel.model.head import log_distribution
from freewheel.model.policy import Policy

# Slots kept free for each running sequence when another is admitted, so that it isn't evicted at once.
HEADROOM = 16
# A prefill copies the keys of its whole path. This many for each of `prefill_tokens` bounds that memory.
GATHERED_KEYS_PER_TOKEN = 64


@dataclass(eq=False)
class _Sequence:
    request: Request
    deliver: Callable[[Completion], None]
    tokens: "array[int]"
    to_score: Sequence[int] = ()
    path: Path = field(default_factory=lambda: array("i"))
    completion: Completion = field(default_factory=Completion)
    guessed: Sequence[int] = ()
    """Within a step, `path` goes on past `tokens` through these."""
    routed: int | None = None
    """The first position whose routes are still to be given."""


class EmbeddedEngine:
    """Single-threaded: the owner submits requests, and calls `step` while `busy`."""

    def __init__(
        self, policy: Policy, settings: InferenceSettings, capacity: int, seed: int, dtype: torch.dtype
    ) -> None:
        self._policy, self._settings, self._dtype = policy, settings, dtype
        if settings.compile:
            policy.compile()
        self._cache = KVCache(policy, capacity, dtype, graphs=settings.cuda_graphs)
        self._states = self._cache.states
        self._tree = PrefixTree(capacity, self._states.forget) if self._states else PrefixTree(capacity)
        self._max_running = settings.max_running
        self._guess_tokens = settings.guess_tokens
        if self._states:
            self._max_running = min(self._max_running, self._states.capacity // STATES_PER_SEQUENCE)
            self._guess_tokens = 0  # each guess would need a state of its own
        self._generator = torch.Generator(policy.device).manual_seed(seed)
        self._sequences: dict[int, _Sequence] = {}
        self.version = 0
        self.tokens_computed = self._sampled = self._prefilled = 0

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    def submit(self, ticket: int, request: Request, deliver: Callable[[Completion], None]) -> None:
        self._check_fits(len(request.prompt) + request.max_tokens - 1)
        routed = request.routes_from if self._cache.holds_routes else None
        self._sequences[ticket] = _Sequence(request, deliver, array("i", request.prompt), routed=routed)

    def submit_scoring(
        self,
        ticket: int,
        tokens: Sequence[int],
        count: int,
        temperature: float,
        deliver: Callable[[Completion], None],
    ) -> None:
        """Score the last `count` tokens. This goes first, since the trainer is waiting for it."""
        self._check_fits(len(tokens) - 1)
        request = Request(tokens, 0, temperature, frozenset(), priority=-1)
        self._sequences[ticket] = _Sequence(request, deliver, array("i", tokens[:-1]), tokens[-count:])

    def abort(self, ticket: int) -> None:
        if ticket in self._sequences:
            self._finish(ticket)

    def drop_cache(self) -> None:
        """Hand every request back with what it has, and forget what was computed under these weights."""
        for ticket in list(self._sequences):
            self._finish(ticket)
        self._tree.clear()
        if self._states:
            self._states.clear()

    def seconds_lost_by_closing(self, seconds_per_token: float) -> float:
        """The work that would have to be done again: the running requests' prefills, and the CUDA graphs."""
        in_use = {slot for sequence in self._sequences.values() for slot in sequence.path}
        return len(in_use) * seconds_per_token + self._cache.capture_seconds

    def step(self) -> tuple[float, int, int]:
        """Returns the tokens that it sampled for each sequence and in all, and those that it prefilled."""
        self._sampled = self._prefilled = 0
        with torch.inference_mode(), self._policy.computing_in(self._dtype):
            advanced = self._step()
        return self._sampled / max(1, advanced), self._sampled, self._prefilled

    def _step(self) -> int:
        work, ready, branch_points = self._schedule()
        self.tokens_computed += len(ready) + sum(len(new) for new, _ in work)
        self._prefilled = sum(len(new) for new, _ in work if len(new) > 1)
        if work:
            guesses = self._guess_ahead(ready.values(), sum(len(new) for new, _ in work))
            self._cache.compute(work + guesses, branch_points)
        for ticket in [ticket for ticket, sequence in ready.items() if sequence.to_score]:
            self._score(ticket, ready.pop(ticket))
        if not ready:
            return 0
        asks = [
            Ask(slot, sequence.request.temperature, sequence.request.top_k, sequence.request.top_p)
            for sequence in ready.values()
            for slot in sequence.path[len(sequence.tokens) - 1 :]
        ]
        draws = iter(sample(self._policy, self._cache, asks, self._generator))
        for ticket, sequence in ready.items():
            self._extend(ticket, sequence, list(islice(draws, 1 + len(sequence.guessed))))
        return len(ready)

    def _extend(self, ticket: int, sequence: _Sequence, draws: list[Draw]) -> None:
        """A draw counts only if every guess before it came true, so guessing changes no probability."""
        completion, expected = sequence.completion, iter(sequence.guessed)
        sequence.guessed = ()
        for token, logprob, support in draws:
            if support:
                completion.supports.append(support)
            if sequence.routed is not None:
                # Taken now, since a sequence that is paused loses its path.
                completion.routes += self._cache.routes(sequence.path[sequence.routed : len(sequence.tokens)])
                sequence.routed = len(sequence.tokens)
            self._sampled += 1
            sequence.tokens.append(token)
            completion.tokens.append(token)
            completion.logprobs.append(logprob)
            completion.versions.append(self.version)
            stopped = token in sequence.request.stop_tokens
            if stopped or len(completion.tokens) >= sequence.request.max_tokens:
                completion.finish = "stop" if stopped else "length"
                self._finish(ticket)
                return
            if token != next(expected, None):
                self._tree.shorten(sequence.path, len(sequence.tokens) - 1)
                return

    def _guess_ahead(self, ready: Iterable[_Sequence], rows: int) -> list[tuple[Sequence[int], Segment]]:
        """Fill up a small step, whose cost is mostly that of reading the weights, with likely tokens."""
        work: list[tuple[Sequence[int], Segment]] = []
        for sequence in ready if 2 * rows < self._guess_tokens else ():
            room = min(self._guess_tokens - rows - len(work), self._tree.free)
            if room <= 0:
                break
            if sequence.to_score:
                continue
            left = sequence.request.max_tokens - len(sequence.completion.tokens) - 1
            guessed = guess(sequence.tokens)[: min(room, left)]
            stops = (index for index, token in enumerate(guessed) if token in sequence.request.stop_tokens)
            sequence.guessed = guessed = guessed[: next(stops, len(guessed))]
            if guessed:
                path, tokens = sequence.path, sequence.tokens + guessed
                self._tree.follow(path, tokens)
                for token in tokens[len(path) :]:
                    # One segment each, so that they join the decoding batch.
                    self._tree.grow(path, [token])
                    work.append(([token], Segment(1, np.array(path))))
        return work

    def _schedule(self) -> tuple[list[tuple[Sequence[int], Segment]], dict[int, _Sequence], set[int]]:
        """The tokens to compute in this step, the sequences that are then complete, and new branch points."""
        scheduled: set[int] = set()
        branch_points: set[int] = set()
        work: list[tuple[Sequence[int], Segment]] = []
        ready: dict[int, _Sequence] = {}
        budget = self._settings.prefill_tokens
        queue = sorted(self._sequences.items(), key=lambda item: item[1].request.priority)
        for rank, (ticket, sequence) in enumerate(queue[: self._max_running]):
            path, tokens = sequence.path, sequence.tokens
            starting = not path
            if starting and budget <= 0:
                continue
            self._tree.follow(path, tokens)
            missing = len(tokens) - len(path)
            wanted = min(missing + HEADROOM * rank, self._tree.capacity) if starting and missing else missing
            if self._tree.free < wanted and not self._make_room(
                wanted, [each for _, each in queue[rank + 1 :]]
            ):
                self._tree.release(path)
                break
            if missing:
                start = self._states.resumable_length(path, scheduled) if self._states else len(path)
                if start < len(path):
                    branch_points.add(path[-1])
                end = min(len(tokens), start + max(budget, 1))
                sequence.completion.prefilled += max(0, min(end, len(sequence.request.prompt)) - start)
                self._tree.grow(path, tokens[len(path) : end])
                work.append((tokens[start:end], Segment(end - start, np.array(path)[:end])))
                if self._states:
                    scheduled.update(path[start:end])
                if len(tokens) - start > 1:
                    budget -= max(end - start, end // GATHERED_KEYS_PER_TOKEN)
            if len(path) == len(tokens):
                ready[ticket] = sequence
        return work, ready, branch_points

    def _make_room(self, slots: int, behind: list[_Sequence]) -> bool:
        """Evict idle prefixes, then pause the sequences that are `behind` in the queue, last first."""
        running = [sequence for sequence in behind if sequence.path]
        while not self._tree.make_room(slots, (sequence.path for sequence in self._sequences.values())):
            if not running:
                return False
            self._tree.release(running.pop().path)
        return True

    def _score(self, ticket: int, sequence: _Sequence) -> None:
        count = len(sequence.to_score)
        hidden = self._cache.hidden(sequence.path[-count:].tolist())
        logprobs = log_distribution(self._policy, hidden, sequence.request.temperature)
        sequence.completion.logprobs = logprobs[list(range(count)), list(sequence.to_score)].tolist()
        self._finish(ticket)

    def _finish(self, ticket: int) -> None:
        sequence = self._sequences.pop(ticket)
        self._tree.release(sequence.path)
        sequence.deliver(sequence.completion)

    def _check_fits(self, tokens: int) -> None:
        if tokens > self._tree.capacity:
            raise ValueError(f"a request needs {tokens} tokens of cache, and there are {self._tree.capacity}")
