"""Sums and means over the sequences that action tokens belong to."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sequences:
    """Says which sequence each of a pack's action tokens belongs to, for objectives that need to know."""

    counts: list[int]
    index_A: Tensor

    @classmethod
    def of(cls, counts: list[int], device: torch.device | None = None) -> "Sequences":
        return cls(counts, torch.repeat_interleave(torch.tensor(counts)).to(device))

    def sum(self, values_A: Tensor) -> Tensor:
        """For each token, the sum over its sequence."""
        sums = values_A.new_zeros(len(self.counts)).index_add(0, self.index_A, values_A)
        return sums[self.index_A]

    def mean(self, values_A: Tensor) -> Tensor:
        return self.sum(values_A) / values_A.new_tensor(self.counts)[self.index_A]

    def first(self, values_A: Tensor) -> Tensor:
        """For each token, the value of its sequence's first token."""
        counts = self.index_A.new_tensor(self.counts)
        starts = counts.cumsum(0) - counts
        return values_A[starts[self.index_A]]
