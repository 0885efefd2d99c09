"""The ways in which one layer's attention may differ from plain causal attention."""

from dataclasses import dataclass

import torch
from torch import Tensor

from freewheel.model.attention.tree import Window


@dataclass(frozen=True)
class AttentionOptions:
    """Passed with every call, so that one implementation of attention serves every architecture."""

    scale: float
    window: Window | None = None
    softcap: float | None = None
    sinks_H: Tensor | None = None
    """For each head, a logit that takes part in the softmax and has no value."""
    sees_whole_images: bool = False
    """Whether an image's tokens also attend to its later ones."""

    @property
    def has_plain_softmax(self) -> bool:
        return self.softcap is None and self.sinks_H is None

    def weights(self, scores_NHQK: Tensor, mask: Tensor) -> Tensor:
        """From scaled scores and an additive mask, the attention weights in fp32."""
        scores_NHQK = scores_NHQK.float()
        if self.softcap is not None:
            scores_NHQK = (scores_NHQK / self.softcap).tanh() * self.softcap
        scores_NHQK = scores_NHQK + mask
        if self.sinks_H is None:
            return scores_NHQK.softmax(-1)
        sinks_NHQ1 = self.sinks_H.float()[:, None, None].expand(*scores_NHQK.shape[:-1], 1)
        return torch.cat([scores_NHQK, sinks_NHQ1], -1).softmax(-1)[..., :-1]
