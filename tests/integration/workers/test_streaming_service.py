"""The engine of `freewheel serve`, driven by hand."""

import asyncio

import pytest
import torch
from peft import PeftModel

from freewheel.config.sections.model import LoraSettings
from freewheel.config.sections.workers import EngineSettings
from freewheel.engines.protocol import Request
from freewheel.model.policy import Policy
from freewheel.workers.placement import WorkerPlacement
from freewheel.workers.services.streaming import StreamingEngineService
from freewheel.workers.specs import EngineSpec

from support.models import CPU, plain_model, random_tokens

PROMPT = random_tokens(9, seed=0)
LORA = LoraSettings(rank=4)


def steps_of(folder, requests, lora=None, **settings):
    """What each step reported, as the new tokens of each request."""
    steps = []
    place = WorkerPlacement("cpu", "float32", threads=1, memory_share=0.001)
    spec = EngineSpec(EngineSettings(**settings), 256, seed=0, lora=lora)
    service = StreamingEngineService(folder, place, spec, steps.append)
    for request_id, request in enumerate(requests):
        asyncio.run(service.stream(request_id, request))
    while service.busy:
        service.work()
    return [{update.request_id: update.tokens for update in step} for step in steps]


def joined(steps, request_id=0):
    return [token for step in steps for token in step.get(request_id, ())]


def greedy(model):
    tokens = model.generate(torch.tensor([PROMPT]), max_new_tokens=8, do_sample=False, eos_token_id=None)
    return tokens[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize("is_merged", [False, True])
def test_adapters_are_applied_once(model, tmp_path, is_merged):
    torch.manual_seed(0)
    policy = Policy(model, CPU, torch.float32, LORA)
    for parameter in policy.trainable.values():
        parameter.data.normal_(std=0.05)
    folder = tmp_path / "adapters"
    policy.save(folder)
    expected = greedy(PeftModel.from_pretrained(plain_model(model), folder).get_base_model())
    assert expected != greedy(plain_model(model))
    if is_merged:
        Policy(folder, CPU, torch.float32).save(tmp_path / "merged")
        folder = tmp_path / "merged"
    assert joined(steps_of(folder, [Request(PROMPT, 8, 0.0, frozenset())], LORA)) == expected


@pytest.mark.parametrize("top_k", [None, 3])
def test_each_step_reports_the_whole_batch_and_a_seed_holds_with_any_neighbours_or_drafts(model, top_k):
    def request(seed):
        return Request(4 * PROMPT[:3], 40, 0.2, frozenset(), top_k=top_k, seed=seed)

    alone = steps_of(model, [request(7)], guess_tokens=0)
    assert [len(step[0]) for step in alone] == 40 * [1]
    together = steps_of(model, [request(None), request(7), request(8), request(7)])
    assert together[0].keys() == {0, 1, 2, 3}
    assert joined(together, 1) == joined(together, 3) == joined(alone) != joined(together, 2)


def test_seeded_draws_follow_the_models_distribution(model):
    count = 1000
    requests = [Request(PROMPT, 1, 0.5, frozenset(), seed=seed) for seed in range(count)]
    drawn = [tokens[0] for step in steps_of(model, requests) for tokens in step.values()]
    expected = (plain_model(model)(torch.tensor([PROMPT])).logits[0, -1].detach() / 0.5).softmax(-1)
    shares = torch.bincount(torch.tensor(drawn), minlength=len(expected)) / count
    # The 1% level of the Kolmogorov-Smirnov test.
    assert (shares - expected).cumsum(0).abs().max() < 1.63 / count**0.5
