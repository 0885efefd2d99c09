"""One step's advantage for every action token, and for a critic its targets."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from freewheel.algorithms.advantages import gae, group_advantages, leave_one_out, whiten
from freewheel.algorithms.lengths import segment_sizes
from freewheel.algorithms.sequences import Sequences
from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.records import SequenceId, StepRecord, Trace
from freewheel.trainer.packing import action_positions


class Advantages:
    """Group advantages are known at once. A critic's wait for `take_values`."""

    def __init__(
        self,
        settings: AlgorithmSettings,
        record: StepRecord,
        traces: Sequence[Sequence[Trace]],
        own_advantage: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self._settings, self._record, self._traces = settings, record, traces
        self.segments = {
            (episode, index): segment_sizes(trace, settings.segment_tokens)
            for episode, each in enumerate(traces)
            for index, trace in enumerate(each)
        }
        self._segment_counts = [
            sum(len(self.segments[episode, index]) for index in range(len(each)))
            for episode, each in enumerate(traces)
        ]
        self.advantages: dict[SequenceId, Tensor] = {}
        self.old_values: dict[SequenceId, Tensor] = {}
        self.targets: dict[SequenceId, Tensor] = {}
        self.metrics = {"segments": fmean(self._segment_counts)} if settings.segment_tokens and traces else {}
        if traces and not settings.has_critic:
            self._credit_groups(own_advantage or self._group_rule())

    def take_values(self, values: Mapping[SequenceId, Tensor]) -> None:
        """The critic's values for all the traces of some episodes."""
        by_episode = defaultdict(list)
        for name in sorted(values):
            by_episode[name[0]].append(name)
        for episode, names in by_episode.items():
            values_A = torch.cat([values[name] for name in names])
            if self._settings.advantage == "gae":
                rewards_A = self._token_rewards(episode)
                advantages_A, targets_A = gae(
                    rewards_A, values_A, gamma=self._settings.gamma, lam=self._settings.gae_lambda
                )
            else:
                values_A = Sequences.of([size for name in names for size in self.segments[name]]).first(
                    values_A
                )
                targets_A = torch.full_like(values_A, self._record.total_reward(episode))
                advantages_A = (targets_A - values_A) * self._share(episode)
            counts = [len(values[name]) for name in names]
            for store, column_A in (
                (self.advantages, advantages_A),
                (self.old_values, values_A),
                (self.targets, targets_A),
            ):
                store.update(zip(names, column_A.split(counts), strict=True))

    def _group_rule(self) -> Callable[[Tensor], Tensor]:
        if self._settings.advantage == "reinforce++":
            return partial(group_advantages, divide_by_std=False)
        rule = group_advantages if self._settings.advantage == "group" else leave_one_out
        return partial(rule, divide_by_std=self._settings.divide_by_std)

    def _credit_groups(self, rule: Callable[[Tensor], Tensor]) -> None:
        members = defaultdict(list)
        for episode, group in enumerate(self._record.groups):
            members[group].append(episode)
        advantages_E = torch.zeros(len(self._traces))
        for episodes in members.values():
            advantages_E[episodes] = rule(
                torch.tensor([*map(self._record.total_reward, episodes)], dtype=torch.float64)
            )
        if self._settings.advantage == "reinforce++":
            counts_E = torch.tensor([sum(trace.action_tokens for trace in each) for each in self._traces])
            advantages_E = whiten(advantages_E, counts_E)
        inherited = [
            advantage * self._share(episode) for episode, advantage in enumerate(advantages_E.tolist())
        ]
        for name, sizes in self.segments.items():
            self.advantages[name] = torch.full((sum(sizes),), inherited[name[0]])
        if self._settings.segment_tokens:
            # Over a group's episodes the advantages sum to zero. Over its segments they needn't.
            residuals = [
                abs(sum(inherited[each] * self._segment_counts[each] for each in episodes)) / norm
                for episodes in members.values()
                if (norm := float(advantages_E[episodes].norm()))
            ]
            self.metrics |= {"baseline_residual": fmean(residuals)} if residuals else {}

    def _share(self, episode: int) -> float:
        return 1 / self._segment_counts[episode] if self._settings.divide_by_segments else 1.0

    def _token_rewards(self, episode: int) -> Tensor:
        """A turn's reward sits on its last action token."""
        turn_rewards, pieces = iter(self._record.rewards[episode]), []
        for trace in self._traces[episode]:
            rewards = np.zeros(len(trace))
            for end in trace.turn_ends:
                rewards[end - 1] = next(turn_rewards)
            pieces.append(rewards[action_positions(trace)])
        return torch.from_numpy(np.concatenate(pieces))
