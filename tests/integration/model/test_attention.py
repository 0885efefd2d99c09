"""Windows, chunks, sinks, soft caps and layers with a state, against transformers' eager attention."""

import json

import pytest
import torch

from freewheel.model.attention.tree import Window
from freewheel.model.folder import find_model
from freewheel.model.policy import Policy

from support.families import FAMILIES, save_family
from support.models import (
    CPU,
    Bench,
    action_logprobs,
    assert_packed_gradients_are_plain,
    make_trainer,
    plain_model,
    random_tokens,
    save_model,
    trace_of,
    worst_gap,
)

SHARED = random_tokens(30, 0)
PROMPTS = [SHARED + random_tokens(count, count) for count in (1, 5, 5, 40)] + [random_tokens(1, 9)]


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_engine_and_the_trainer_match_eager_attention(tmp_path, kind):
    folder = find_model(str(save_family(tmp_path, kind)))
    bench = Bench(folder, prefill_tokens=32)
    assert not bench.policy.plain
    completions = bench.generate(PROMPTS, 15)
    assert worst_gap(plain_model(folder), PROMPTS, completions) < 1e-4
    assert_packed_gradients_are_plain(folder, budget=16, tolerance=1e-4)


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - set(drop)}))
    return find_model(str(folder))


@pytest.mark.parametrize(
    ("kind", "key", "expected"),
    [
        ("mistral", "sliding_window", {0: Window(4096), 1: Window(4096)}),
        ("gemma3_text", "sliding_window", {0: Window(4096), 1: None}),
        ("llama4_text", "attention_chunk_size", {0: Window(8192, is_chunked=True), 1: None}),
    ],
)
def test_a_window_that_the_config_leaves_to_its_default_counts(tmp_path, kind, key, expected):
    folder = edit_config(save_family(tmp_path, kind), drop=[key])
    assert Policy(folder, CPU, torch.float32).windows == expected


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "key", "size"),
    [
        ("mistral", "sliding_window", 4096),
        ("gemma3_text", "sliding_window", 4096),
        ("llama4_text", "attention_chunk_size", 8192),
    ],
)
def test_a_sequence_longer_than_a_default_window_matches_transformers(tmp_path, kind, key, size):
    shape = {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 2 * size}
    folder = edit_config(save_family(tmp_path, kind, **shape), drop=[key])
    trace = trace_of(random_tokens(size + 300, 0), random_tokens(20, 1))
    with torch.no_grad():
        expected = action_logprobs(plain_model(folder), trace)
    assert make_trainer(folder).score(trace, 1.0) == pytest.approx(expected.tolist(), abs=1e-3)


def test_keys_that_no_layer_uses_change_nothing(tmp_path):
    unused = {"sliding_window": 4, "attention_chunk_size": 4, "mamba_d_state": 128, "alibi": True}
    folder = edit_config(save_model(tmp_path, "llama"), **unused)
    assert Policy(folder, CPU, torch.float32).windows == {0: None, 1: None}


def test_a_hybrid_class_whose_layers_all_attend_trains(tmp_path):
    settings = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "position_embedding_type": "rope"}
    folder = find_model(str(save_model(tmp_path, "granitemoehybrid", **settings, logits_scaling=4.0)))
    assert_packed_gradients_are_plain(folder, budget=4096, tolerance=1e-4)
