"""The Triton kernels' logic, in fp32 in Triton's interpreter. `make test-kernels` runs these with no GPU."""

import os
import random

import pytest
import torch

from freewheel.engines.embedded.state_cache import SPARE_ROW
from freewheel.model.attention.options import AttentionOptions
from freewheel.model.attention.tree import Tree, Window

from support.families import save_family
from support.models import CPU, Bench, plain_attention, plain_model, random_segments, random_tokens, worst_gap

pytestmark = pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason="`make test-kernels` runs it")


@pytest.fixture(autouse=True)
def loop_bounds(monkeypatch):
    """The interpreter keeps a scalar in an array of one, which newer numpy won't turn into an integer."""
    from triton.runtime import interpreter

    original = interpreter._patch_lang_tensor

    def patch(tensor, *arguments):
        original(tensor, *arguments)
        tensor.__index__ = lambda self: self.handle.data.item()

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch)


@pytest.mark.parametrize("seed", range(6))
def test_tree_attention_and_its_gradients_are_plain(seed):
    from freewheel.model.attention.blocked import BlockedAttention

    segments, rows = random_segments(random.Random(seed), 110)
    torch.manual_seed(seed)
    shapes = [(sum(segment.queries for segment in segments), 2, 24), (rows, 1, 24), (rows, 1, 16), (2,)]
    tensors = [torch.randn(shape, requires_grad=True) for shape in shapes[: 3 + seed % 2]]
    window = [None, Window(70), Window(70, is_chunked=True)][seed % 3]
    options = AttentionOptions(0.3, window, [None, 1.5][seed // 3], *tensors[3:])
    found = BlockedAttention(Tree(segments), window, CPU)(*tensors[:3], options)
    expected = plain_attention(segments, *tensors[:3], options)
    direction = torch.randn_like(found)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(found, tensors, direction), torch.autograd.grad(expected, tensors, direction)
    )


@pytest.mark.parametrize("kind", ["gpt_oss", "gemma2", "qwen3_5_text", "granitemoehybrid"])
def test_the_decoding_kernels_give_plain_transformers_logprobs(tmp_path, kind, monkeypatch):
    from freewheel.engines.embedded.graph_decoder import GraphDecoder

    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(GraphDecoder, "_capture", lambda self, run: run())  # a capture runs the step again
    folder = save_family(tmp_path, kind)
    decoder = GraphDecoder(CPU, 400, SPARE_ROW)
    bench = Bench(folder, capacity=400, guess_tokens=0)
    prompts = [random_tokens(14, 0)] * 2 + [[5, 6, 7]]
    bench.engine._cache._graphs = decoder
    assert worst_gap(plain_model(folder), prompts, bench.generate(prompts, 3)) < 1e-4
    assert decoder.capture_seconds > 0
