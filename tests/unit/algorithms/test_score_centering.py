"""Score centering at one position, with three tokens."""

from types import SimpleNamespace

import pytest
import torch
from pytest import approx

from freewheel.algorithms.objectives import Candidates, ObjectiveInputs, find_objective
from freewheel.algorithms.sequences import Sequences
from freewheel.config.loading import load_recipe
from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.errors import InputError
from freewheel.model.head import TAIL, Supports, token_logprobs

SAMPLER = torch.tensor([0.5, 0.3, 0.2])


def logit_gradient(policy, drawn, **settings):
    """For an advantage of 1."""
    logits = torch.tensor(policy).log().requires_grad_()
    logprobs = logits.log_softmax(0)
    inputs = ObjectiveInputs(
        logprobs[[drawn]],
        SAMPLER.log()[[drawn]],
        torch.ones(1),
        Sequences.of([1], torch.device("cpu")),
        Candidates(torch.zeros(3, dtype=torch.int64), logprobs, SAMPLER.log()),
    )
    settings = AlgorithmSettings(objective="score-centering", **settings)
    objective, _ = find_objective("score-centering")(inputs, settings)
    return torch.autograd.grad(objective, logits)[0]


def test_the_gradient_by_hand():
    assert logit_gradient([0.4, 0.4, 0.2], 0).tolist() == approx([0.5, -0.3, -0.2], abs=1e-6)
    # The weights are (0.2, 2, 1), so the expected score is (0.1, 0.6, 0.2) - 0.9 * policy.
    truncated = logit_gradient([0.1, 0.7, 0.2], 1, correction="truncate")
    assert truncated.tolist() == approx([-0.2 - 0.01, 0.6 + 0.03, -0.4 - 0.02], abs=1e-6)


def test_the_gradient_by_hand_when_only_the_likeliest_token_is_listed():
    logits = torch.tensor([[0.4, 0.4, 0.2]]).log().requires_grad_()
    no_head = SimpleNamespace(
        head=torch.clone, finish_logits=torch.clone, vocabulary_size=3, is_compiled=False
    )
    first = torch.tensor([0])
    supports = Supports(torch.tensor([0, TAIL]), torch.tensor([0, 0]))
    logprobs_A, _, logprobs_S = token_logprobs(no_head, logits, first, first, 1.0, supports)
    assert logprobs_A.exp().item() == approx(0.4)
    candidates = Candidates(supports.actions_S, logprobs_S, torch.tensor([0.5, 0.5]).log())
    sequences = Sequences.of([1], torch.device("cpu"))
    inputs = ObjectiveInputs(logprobs_A, SAMPLER.log()[first], torch.ones(1), sequences, candidates)
    objective, _ = find_objective("score-centering")(inputs, AlgorithmSettings(objective="score-centering"))
    assert torch.autograd.grad(objective, logits)[0][0].tolist() == approx([0.5, -1 / 3, -1 / 6], abs=1e-6)


@pytest.mark.parametrize(
    ("overrides", "count"),
    [
        ("", 0),
        ("algorithm.objective=score-centering", 128),
        ("algorithm.objective=score-centering algorithm.candidates=5", 5),
        ("algorithm.objective=score-centering rollout.top_p=0.9", 0),
        ("algorithm.teacher=a/b algorithm.distill_loss=top-k", 16),
    ],
)
def test_an_engine_lists_candidates_only_if_the_loss_needs_them_and_it_draws_from_all(overrides, count):
    assert load_recipe("vault-grpo", overrides.split()).candidates == count


@pytest.mark.parametrize("correction", ["none", "truncate", "mask"])
def test_a_constant_advantage_has_no_gradient_in_expectation(correction):
    gradients = torch.stack(
        [logit_gradient([0.1, 0.7, 0.2], drawn, correction=correction) for drawn in range(3)]
    )
    assert gradients.abs().max() > 0.1
    assert (SAMPLER @ gradients).tolist() == approx([0, 0, 0], abs=1e-6)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("rollout.top_p=0.9 algorithm.candidates=8", "algorithm.candidates would have no effect"),
        ("rollout.top_k=8 engine.kind=vllm", "only the embedded engine"),
        ("rollout.top_k=8 algorithm.correction=m2po", "takes only the corrections"),
        ("rollout.top_k=8 algorithm.correction=mask algorithm.correction_level=sequence", "takes only"),
    ],
)
def test_what_would_leave_the_score_uncentred_is_refused(overrides, reason):
    with pytest.raises(InputError, match=reason):
        load_recipe("vault-grpo", ["algorithm.objective=score-centering", *overrides.split()])
