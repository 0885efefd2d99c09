"""Reading a server's checksums, whose tensors are fused, split over ranks, or hidden in kernels."""

import pytest

from freewheel.engines.servers.verification import EMPTY_TENSOR, stale_part

LAYERS = range(6)
TRAINER_NAMES = ["self_attn.q_proj.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
SERVER_NAMES = ["self_attn.qkv_proj.weight", "mlp.experts.routed_experts.w13_weight", "mlp.experts.w2_weight"]
CHANGED = {f"layers.{layer}.{name}" for layer in LAYERS for name in TRAINER_NAMES}


def rank(checksum, prefix=""):
    """Its norm is the same throughout, as one is in bf16 after a small step."""
    tensors = {f"{prefix}layers.{layer}.{name}": checksum for layer in LAYERS for name in SERVER_NAMES}
    return tensors | {"norm.weight": "same"}


BEFORE = {"0": rank("old"), "1": rank("old")}


def test_a_server_whose_tensors_follow_the_trainers_passes():
    assert stale_part(BEFORE, {"0": rank("new"), "1": rank("new")}, CHANGED) is None
    assert stale_part(BEFORE, BEFORE, set()) is None


@pytest.mark.parametrize("name", [f"layers.3.{name}" for name in SERVER_NAMES])
def test_a_fused_tensor_is_stale_only_if_it_is_on_every_rank(name):
    stale = rank("new") | {name: "old"}
    assert stale_part(BEFORE, {"0": stale, "1": stale}, CHANGED) == f"it kept its old {name}"
    assert stale_part(BEFORE, {"0": stale, "1": rank("new")}, CHANGED) is None


def test_a_tensor_that_the_trainer_has_fused_too_is_known_by_its_own_name():
    name = "layers.3.self_attn.qkv_proj.weight"
    stale = rank("new") | {name: "old"}
    assert stale_part(BEFORE, {"0": stale, "1": stale}, {name}) == f"it kept its old {name}"


def test_a_rank_is_stale_only_if_it_must_hold_a_part_of_the_change():
    after = {"0": rank("new"), "1": rank("old")}
    assert stale_part(BEFORE, after, CHANGED) == "no tensor changed on its rank 1"
    assert stale_part(BEFORE, after, {"layers.0.mlp.experts.down_proj"}) is None


def test_a_server_with_unknown_names_must_still_change_something():
    before = {"0": rank("old", prefix="language_model.")}
    assert stale_part(before, before, CHANGED) == "none of its tensors changed"
    assert stale_part(before, {"0": rank("new", prefix="language_model.")}, CHANGED) is None


def test_tensors_that_a_server_cannot_hash_accuse_nobody():
    hidden = {"0": rank(EMPTY_TENSOR)}
    assert stale_part(hidden, hidden, CHANGED) is None
    assert stale_part(hidden, hidden, CHANGED | {"norm.weight"}) == "none of its tensors changed"
