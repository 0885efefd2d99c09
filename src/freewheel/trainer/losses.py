"""The two things that the trainer can minimise: imitation, and a reinforcement-learning algorithm."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from freewheel.algorithms.corrections import importance_weights, second_moment_mask, sequence_mask
from freewheel.algorithms.normalizers import NORMALIZERS
from freewheel.algorithms.objectives import OBJECTIVES, Objective, Tokens, clipped_value_loss, reference_kl
from freewheel.algorithms.sequences import Sequences
from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.records import SequenceId, Trace
from freewheel.trainer.advantages import Advantages
from freewheel.trainer.packing import Pack, action_positions

Traces = Sequence[Sequence[Trace]]
PerToken = dict[SequenceId, Tensor]


@dataclass
class Predictions:
    """What the model makes of a pack's action tokens."""

    logprobs_A: Tensor
    entropy_A: Tensor
    values_A: Tensor | None


class ImitationLoss:
    def __init__(self, traces: Traces) -> None:
        self._traces = traces

    def __call__(self, pack: Pack, predictions: Predictions) -> tuple[Tensor, dict[str, Tensor]]:
        return -predictions.logprobs_A, {}

    def token_weights(self, episodes: Sequence[int]) -> PerToken:
        counts = {
            (each, index): trace.action_tokens
            for each in episodes
            for index, trace in enumerate(self._traces[each])
        }
        weight = 1 / max(1, sum(counts.values()))
        return {name: torch.full((count,), weight) for name, count in counts.items()}


class PolicyLoss:
    """The loss of each action token. What takes a forward pass of its own is handed to it beforehand."""

    def __init__(
        self,
        settings: AlgorithmSettings,
        credit: Advantages,
        traces: Traces,
        *,
        trains_policy: bool = True,
        own_objective: Objective | None = None,
    ) -> None:
        self._settings, self.credit, self._trains_policy = settings, credit, trains_policy
        self._objective = own_objective or OBJECTIVES[settings.objective]
        self._sampler: PerToken = {}
        self._versions: PerToken = {}
        for episode, index in credit.segments:
            trace = traces[episode][index]
            acted = action_positions(trace)
            self._sampler[episode, index] = torch.from_numpy(np.asarray(trace.logprobs)[acted])
            versions_A = torch.from_numpy(np.asarray(trace.versions)[acted])
            # Later tokens follow routes that older weights chose, so they lag too.
            self._versions[episode, index] = (
                versions_A[:1].expand_as(versions_A) if trace.routes else versions_A
            )
        self.proximal: PerToken = {}
        """Left empty if the proximal policy is the policy itself, as in a batch's only update."""
        self.reference: PerToken = {}
        self._outliers: PerToken = {}

    def __call__(self, pack: Pack, predictions: Predictions) -> tuple[Tensor, dict[str, Tensor]]:
        """Each token's loss, and per-token readings for the step's metrics."""
        settings, values_A = self._settings, predictions.values_A
        sizes = [size for name in pack.names for size in self.credit.segments[name]]
        sequences = Sequences.of(sizes, pack.tokens_T.device)
        readings = {"sampler": pack.line_up(self._sampler), "version": pack.line_up(self._versions)}
        losses_A = torch.zeros_like(predictions.logprobs_A)
        if values_A is not None:
            if pack.names[0] not in self.credit.advantages:
                self.credit.take_values(pack.by_sequence(values_A))
            values_A = values_A if settings.advantage == "gae" else sequences.first(values_A)
            old_values_A, targets_A = pack.line_up(self.credit.old_values), pack.line_up(self.credit.targets)
            value_loss_A = clipped_value_loss(values_A, old_values_A, targets_A, settings.value_clip)
            readings |= {"value": old_values_A, "target": targets_A, "value_loss": value_loss_A}
            losses_A = settings.value_weight * value_loss_A
        if not self._trains_policy:
            return losses_A, readings
        losses_A = losses_A - self._gain(pack, predictions.logprobs_A, sequences, readings)
        if settings.entropy_bonus:
            losses_A = losses_A - settings.entropy_bonus * predictions.entropy_A
        if settings.kl_weight:
            readings["reference_kl"] = reference_kl(predictions.logprobs_A, pack.line_up(self.reference))
            losses_A = losses_A + settings.kl_weight * readings["reference_kl"]
        return losses_A, readings

    def token_weights(self, episodes: Sequence[int]) -> PerToken:
        """For an update that averages over these episodes."""
        settings, members = self._settings, set(episodes)
        segments = {name: sizes for name, sizes in self.credit.segments.items() if name[0] in members}
        sizes_S = torch.tensor([size for sizes in segments.values() for size in sizes])
        owners_S = torch.tensor([name[0] for name, sizes in segments.items() for _ in sizes])
        examples_S = (
            torch.arange(len(sizes_S)) if settings.segment_tokens else owners_S.unique(return_inverse=True)[1]
        )
        counts_E = sizes_S.new_zeros(int(examples_S.max()) + 1).index_add_(0, examples_S, sizes_S)
        weights_E = NORMALIZERS[settings.normalizer](counts_E, settings.normalizer_tokens or 1)
        weights_A = weights_E[examples_S].repeat_interleave(sizes_S)
        return dict(zip(segments, weights_A.split([*map(sum, segments.values())]), strict=True))

    def find_outliers(self, logprobs: Mapping[SequenceId, Tensor]) -> None:
        """For M2PO, given the policy's log-probabilities over a whole update."""
        log_ratio_A = torch.cat([logprobs[name] - self._sampler[name] for name in logprobs])
        advantages_A = torch.cat([self.credit.advantages[name] for name in logprobs])
        dropped_A = second_moment_mask(log_ratio_A, advantages_A, self._settings.m2po_limit)
        self._outliers = dict(zip(logprobs, dropped_A.split([*map(len, logprobs.values())]), strict=True))

    def _gain(
        self, pack: Pack, logprobs_A: Tensor, sequences: Sequences, readings: dict[str, Tensor]
    ) -> Tensor:
        settings, advantages_A = self._settings, pack.line_up(self.credit.advantages)
        centre_A = sampler_A = readings["sampler"]
        weights_A = torch.ones_like(sampler_A)
        # The ratio to the sampler is counted once: in the objective, or split between it and the weight.
        if settings.has_proximal_policy:
            centre_A = pack.line_up(self.proximal) if self.proximal else logprobs_A.detach()
            weights_A, corrected_A = importance_weights(centre_A, sampler_A, sequences, settings)
            readings |= {"corrected": corrected_A} if settings.weighs_by_correction else {}
        if settings.correction == "sequence-mask":
            log_ratio_A = logprobs_A.detach() - sampler_A
            readings["corrected"] = sequence_mask(
                log_ratio_A, advantages_A, sequences, settings.sequence_mask_limit
            )
        elif settings.correction == "m2po":
            readings["corrected"] = pack.line_up(self._outliers)
        if settings.correction in ("sequence-mask", "m2po"):
            weights_A = weights_A * ~readings["corrected"]
        gain_A, readings["clipped"] = self._objective(
            Tokens(logprobs_A, centre_A, advantages_A, sequences), settings
        )
        return weights_A * gain_A
