"""The Triton kernels, against plain attention in fp32."""

import random

import pytest
import torch

from freewheel.model.attention.layout import Layout
from freewheel.model.attention.options import AttentionOptions
from freewheel.model.attention.tree import Segment, Window

from support.models import assert_scan_is_plain, plain_attention, random_segments

pytestmark = pytest.mark.gpu
CASES = {
    "plain": (32, 8, 128, 128, {}),
    "odd heads": (9, 3, 64, 64, {}),
    "window and sinks": (8, 1, 64, 64, {"window": Window(128), "sinks_H": True}),
    "chunks": (2, 2, 24, 24, {"window": Window(200, is_chunked=True)}),
    "soft cap": (4, 2, 256, 256, {"window": Window(300), "softcap": 2.0}),
    "wide": (4, 1, 512, 512, {}),
    "narrow values": (4, 4, 192, 128, {}),
}


def inputs(case, queries, rows):
    heads, key_heads, key_size, value_size, options = CASES[case]
    shapes = [(queries, heads, key_size), (rows, key_heads, key_size), (rows, key_heads, value_size)]
    tensors = [torch.randn(shape, device="cuda").bfloat16().requires_grad_() for shape in shapes]
    if "sinks_H" in options:
        tensors.append((3 + torch.randn(heads, device="cuda")).requires_grad_())
        options = options | {"sinks_H": tensors[-1]}
    return tensors, AttentionOptions(key_size**-0.5, **options)


def assert_close(found, expected):
    assert (found.float() - expected.float()).norm() < 0.01 * expected.float().norm()


@pytest.mark.parametrize("case", CASES)
def test_tree_attention_and_its_gradients_are_plain_and_repeat_to_the_bit(case):
    for seed in range(6):
        torch.manual_seed(seed)
        segments, rows = random_segments(random.Random(seed), 700)
        # Sorted, as callers give them. Else a key is gathered again, and its gradients add up in any order.
        segments.sort(key=lambda segment: segment.path.tobytes())
        tensors, options = inputs(case, sum(segment.queries for segment in segments), rows)
        expected = plain_attention(segments, *tensors[:3], options)
        direction = torch.randn_like(expected).bfloat16()
        runs = []
        for _ in range(2):
            found = Layout(segments).attend(*tensors[:3], options)
            assert "_Function" in found.grad_fn.name()
            runs.append([found, *torch.autograd.grad(found, tensors, direction)])
        assert [*map(torch.equal, *runs)] == [True] * len(runs[0])
        wanted = [expected, *torch.autograd.grad(expected, tensors, direction.float())]
        for ours, theirs in zip(runs[0], wanted, strict=True):
            assert_close(ours, theirs)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("lengths", [[1, 3000, 65, 200, 201], [7, 130] * 150], ids=["split", "whole"])
@torch.no_grad()
def test_the_decoding_kernel_matches_plain_attention(case, lengths):
    from freewheel.engines.embedded.paged_attention import paged_attention

    torch.manual_seed(0)
    (query, keys, values, *_), options = inputs(case, len(lengths), 4000)
    keys[0] = values[0] = torch.nan  # as an unwritten slot may be
    paths = torch.randint(1, 4000, (sum(lengths),), dtype=torch.int32)
    starts = torch.tensor([0, *lengths], device="cuda").cumsum(0)
    found = paged_attention(query, keys, values, options, paths.cuda(), starts)
    segments = [Segment(1, path.numpy()) for path in paths.split(lengths)]
    expected = plain_attention(segments, query, keys, values, options)
    torch.testing.assert_close(found.float(), expected, atol=0.02, rtol=0.01)


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("has_delta_rule", [True, False], ids=["delta rule", "mamba2"])
def test_the_fused_scan_is_the_token_by_token_one(has_delta_rule, backward):
    pytest.importorskip("fla", reason="it needs the extra `fla`")
    from freewheel.model.recurrent.fused_scan import FusedScan

    for seed in range(4):
        assert_scan_is_plain(
            FusedScan, seed, has_delta_rule, torch.device("cuda"), 0.02, torch.bfloat16, 64, backward
        )
