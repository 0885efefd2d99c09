"""The plain path: a model's own forward pass, for one whose layers can't run on packed sequences.

Tensor names end in their shape: N sequences of one length, T tokens, W the model's width, V the vocabulary.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from freewheel.model.verification import LoadingPolicy, Unsupported, agrees, check_tokens, without_warnings


class PlainPath:
    """Gives the input of the output head, so that all that follows is the same as for packed sequences."""

    def __init__(self, policy: LoadingPolicy, reason: str) -> None:
        self.reason = reason
        """Why the model's sequences can't be packed, as the end of a sentence."""
        self._policy = policy
        self._takes_positions = "position_ids" in inspect.signature(policy.model.forward).parameters
        tokens_NT = torch.stack([check_tokens(policy), check_tokens(policy).flip(0)])
        logits_NTV = policy.run(lambda: policy.model(input_ids=tokens_NT, use_cache=False).logits.clone())
        start_NT = tokens_NT[:1, :-4]
        if not agrees(policy, self._logits(start_NT), logits_NTV[:1, :-4]):
            raise Unsupported(
                "a token's logits depend on later tokens, or on more than its last hidden state"
            )
        self.can_decode = self._decodes_rightly(tokens_NT, logits_NTV)
        """Whether its cache can be used. If not, each new token takes a pass over its whole sequence."""

    def hidden(self, tokens_NT: Tensor) -> Tensor:
        hidden_NTW, _ = self._forward(input_ids=tokens_NT, use_cache=False)
        return hidden_NTW

    def prefill(self, tokens_NT: Tensor) -> tuple[Tensor, Cache | None]:
        """The last hidden states, and the cache that `decode` goes on from."""
        hidden_NTW, output = self._forward(input_ids=tokens_NT, use_cache=self.can_decode)
        return hidden_NTW, output.cache if self.can_decode else None

    def decode(self, cache: Cache, rows: list[int], tokens_N: Tensor, position: int) -> Tensor:
        """Add a token to each of the cache's `rows`, which may repeat. The cache then holds just those."""
        indices: Any = torch.tensor(rows, device=tokens_N.device)
        cache.reorder_cache(indices)
        inputs = {"input_ids": tokens_N[:, None]}
        if self._takes_positions:
            inputs["position_ids"] = torch.full_like(inputs["input_ids"], position)
        hidden_N1W, _ = self._forward(**inputs, cache=cache, use_cache=True)
        return hidden_N1W

    def _forward(self, **inputs: Any) -> tuple[Tensor, Any]:
        head_inputs = []

        def take_input(head: Any, arguments: tuple[Tensor]) -> Tensor:
            head_inputs.append(arguments[0])
            return arguments[0][:1, :1].detach()  # the model's own logits aren't needed

        with self._policy.head.register_forward_pre_hook(take_input), without_warnings():
            output = self._policy.model(**inputs)
        return head_inputs[0], output

    def _logits(self, tokens_NT: Tensor) -> Tensor:
        return self._policy.run(lambda: self._policy.logits(self.hidden(tokens_NT)))

    def _decodes_rightly(self, tokens_NT: Tensor, expected_NTV: Tensor) -> bool:
        """As the engine will: with rows that swap and branch, and with another batch in between."""
        length = tokens_NT.shape[1]

        def decode_two() -> Tensor:
            _, output = self._forward(input_ids=tokens_NT[:, :-2], use_cache=True)
            self._forward(input_ids=tokens_NT[:1, :3], use_cache=True)
            self.decode(output.cache, [1, 0], tokens_NT[[1, 0], -2], length - 2)
            return self._policy.logits(
                self.decode(output.cache, [1, 0, 0], tokens_NT[[0, 1, 1], -1], length - 1)
            )

        try:
            found_N1V = self._policy.run(decode_two)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # a model's own kind of cache may fail in any way
            return False
        return agrees(self._policy, found_N1V, expected_NTV[[0, 1, 1], -1:])
