"""A teacher's scores and the gradient that they give, against plain models."""

from array import array
from itertools import chain

import pytest
import torch
from pytest import approx

from freewheel.model.head import TAIL
from freewheel.model.policy import Policy
from freewheel.store.blobs import pack_traces, unpack_traces
from freewheel.workers.services.teacher import score_traces
from freewheel.workers.specs import TeacherSpec

from support.models import CPU, branching_traces, make_record, make_trainer, plain_model, step_with_gradients
from support.training import GROUPS, REWARDS, assert_same_gradients, nearly_on_policy, planned_step

TEMPERATURE = 0.8
TOP_K = 4
UNTAUGHT = 4
"""The index of an episode that has no teacher."""


@pytest.fixture(scope="module")
def teacher(model_folders):
    return Policy(model_folders["llama"], CPU, torch.float32)


def distributions(model, trace):
    """A row for each action."""
    acted = torch.tensor(list(trace.action_mask[1:]), dtype=torch.bool)
    return (model(torch.tensor([list(trace.tokens)])).logits[0, :-1][acted] / TEMPERATURE).log_softmax(-1)


def actions_of(trace):
    return torch.tensor(list(trace.tokens))[torch.tensor(list(trace.action_mask), dtype=torch.bool), None]


def add_supports(trace, has_tail):
    """With a tail, the action is in it half of the time."""
    for action in actions_of(trace)[:, 0].tolist():
        first = action + action % 2 if has_tail else action
        trace.support_sizes.append(TOP_K + has_tail)
        trace.supports.extend((first + 7 * offset) % 259 for offset in range(TOP_K))
        trace.supports.extend([TAIL] * has_tail)


def with_tail(logprobs):
    return torch.cat([logprobs, (1 - logprobs.exp().sum(1, keepdim=True)).log()], 1)


def test_a_prefix_that_traces_share_is_scored_once(teacher):
    traces = list(chain.from_iterable(branching_traces()))
    computed = []
    hook = teacher.body.register_forward_hook(lambda _, __, out: computed.append(out[0].shape[1]))
    score_traces(teacher, torch.float32, traces, TeacherSpec(1.0, False, 4096), lambda: None)
    hook.remove()
    prefixes = {tuple(trace.tokens[:end]) for trace in traces for end in range(1, len(trace))}
    assert computed == [len(prefixes)]


@pytest.mark.parametrize(
    ("name", "loss", "recorded", "budget"),
    [
        ("distill", "sampled", None, 4096),
        ("dr-grpo", "sampled", None, 30),
        ("distill", "sampled", "top_k", 30),
        ("distill", "top-k", "top_k", 30),
        ("dr-grpo", "forward-top-k", "top_k", 4096),
        ("dr-grpo", "top-k", "candidates", 4096),
        ("distill", "forward-top-k", "candidates", 4096),
    ],
)
def test_the_gradient_equals_a_plain_reference(model, teacher, name, loss, recorded, budget):
    episodes = branching_traces()
    student = nearly_on_policy(model, episodes, TEMPERATURE)
    traces = list(chain.from_iterable(episodes))
    for trace in traces if recorded else ():
        add_supports(trace, has_tail=recorded == "candidates")
    taught = [trace for index, trace in enumerate(traces) if index != UNTAUGHT]
    spec = TeacherSpec(TEMPERATURE, loss != "sampled", budget)
    for trace, scores in zip(taught, score_traces(teacher, torch.float32, taught, spec, int), strict=True):
        trace.teacher_logprobs = array("f", scores.logprobs)
        trace.teacher_support_logprobs = array("f", scores.support_logprobs)

    plain_teacher = plain_model(teacher.folder).requires_grad_(False)
    total = 0
    gaps = []
    for index, trace in enumerate(traces):
        weight = 0 if index == UNTAUGHT else 0.5
        pi, of_teacher = distributions(student, trace), distributions(plain_teacher, trace)
        logprobs = pi.gather(1, actions_of(trace))[:, 0]
        gap = of_teacher.gather(1, actions_of(trace))[:, 0] - logprobs.detach()
        gaps += gap.tolist() if weight else []
        if recorded:
            supports = torch.tensor([token for token in trace.supports if token != TAIL]).view(-1, TOP_K)
            pi, of_teacher = pi.gather(1, supports), of_teacher.gather(1, supports)
        if recorded == "top_k":
            logprobs = logprobs - pi.logsumexp(1)
        mean = sum(REWARDS[4 * GROUPS[index] :][:4]) / 4
        advantage = (REWARDS[index] - mean) * (name != "distill") + weight * gap * (loss == "sampled")
        mu = torch.tensor(list(trace.logprobs))[torch.tensor(list(trace.action_mask), dtype=torch.bool)]
        ratio = (logprobs - mu).exp()
        total += torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).sum()
        if loss == "top-k" and recorded == "candidates":
            pi, of_teacher = with_tail(pi), with_tail(of_teacher)
        if loss == "top-k":
            total += weight * ((pi.softmax(1) * (of_teacher - pi)).detach() * pi).sum()
        if loss == "forward-top-k":
            tails = (1 - of_teacher.exp().sum(1)) * (1 - pi.exp().sum(1)).log()
            total += weight * ((of_teacher.exp() * pi).sum() + tails.sum())
    (-total / sum(trace.action_tokens for trace in traces)).backward()

    settings = {"name": name, "distill_loss": loss, "distill_weight": 0.5, "normalizer": "token"}
    stored = [unpack_traces(pack_traces(episode)) for episode in episodes]
    record = make_record(stored, REWARDS, GROUPS, budget, TEMPERATURE)
    result, gradients = step_with_gradients(make_trainer(model, settings), record, stored)
    assert result.metrics["teacher_kl"] == approx(-sum(gaps) / len(gaps), abs=1e-4)
    expected = max(parameter.grad.abs().max() for parameter in student.parameters())
    assert_same_gradients(gradients, student, atol=1e-4 * float(expected))


@pytest.mark.parametrize(("name", "expected"), [("distill", {1}), ("grpo", {1, 4, 5, 6, 7})])
def test_an_episode_is_trained_on_if_it_has_scores_or_an_advantage(name, expected):
    traces = branching_traces()
    traces[1][0].teacher_logprobs = array("f", [-1.0] * traces[1][0].action_tokens)
    rewards = [0.0] * 7 + [1.0]
    record = planned_step(traces, rewards, f"algorithm.name={name}", "algorithm.teacher=start")
    assert {episode for micro_batch in record.updates[0] for episode, _ in micro_batch} == expected
