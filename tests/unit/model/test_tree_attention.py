import random

import numpy as np
import pytest
import torch

from freewheel.model.attention import tiled
from freewheel.model.attention.layout import Layout
from freewheel.model.attention.options import AttentionOptions
from freewheel.model.attention.tree import Segment, Tree, Window

from support.models import (
    plain_attention,
    random_segments,
)


@pytest.mark.parametrize("seed", range(24))
def test_tiles_give_plain_attention_and_its_gradients_on_any_tree(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(tiled, "TILE_QUERIES", chance.choice([4, 32, 256]))
    monkeypatch.setattr(tiled, "CALL_COST", chance.choice([0, 8192]))
    monkeypatch.setattr(tiled, "KEPT_KEYS_PER_QUERY", chance.choice([0, 1000]))
    monkeypatch.setattr(tiled, "KEPT_MASK_ENTRIES", chance.choice([0, 2**24]))
    segments, rows = random_segments(chance, 40)
    torch.manual_seed(seed)
    query = torch.randn(sum(segment.queries for segment in segments), 4, 8, requires_grad=True)
    key = torch.randn(rows, 2, 8, requires_grad=True)
    value = torch.randn(rows, 2, 6, requires_grad=True)
    sinks = chance.choice([None, torch.randn(4, requires_grad=True)])
    window = chance.choice([None, Window(7), Window(7, is_chunked=True)])
    options = AttentionOptions(0.4, window, chance.choice([None, 1.5]), sinks)
    inputs = [tensor for tensor in (query, key, value, sinks) if tensor is not None]
    found = Layout(segments).attend(query, key, value, options)
    expected = plain_attention(segments, query, key, value, options)
    direction = torch.randn_like(found)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(found, inputs, direction), torch.autograd.grad(expected, inputs, direction)
    )


def test_a_shared_key_is_listed_once():
    tree = Tree([Segment(4, np.array([0, 1, 2, 3])), Segment(1, np.array([0, 1, 4]))])
    assert tree.table_rows_K.tolist() == [0, 1, 2, 3, 4]
    assert (tree.first_K.tolist(), tree.end_K.tolist()) == ([0, 0, 0, 0, 4], [5, 5, 4, 4, 5])
