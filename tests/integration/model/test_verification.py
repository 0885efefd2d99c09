"""The check on loading, against faults that are planted in the packed path."""

from dataclasses import replace

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from freewheel.model import verification
from freewheel.model.attention.layout import Layout
from freewheel.model.attention.tree import Segment
from freewheel.model.policy import Policy
from freewheel.model.recurrent.runs import Runs

from support.families import FAMILIES, MIXTURES, save_family
from support.models import CPU, save_model


def reason_for_plain_path(folder, dtype=torch.float32):
    plain = Policy(folder, CPU, dtype).plain
    return plain and plain.reason


@pytest.mark.parametrize(
    ("kind", "key"), [("gemma3_text", "sliding_window"), ("llama4_text", "attention_chunk_size")]
)
def test_it_sees_that_a_window_of_any_size_is_ignored(tmp_path, monkeypatch, kind, key):
    attend = Layout.attend

    def attend_everywhere(layout, query, key, value, options):
        return attend(layout, query, key, value, replace(options, window=None))

    monkeypatch.setattr(Layout, "attend", attend_everywhere)
    folder = save_family(tmp_path, kind, **{key: 100_000})
    assert reason_for_plain_path(folder) == "its logits change when sequences are packed"


@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2", "granitemoehybrid"])
def test_it_sees_a_state_that_runs_on_across_a_branch(tmp_path, monkeypatch, kind):
    def as_one_sequence(segments):
        count = sum(segment.queries for segment in segments)
        return Runs([Segment(count, torch.arange(count).numpy())])

    monkeypatch.setattr(verification, "Runs", as_one_sequence)
    assert reason_for_plain_path(save_family(tmp_path, kind)) == "its logits change when sequences are packed"


def test_in_bf16_it_sees_a_leak_that_is_no_larger_than_rounding(tmp_path, monkeypatch):
    forward = LlamaMLP.forward

    def forward_with_last_row(mlp, hidden):
        return forward(mlp, hidden + 0.05 * torch.nn.functional.pad(hidden, (0, 0, 1, -1)))

    monkeypatch.setattr(LlamaMLP, "forward", forward_with_last_row)
    folder = save_model(tmp_path, "llama")
    assert reason_for_plain_path(folder, torch.bfloat16) == "one packed sequence affects the next"


@pytest.mark.long
@pytest.mark.parametrize(("kind", "settings"), [*FAMILIES.items(), *MIXTURES.items()])
def test_rounding_in_bf16_sends_no_family_to_the_plain_path(tmp_path, kind, settings):
    assert reason_for_plain_path(save_model(tmp_path, kind, **settings), torch.bfloat16) is None
