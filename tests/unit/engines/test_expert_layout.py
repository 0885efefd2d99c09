"""Reading a mixture's numbers of experts from its configuration."""

import pytest
from transformers import AutoConfig

from freewheel.engines.servers.experts import ExpertLayout
from freewheel.errors import InputError

from support.families import MIXTURES
from support.models import SHAPE


@pytest.mark.parametrize("family", MIXTURES)
def test_every_family_whose_routes_are_replayed_has_a_layout(family):
    config = AutoConfig.for_model(family, **SHAPE | MIXTURES[family])
    expected = ExpertLayout(count=8, per_token=2, layers=config.num_hidden_layers)
    assert ExpertLayout.from_config(config.to_dict()) == expected


def test_a_dense_model_has_none_and_an_unknown_mixture_is_explained():
    assert ExpertLayout.from_config({"num_local_experts": 0, "num_experts_per_tok": 0}) is None
    with pytest.raises(InputError, match=r"trainer\.routing_replay = false"):
        ExpertLayout.from_config({"num_experts": 8})
