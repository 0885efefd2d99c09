"""The two things that the trainer can minimise: imitation, and a reinforcement-learning algorithm."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from freewheel.algorithms.advantages import gae, group_advantages
from freewheel.algorithms.objectives import OBJECTIVES, clipped_value_loss
from freewheel.recipe.algorithm import AlgorithmSettings
from freewheel.records import SequenceId, StepRecord, Trace
from freewheel.trainer.packing import Pack, action_positions


@dataclass
class Predictions:
    """What the model makes of a pack's action tokens."""

    logprobs_A: Tensor
    entropy_A: Tensor
    values_A: Tensor | None


class ImitationLoss:
    normalizer = "token"

    def __call__(self, pack: Pack, predictions: Predictions) -> tuple[Tensor, dict[str, Tensor]]:
        return -predictions.logprobs_A, {}


class PolicyLoss:
    """One step's advantages, and the loss of each action token under them."""

    def __init__(
        self, settings: AlgorithmSettings, record: StepRecord, traces: Sequence[Sequence[Trace]]
    ) -> None:
        self.normalizer: str = settings.normalizer
        self._settings, self._record, self._traces = settings, record, traces
        self._sampler: dict[SequenceId, Tensor] = {}
        self._versions: dict[SequenceId, Tensor] = {}
        self._advantages: dict[SequenceId, Tensor] = {}
        self._old_values: dict[SequenceId, Tensor] = {}
        self._targets: dict[SequenceId, Tensor] = {}
        for episode, episode_traces in enumerate(traces):
            for index, trace in enumerate(episode_traces):
                acted = action_positions(trace)
                self._sampler[episode, index] = torch.from_numpy(np.asarray(trace.logprobs)[acted])
                self._versions[episode, index] = torch.from_numpy(np.asarray(trace.versions)[acted])
        if not settings.has_critic:
            self._credit_groups()

    def __call__(self, pack: Pack, predictions: Predictions) -> tuple[Tensor, dict[str, Tensor]]:
        """Each token's loss, and per-token readings for the step's metrics."""
        settings, values_A = self._settings, predictions.values_A
        if values_A is not None and pack.names[0] not in self._advantages:
            self.credit_values(pack.by_sequence(values_A))
        sampler_A = pack.line_up(self._sampler)
        gain_A, clipped_A = OBJECTIVES[settings.objective](
            predictions.logprobs_A, sampler_A, pack.line_up(self._advantages), settings
        )
        readings = {"sampler": sampler_A, "version": pack.line_up(self._versions), "clipped": clipped_A}
        if values_A is None:
            return -gain_A, readings
        old_values_A, targets_A = pack.line_up(self._old_values), pack.line_up(self._targets)
        value_loss_A = clipped_value_loss(values_A, old_values_A, targets_A, settings.value_clip)
        readings |= {"value": old_values_A, "target": targets_A, "value_loss": value_loss_A}
        return settings.value_weight * value_loss_A - gain_A, readings

    def credit_values(self, values: Mapping[SequenceId, Tensor]) -> None:
        """Run GAE on whole episodes, given the critic's values for all their traces."""
        self._old_values |= values
        by_episode = defaultdict(list)
        for name in sorted(values):
            by_episode[name[0]].append(name)
        for episode, names in by_episode.items():
            results = gae(
                self._token_rewards(episode),
                torch.cat([values[name] for name in names]),
                gamma=self._settings.gamma,
                lam=self._settings.gae_lambda,
            )
            counts = [len(values[name]) for name in names]
            for store, result_A in zip((self._advantages, self._targets), results, strict=True):
                store.update(zip(names, result_A.split(counts), strict=True))

    def _token_rewards(self, episode: int) -> Tensor:
        """A turn's reward sits on its last action token."""
        turn_rewards, pieces = iter(self._record.rewards[episode]), []
        for trace in self._traces[episode]:
            rewards = np.zeros(len(trace))
            for end in trace.turn_ends:
                rewards[end - 1] = next(turn_rewards)
            pieces.append(rewards[action_positions(trace)])
        return torch.from_numpy(np.concatenate(pieces))

    def _credit_groups(self) -> None:
        members = defaultdict(list)
        for episode, group in enumerate(self._record.groups):
            members[group].append(episode)
        advantage: dict[int, float] = {}
        for episodes in members.values():
            rewards_G = torch.tensor(
                [self._record.total_reward(each) for each in episodes], dtype=torch.float64
            )
            advantages_G = group_advantages(rewards_G, divide_by_std=self._settings.divide_by_std)
            advantage.update(zip(episodes, advantages_G.tolist(), strict=True))
        for name, sampler_A in self._sampler.items():
            self._advantages[name] = torch.full_like(sampler_A, advantage[name[0]])
