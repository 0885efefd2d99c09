"""A tied model's folder, as vLLM on a CPU is shown it."""

import torch
from safetensors.torch import load_file, save_file

from freewheel.engines.servers.untying import EMBEDDINGS, HEAD, untied


def test_the_embeddings_are_also_given_as_the_head(tmp_path):
    embeddings = torch.randn(5, 3, dtype=torch.bfloat16)
    save_file({"model.a": torch.ones(7), EMBEDDINGS: embeddings}, tmp_path / "model.safetensors")
    with untied(tmp_path) as view:
        assert (view / "model.safetensors").resolve() == tmp_path / "model.safetensors"
        assert torch.equal(load_file(view / "head.safetensors")[HEAD], embeddings)
    assert not view.exists()


def test_a_stored_head_is_left_as_it_is(tmp_path):
    save_file({EMBEDDINGS: torch.ones(2), HEAD: torch.zeros(2)}, tmp_path / "model.safetensors")
    with untied(tmp_path) as view:
        assert [file.name for file in view.iterdir()] == ["model.safetensors"]
