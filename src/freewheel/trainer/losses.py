"""The two things that the trainer can minimise: imitation, and a reinforcement-learning algorithm."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from freewheel.algorithms.corrections import importance_weights, second_moment_mask, sequence_mask
from freewheel.algorithms.normalizers import NORMALIZERS
from freewheel.algorithms.objectives import (
    Candidates,
    Objective,
    ObjectiveInputs,
    clipped_value_loss,
    find_objective,
    reference_kl,
)
from freewheel.algorithms.sequences import Sequences
from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.model.head import support_logsumexp
from freewheel.records import SequenceId, Trace, TraceOutline
from freewheel.trainer.advantages import Advantages
from freewheel.trainer.distillation import Distillation
from freewheel.trainer.packing import Pack, action_positions
from freewheel.trainer.shares import Traces

PerToken = dict[SequenceId, Tensor]
"""For each sequence, a value for each of its action tokens."""
Columns = dict[str, Tensor]
"""Named values for each action token of a pack, from which `TokenMetrics` makes the step's metrics."""


@dataclass
class Predictions:
    """The model's outputs for a pack's action tokens."""

    logprobs_A: Tensor
    entropy_A: Tensor
    values_A: Tensor | None
    support_logprobs_S: Tensor | None = None
    """Of the tokens that each action was drawn from, if those were recorded. They are not renormalised."""


class ImitationLoss:
    """Cross-entropy on the action tokens: the supervised loss of a warm start."""

    def __init__(self, traces: Traces) -> None:
        self._traces = traces

    def __call__(self, pack: Pack, predictions: Predictions) -> tuple[Tensor, Columns]:
        return -predictions.logprobs_A, {}

    def token_weights(self, episodes: Sequence[int]) -> PerToken:
        counts = {
            (episode, index): trace.action_tokens
            for episode in episodes
            for index, trace in enumerate(self._traces[episode])
        }
        weight = 1 / max(1, sum(counts.values()))
        return {sequence_id: torch.full((count,), weight) for sequence_id, count in counts.items()}


class PolicyLoss:
    """Combines the objective, its correction and the value, entropy and KL terms into each token's loss.

    It never runs the model. The trainer sets `proximal` and `reference`, which take passes of their own.
    """

    def __init__(
        self,
        settings: AlgorithmSettings,
        advantages: Advantages,
        traces: Traces,
        *,
        trains_policy: bool = True,
        objective: Objective | None = None,
    ) -> None:
        """`objective` is a user's own function. Without it, the settings name a built-in one."""
        self._settings = settings
        self.advantages = advantages
        self._trains_policy = trains_policy
        self._objective = objective or find_objective(settings.objective)
        self._distillation = Distillation(settings, traces)
        self.behavior_logprobs: PerToken = {}
        """The log-probabilities that this rank's own sequences were sampled with."""
        self._versions: PerToken = {}
        self._sampler_supports: dict[SequenceId, Tensor] = {}
        """The sampler's log-probability of each token of the supports, if the objective needs them."""
        for episode, index in advantages.segments:
            trace = traces[episode][index]
            if isinstance(trace, TraceOutline):
                continue
            actions = action_positions(trace) - trace.inherited
            self.behavior_logprobs[episode, index] = torch.from_numpy(np.asarray(trace.own_logprobs)[actions])
            versions_A = torch.from_numpy(np.asarray(trace.own_versions)[actions])
            if trace.route_width:  # later tokens follow routes that older weights chose, so they lag too
                versions_A = torch.full_like(versions_A, trace.routes_version)
            self._versions[episode, index] = versions_A
            if settings.objective_spec.needs_candidates:
                self._sampler_supports[episode, index] = _sampler_support_logprobs(trace)
        self.proximal: PerToken = {}
        """Left empty if the proximal policy is the policy itself, as in a batch's only update."""
        self.reference: PerToken = {}
        self._outliers: PerToken = {}

    def __call__(self, pack: Pack, predictions: Predictions) -> tuple[Tensor, Columns]:
        """Each token's loss, and the values for the step's metrics."""
        settings = self._settings
        sequences = Sequences.of(self.advantages.segment_sizes(pack.sequence_ids), pack.tokens_T.device)
        columns = {
            "behavior_logprob": pack.concatenate(self.behavior_logprobs),
            "version": pack.concatenate(self._versions),
        }
        if predictions.values_A is None:
            losses_A = torch.zeros_like(predictions.logprobs_A)
        else:
            losses_A = settings.value_weight * self._value_loss(pack, predictions.values_A, columns)
        if not self._trains_policy:
            return losses_A, columns
        logprobs_A = predictions.logprobs_A
        teacher_advantages_A, teacher_objective_A = self._distillation.terms(
            pack, logprobs_A, predictions.support_logprobs_S, columns
        )
        advantages_A = pack.concatenate(self.advantages.per_token) + teacher_advantages_A
        losses_A = losses_A - self._corrected_objective(pack, predictions, advantages_A, sequences, columns)
        losses_A = losses_A - teacher_objective_A
        if settings.entropy_bonus:
            losses_A = losses_A - settings.entropy_bonus * predictions.entropy_A
        if settings.kl_weight:
            columns["reference_kl"] = reference_kl(predictions.logprobs_A, pack.concatenate(self.reference))
            losses_A = losses_A + settings.kl_weight * columns["reference_kl"]
        return losses_A, columns

    def token_weights(self, episodes: Sequence[int]) -> PerToken:
        """Each token's weight in an update that averages over these episodes.

        Each role is normalised by itself, so the roots' weights don't depend on what they spawned.
        """
        roots, *sub_agents = [set(episodes).intersection(role) for role in self.advantages.roles]
        weights = self._normalized(roots)
        for members in filter(None, sub_agents):
            # Or the few episodes of a rare role would each count for more than a root.
            scale = min(1.0, len(members) / len(roots))
            for sequence_id, weights_A in self._normalized(members).items():
                weights[sequence_id] = scale * weights_A
        return weights

    def _normalized(self, members: Collection[int]) -> PerToken:
        """In tensor names, S is the segments of these episodes."""
        token_counts: dict[SequenceId, int] = {}
        segment_sizes = []
        segment_episodes = []
        for (episode, index), sizes in self.advantages.segments.items():
            if episode in members:
                token_counts[episode, index] = sum(sizes)
                segment_sizes += sizes
                segment_episodes += [episode] * len(sizes)
        sizes_S = torch.tensor(segment_sizes)
        # To the normaliser an example is an episode, or under compaction a segment.
        if self._settings.segment_tokens:
            examples_S = torch.arange(len(sizes_S))
        else:
            _, examples_S = torch.tensor(segment_episodes).unique(return_inverse=True)
        counts_E = sizes_S.new_zeros(int(examples_S.max()) + 1).index_add_(0, examples_S, sizes_S)
        normalizer = NORMALIZERS[self._settings.normalizer]
        weights_E = normalizer(counts_E, self._settings.normalizer_tokens or 1)
        weights_A = weights_E[examples_S].repeat_interleave(sizes_S)
        return dict(zip(token_counts, weights_A.split(list(token_counts.values())), strict=True))

    def find_outliers(
        self, logprobs: Mapping[SequenceId, Tensor], behavior_logprobs: Mapping[SequenceId, Tensor]
    ) -> None:
        """Choose the tokens that M2PO drops, from the log-probabilities of a whole update."""
        log_ratio_A = torch.cat(
            [logprobs[sequence_id] - behavior_logprobs[sequence_id] for sequence_id in logprobs]
        )
        advantages_A = torch.cat([self.advantages.per_token[sequence_id] for sequence_id in logprobs])
        dropped_A = second_moment_mask(log_ratio_A, advantages_A, self._settings.m2po_limit)
        token_counts = [len(logprobs_A) for logprobs_A in logprobs.values()]
        self._outliers = dict(zip(logprobs, dropped_A.split(token_counts), strict=True))

    def _value_loss(self, pack: Pack, values_A: Tensor, columns: Columns) -> Tensor:
        if pack.sequence_ids[0] not in self.advantages.per_token:
            self.advantages.add_values(pack.by_sequence(values_A))
        values_A = self.advantages.used_values(pack.sequence_ids, values_A)
        old_values_A = pack.concatenate(self.advantages.old_values)
        targets_A = pack.concatenate(self.advantages.targets)
        value_loss_A = clipped_value_loss(values_A, old_values_A, targets_A, self._settings.value_clip)
        columns |= {"value": old_values_A, "target": targets_A, "value_loss": value_loss_A}
        return value_loss_A

    def _corrected_objective(
        self,
        pack: Pack,
        predictions: Predictions,
        advantages_A: Tensor,
        sequences: Sequences,
        columns: Columns,
    ) -> Tensor:
        """What to maximise for each token, weighted or masked by the off-policy correction."""
        settings = self._settings
        logprobs_A = predictions.logprobs_A
        behavior_logprobs_A = columns["behavior_logprob"]
        # The ratio to the sampler is counted once: in the objective, or split between it and the weight.
        if settings.has_proximal_policy:
            old_logprobs_A = pack.concatenate(self.proximal) if self.proximal else logprobs_A.detach()
            weights_A, corrected_A = importance_weights(
                old_logprobs_A, behavior_logprobs_A, sequences, settings
            )
            if settings.weighs_by_correction:
                columns["corrected"] = corrected_A
        else:
            old_logprobs_A = behavior_logprobs_A
            weights_A = torch.ones_like(behavior_logprobs_A)
        if settings.correction == "sequence-mask":
            log_ratio_A = logprobs_A.detach() - behavior_logprobs_A
            limit = settings.sequence_mask_limit
            columns["corrected"] = sequence_mask(log_ratio_A, advantages_A, sequences, limit)
            weights_A = weights_A * ~columns["corrected"]
        elif settings.correction == "m2po":
            columns["corrected"] = pack.concatenate(self._outliers)
            weights_A = weights_A * ~columns["corrected"]
        candidates = self._candidates(pack, predictions.support_logprobs_S)
        inputs = ObjectiveInputs(logprobs_A, old_logprobs_A, advantages_A, sequences, candidates)
        objective_A, clipped_A = self._objective(inputs, settings)
        columns["clipped"] = clipped_A
        return weights_A * objective_A

    def _candidates(self, pack: Pack, logprobs_S: Tensor | None) -> Candidates | None:
        if not self._sampler_supports or pack.supports is None:
            return None
        assert logprobs_S is not None
        actions_S = pack.supports.actions_S
        log_totals_A = support_logsumexp(logprobs_S, actions_S, len(pack.actions_A))
        sampler_logprobs_S = pack.concatenate(self._sampler_supports)
        return Candidates(actions_S, logprobs_S - log_totals_A[actions_S], sampler_logprobs_S)


def _sampler_support_logprobs(trace: Trace) -> Tensor:
    """A trace from before a resume may have none. Probabilities of 0 leave it out of an expectation."""
    if not trace.support_logprobs:
        return torch.full((len(trace.supports),), -torch.inf)
    return torch.from_numpy(np.asarray(trace.support_logprobs))
