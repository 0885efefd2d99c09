"""Continuous batching: each step extends every running sequence, and new ones join between steps."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from freewheel.config.sections.workers import InferenceSettings
from freewheel.engines.embedded.drafting import propose_draft
from freewheel.engines.embedded.kv_cache import KVCache, Work
from freewheel.engines.embedded.plain_cache import PlainCache
from freewheel.engines.embedded.prefix_tree import Path, PrefixTree
from freewheel.engines.embedded.sampling import SampledToken, SamplingInput, sample
from freewheel.engines.embedded.state_cache import STATES_PER_SEQUENCE
from freewheel.engines.protocol import Completion, Request
from freewheel.image import FIRST_IMAGE_TOKEN, Image, ImageSpan
from freewheel.model.attention.tree import Segment
from freewheel.model.head import log_distribution
from freewheel.model.policy import Policy
from freewheel.model.vision.spans import find_spans, past_image

# Slots kept free for each running sequence when another is admitted, so that it isn't evicted at once.
HEADROOM = 16
# A prefill copies the keys of its whole path. This many for each of `prefill_tokens` bounds that memory.
GATHERED_KEYS_PER_TOKEN = 64


class StepSize(NamedTuple):
    """How much one step did, in the units that `CostModel` fits."""

    decode_steps: float
    """Tokens sampled for each sequence. It is over 1 when draft tokens were accepted."""
    sampled: int
    prefilled: int


@dataclass(eq=False)
class _Sequence:
    """The progress of one request, kept between steps."""

    request: Request
    on_done: Callable[[Completion], None]
    tokens: "array[int]"
    to_score: Sequence[int] = ()
    path: Path = field(default_factory=lambda: array("i"))
    completion: Completion = field(default_factory=Completion)
    draft: Sequence[int] = ()
    """Within a step, `path` goes on past `tokens` through these."""
    routes_from: int | None = None
    """The first position whose routes are not yet in `completion`."""
    conversation: int | None = None
    images: Sequence[ImageSpan] = field(init=False)

    def __post_init__(self) -> None:
        self.images = find_spans(self.tokens, self.request.images)


class EmbeddedEngine:
    """Samples from any model that the trainer can train, with no server to install.

    It is single-threaded: the owner submits requests, and calls `step` while `busy`.
    """

    def __init__(
        self, policy: Policy, settings: InferenceSettings, capacity: int, seed: int, dtype: torch.dtype
    ) -> None:
        self._policy = policy
        self._settings = settings
        self._dtype = dtype
        if settings.compile:
            policy.compile()
        self._cache: KVCache
        if policy.plain:
            self._cache = PlainCache(policy, policy.plain, capacity, dtype)
        else:
            self._cache = KVCache(policy, capacity, dtype, graphs=settings.cuda_graphs)
        self._states = self._cache.states
        self._tree = PrefixTree(capacity, self._states.forget) if self._states else PrefixTree(capacity)
        self._max_running = settings.max_running
        self._draft_budget = settings.guess_tokens
        if self._states:
            self._max_running = min(self._max_running, self._states.capacity // STATES_PER_SEQUENCE)
            self._draft_budget = 0  # each draft token would need a state of its own
        self._generator = torch.Generator(policy.device).manual_seed(seed)
        self._sequences: dict[int, _Sequence] = {}
        self._last_paths: dict[int | None, Path] = {}
        """Where each conversation's last request ended, so that the next needn't look up every token."""
        self.version = 0
        self.tokens_computed = 0

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    def submit(
        self,
        request_id: int,
        request: Request,
        on_done: Callable[[Completion], None],
        conversation: int | None = None,
    ) -> Completion:
        """Returns the completion that the steps extend.

        The owner calls `forget` for a `conversation` after its last request.
        """
        self._check_fits(len(request.prompt) + request.max_tokens - 1)
        if request.images:
            self._policy.check_takes_images()
        routes_from = request.routes_from if self._cache.holds_routes else None
        tokens = array("i", request.prompt)
        self._sequences[request_id] = _Sequence(
            request, on_done, tokens, routes_from=routes_from, conversation=conversation
        )
        if conversation is not None:
            self._last_paths.setdefault(conversation, array("i"))
        return self._sequences[request_id].completion

    def forget(self, conversation: int) -> None:
        self._last_paths.pop(conversation, None)

    def submit_scoring(
        self,
        request_id: int,
        tokens: Sequence[int],
        count: int,
        temperature: float,
        on_done: Callable[[Completion], None],
        images: Sequence[Image] = (),
    ) -> None:
        """Score the last `count` tokens. This goes first, since the trainer is waiting for it."""
        self._check_fits(len(tokens) - 1)
        request = Request(tokens, 0, temperature, frozenset(), priority=-1, images=images)
        context = array("i", tokens[:-1])
        self._sequences[request_id] = _Sequence(request, on_done, context, to_score=tokens[-count:])

    def abort(self, request_id: int) -> None:
        if request_id in self._sequences:
            self._finish(request_id)

    def drop_cache(self) -> None:
        """End every request with the tokens that it has, and forget what was computed under these weights."""
        for request_id in list(self._sequences):
            self._finish(request_id)
        self._tree.clear()
        self._policy.fast_linears.forget_trained_weights()
        if self._states:
            self._states.clear()

    def seconds_lost_by_closing(self, seconds_per_token: float) -> float:
        """The work that would have to be done again: the running requests' prefills, and the CUDA graphs."""
        in_use = {slot for sequence in self._sequences.values() for slot in sequence.path}
        return len(in_use) * seconds_per_token + self._cache.capture_seconds

    def step(self) -> StepSize:
        with torch.inference_mode(), self._policy.computing_in(self._dtype):
            return self._step()

    def _step(self) -> StepSize:
        work, ready, branch_points = self._schedule()
        lengths = [len(new_tokens) for new_tokens, _ in work]
        scheduled_tokens = sum(lengths)
        self.tokens_computed += len(ready) + scheduled_tokens
        prefilled = sum(length for length in lengths if length > 1)
        if work:
            drafts = self._schedule_drafts(ready.values(), scheduled_tokens)
            self._cache.compute(work + drafts, branch_points)
        scoring = [request_id for request_id, sequence in ready.items() if sequence.to_score]
        for request_id in scoring:
            self._score(request_id, ready.pop(request_id))
        if not ready:
            return StepSize(0.0, 0, prefilled)
        sampled = self._sample(ready)
        return StepSize(sampled / len(ready), sampled, prefilled)

    def _sample(self, ready: dict[int, _Sequence]) -> int:
        """Sample after each sequence's last token and after each draft token. Returns how many are kept."""
        inputs = []
        for sequence in ready.values():
            request = sequence.request
            for position in range(len(sequence.tokens) - 1, len(sequence.path)):
                slot = sequence.path[position]
                seed = None if request.seed is None else f"{request.seed} {position}"
                inputs.append(
                    SamplingInput(
                        slot,
                        request.temperature,
                        request.top_k,
                        request.top_p,
                        seed,
                        request.wants_support_logprobs,
                        request.candidates,
                    )
                )
        samples = iter(sample(self._policy, self._cache, inputs, self._generator))
        kept = 0
        for request_id, sequence in ready.items():
            own_samples = list(islice(samples, 1 + len(sequence.draft)))
            length_before = len(sequence.tokens)
            self._extend(request_id, sequence, own_samples)
            kept += len(sequence.tokens) - length_before
        return kept

    def _extend(self, request_id: int, sequence: _Sequence, samples: list[SampledToken]) -> None:
        """A sample is kept only if all before it matched the draft, so drafts change no probability."""
        completion = sequence.completion
        draft = iter(sequence.draft)
        sequence.draft = ()
        for token, logprob, support, support_logprobs in samples:
            if support:
                completion.supports.append(support)
            if support_logprobs:
                completion.support_logprobs.append(support_logprobs)
            if sequence.routes_from is not None:
                # Taken now, since a sequence that is preempted loses its path.
                slots = sequence.path[sequence.routes_from : len(sequence.tokens)]
                completion.routes += self._cache.routes(slots)
                sequence.routes_from = len(sequence.tokens)
            sequence.tokens.append(token)
            completion.tokens.append(token)
            completion.logprobs.append(logprob)
            completion.versions.append(self.version)
            stopped = token in sequence.request.stop_tokens
            if stopped or len(completion.tokens) >= sequence.request.max_tokens:
                completion.finish = "stop" if stopped else "length"
                self._finish(request_id)
                return
            if token != next(draft, None):
                self._tree.shorten(sequence.path, len(sequence.tokens) - 1)
                return

    def _schedule_drafts(self, ready: Iterable[_Sequence], scheduled_tokens: int) -> list[Work]:
        """Fill up a small step, whose cost is mostly that of reading the weights, with draft tokens."""
        if 2 * scheduled_tokens >= self._draft_budget:
            return []
        work: list[Work] = []
        for sequence in ready:
            room = min(self._draft_budget - scheduled_tokens - len(work), self._tree.free)
            if room <= 0:
                break
            if sequence.to_score:
                continue
            draft = _draft_for(sequence, room)
            sequence.draft = draft
            if draft:
                path = sequence.path
                tokens = sequence.tokens + draft
                self._tree.follow(path, tokens)
                for token in tokens[len(path) :]:
                    # One segment each, so that they join the decoding batch.
                    self._tree.grow(path, [token])
                    work.append(([token], Segment(1, np.array(path), sequence.images)))
        return work

    def _schedule(self) -> tuple[list[Work], dict[int, _Sequence], set[int]]:
        """The tokens to compute in this step, the sequences that can then sample, and new branch points."""
        scheduled_slots: set[int] = set()
        branch_points: set[int] = set()
        work: list[Work] = []
        ready: dict[int, _Sequence] = {}
        prefill_budget = self._settings.prefill_tokens
        queue = sorted(self._sequences.items(), key=lambda item: item[1].request.priority)
        for index, (request_id, sequence) in enumerate(queue[: self._max_running]):
            path = sequence.path
            tokens = sequence.tokens
            is_starting = not path
            if is_starting and prefill_budget <= 0:
                continue
            if is_starting and sequence.conversation in self._last_paths:
                path += self._tree.valid_part(self._last_paths[sequence.conversation], tokens)
            self._tree.follow(path, tokens)
            missing = len(tokens) - len(path)
            slots_needed = missing
            if is_starting and missing:
                slots_needed = min(missing + HEADROOM * index, self._tree.capacity)
            if self._tree.free < slots_needed and not self._make_room(slots_needed, queue[index + 1 :]):
                self._tree.release(path)
                break
            if missing:
                start = self._states.resumable_length(path, scheduled_slots) if self._states else len(path)
                if start < len(path):
                    branch_points.add(path[-1])
                end = min(len(tokens), start + max(prefill_budget, 1))
                end = past_image(end, sequence.images)
                sequence.completion.prefilled += max(0, min(end, len(sequence.request.prompt)) - start)
                self._tree.grow(path, tokens[len(path) : end])
                segment = Segment(end - start, np.array(path)[:end], sequence.images)
                work.append((tokens[start:end], segment))
                if self._states:
                    scheduled_slots.update(path[start:end])
                if len(tokens) - start > 1:
                    prefill_budget -= max(end - start, end // GATHERED_KEYS_PER_TOKEN)
            if len(path) == len(tokens):
                ready[request_id] = sequence
        return work, ready, branch_points

    def _make_room(self, slots: int, behind: list[tuple[int, _Sequence]]) -> bool:
        """Evict idle prefixes, then preempt the sequences that are `behind` in the queue, last first."""
        running = [sequence for _, sequence in behind if sequence.path]
        while not self._tree.make_room(slots, (sequence.path for sequence in self._sequences.values())):
            if not running:
                return False
            self._tree.release(running.pop().path)
        return True

    def _score(self, request_id: int, sequence: _Sequence) -> None:
        count = len(sequence.to_score)
        hidden = self._cache.hidden(sequence.path[-count:].tolist())
        logprobs = log_distribution(self._policy, hidden, sequence.request.temperature)
        sequence.completion.logprobs = logprobs[list(range(count)), list(sequence.to_score)].tolist()
        self._finish(request_id)

    def _finish(self, request_id: int) -> None:
        sequence = self._sequences.pop(request_id)
        if sequence.path and sequence.conversation in self._last_paths:
            self._last_paths[sequence.conversation] = sequence.path[:]
        self._tree.release(sequence.path)
        sequence.on_done(sequence.completion)

    def _check_fits(self, tokens: int) -> None:
        if tokens > self._tree.capacity:
            raise ValueError(f"a request needs {tokens} tokens of cache, and there are {self._tree.capacity}")


def _draft_for(sequence: _Sequence, room: int) -> "array[int]":
    """At most `room` tokens. It stops short of an image, and of any token that would end the request."""
    request = sequence.request
    tokens_left = request.max_tokens - len(sequence.completion.tokens)
    draft = propose_draft(sequence.tokens)[: min(room, tokens_left - 1)]
    for index, token in enumerate(draft):
        if token in request.stop_tokens or token >= FIRST_IMAGE_TOKEN:
            return draft[:index]
    return draft
