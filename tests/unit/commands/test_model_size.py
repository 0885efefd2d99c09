import pytest

from freewheel.commands.plan.memory import ModelSize
from freewheel.errors import InputError

MIXTURE = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "vocab_size": 100,
    "intermediate_size": 128,
    "num_experts": 8,
}


@pytest.mark.parametrize("key", ["num_experts_per_tok", "top_k_experts"])
def test_a_mixture_may_name_its_experts_per_token_as_gemma_4_does(key):
    assert ModelSize.of(MIXTURE | {key: 2}).chosen_experts == 2


def test_a_mixture_that_does_not_say_is_refused_by_the_keys_name():
    with pytest.raises(InputError, match="has no 'num_experts_per_tok'"):
        ModelSize.of(MIXTURE)
