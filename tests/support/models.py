"""Small real models, and the plain, slow ways to run them that the fast paths are compared with."""

import itertools
import random

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.config.sections.workers import EngineSettings, TrainerSettings
from freewheel.engines.embedded.engine import EmbeddedEngine
from freewheel.engines.protocol import Request
from freewheel.model.attention.tree import Segment
from freewheel.model.policy import Policy
from freewheel.model.recurrent.interface import ScanInputs
from freewheel.model.recurrent.runs import Runs
from freewheel.model.tiny_tokenizer import save_tiny_tokenizer
from freewheel.records import StepRecord, Trace
from freewheel.trainer.algorithm_inputs import AlgorithmInputs
from freewheel.trainer.plan import cut_micro_batches
from freewheel.trainer.trainer import Trainer

VOCABULARY = 259
CPU = torch.device("cpu")
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 8192,
    "initializer_range": 0.15,  # large, so that a wrong attention pattern changes the output
    "bos_token_id": 0,
    "pad_token_id": 0,
    "eos_token_id": 2,
}


def save_model(folder, kind, seed=0, **settings):
    return save_config(folder, AutoConfig.for_model(kind, **SHAPE | settings), seed)


def class_for(config):
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def save_config(folder, config, seed=0):
    folder.mkdir(exist_ok=True)
    torch.manual_seed(seed)
    model = class_for(config).from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start at zero, where leaving one out would not show
            parameter.data.normal_(std=0.1)
        if name.endswith("A_log"):  # a slow decay, so that a wrong state still shows many tokens on
            parameter.data.uniform_(-4, 0)
    model.save_pretrained(folder)
    save_tiny_tokenizer(folder)
    return folder


def curt_model(folder):
    """A `[model]` section for a random model with many stop tokens, so that its turns end by themselves."""
    return {"name": str(save_model(folder / "model", "qwen3", eos_token_id=[2, *range(100, 130)]))}


def plain_model(folder, device=CPU):
    auto_class = class_for(AutoConfig.from_pretrained(folder))
    return auto_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").to(device)


def plain_logprobs(model, tokens, temperature=1.0):
    """The log-probability of every token but the first."""
    ids = torch.tensor(list(tokens), device=model.device)
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1] / temperature
    return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def action_logprobs(model, trace, temperature=1.0):
    acted = torch.tensor(list(trace.action_mask[1:]), dtype=torch.bool, device=model.device)
    return plain_logprobs(model, trace.tokens, temperature)[acted]


def random_tokens(count, seed):
    return random.Random(seed).choices(range(3, VOCABULARY), k=count)


def trace_of(*pieces, logprob=-5.0, version=0):
    """Pieces alternate between context and a sampled turn."""
    trace = Trace()
    for index, piece in enumerate(pieces):
        if index % 2:
            trace.add_turn(piece, [logprob] * len(piece), [version] * len(piece))
        else:
            trace.add_context(piece)
    return trace


def branching_traces():
    """Shared prompts, a shared first turn, a duplicate, a prefix of another, and an unrelated one."""
    system = random_tokens(20, 0)
    first = random_tokens(6, 1)
    second = random_tokens(5, 2)
    turn = random_tokens(7, 3)
    result = random_tokens(9, 4)
    return [
        [trace_of(system + first, turn, result, random_tokens(4, 5))],
        [trace_of(system + first, turn, result, random_tokens(8, 6))],
        [trace_of(system + first, turn, result, random_tokens(4, 5))],
        [trace_of(system + first, turn)],
        [trace_of(system + second, [*turn[:3], 9, 8])],
        [trace_of(system + second, [*turn[:3], 7, 8])],
        [trace_of(system + second, [4])],
        [trace_of(random_tokens(3, 7), random_tokens(11, 8))],
    ]


def random_trees(seed, count=14):
    """Each episode leaves an earlier one somewhere: in its context, in a turn, at its end or at once."""
    chance = random.Random(seed)
    traces = []
    for _ in range(count):
        tokens = list(chance.choice(traces)[0].tokens) if traces else []
        tokens = tokens[: chance.choice([len(tokens), chance.randint(0, len(tokens))])]
        tokens += chance.choices(range(3, VOCABULARY), k=chance.choice([0, 1, 4, 25]))
        tokens += [5] * (4 - len(tokens))
        first, second, third = sorted(chance.sample(range(1, len(tokens)), 3))
        traces.append([trace_of(tokens[:first], tokens[first:second], tokens[second:third], tokens[third:])])
    return traces


def random_segments(chance, longest):
    """Segments over a table whose rows are in no order, and the number of its rows."""
    segments = []
    rows = 0
    for _ in range(chance.randint(1, 7)):
        path = chance.choice(segments).path if segments else np.arange(0)
        path = path[: chance.randint(0, len(path))]
        added = chance.randint(1, longest)
        segments.append(
            Segment(chance.choice([added, chance.randint(1, added)]), np.r_[path, rows : rows + added])
        )
        rows += added
    places = np.array(chance.sample(range(rows), rows))
    return [Segment(segment.queries, places[segment.path]) for segment in segments], rows


def plain_attention(segments, queries, keys, values, options):
    """One sequence at a time, in fp32."""
    outputs = []
    for segment, query in zip(
        segments, queries.split([segment.queries for segment in segments]), strict=True
    ):
        key, value = (
            table[segment.path].float().repeat_interleave(query.shape[1] // table.shape[1], 1)
            for table in (keys, values)
        )
        scores = torch.einsum("qhd,khd->hqk", query.float(), key) * options.scale
        if options.softcap:
            scores = options.softcap * torch.tanh(scores / options.softcap)
        seen = torch.arange(len(key), device=key.device)
        seeing = seen[-len(query) :, None]
        hidden = seen > seeing
        if options.window and options.window.is_chunked:
            hidden |= seen // options.window.size != seeing // options.window.size
        elif options.window:
            hidden |= seeing - seen >= options.window.size
        weights = scores.masked_fill(hidden, -torch.inf).exp()
        sink = 0 if options.sinks_H is None else options.sinks_H.float().exp()[:, None, None]
        outputs.append(torch.einsum("hqk,khd->qhd", weights / (weights.sum(-1, keepdim=True) + sink), value))
    return torch.cat(outputs)


def assert_scan_is_plain(
    scan, seed, has_delta_rule, device, tolerance, dtype=torch.float32, size=8, backward=True
):
    """Against the recurrence itself, a token at a time, on a tree that starts from several states."""
    segments, _ = random_segments(random.Random(seed), 90)
    runs = Runs(segments)
    count = sum(segment.queries for segment in segments)
    torch.manual_seed(seed)
    query, key, value = torch.randn(3, count, 2, size, device=device)
    log_decay = -0.1 * torch.rand(count, 2, device=device)
    beta = torch.rand(count, 2, device=device)
    tensors = [query.to(dtype), (key / key.norm(dim=-1, keepdim=True)).to(dtype), value.to(dtype), log_decay]
    tensors = [tensor.requires_grad_() for tensor in tensors + [beta] * has_delta_rule]
    initial = torch.randn(len(runs.sources), 2, size, size, device=device, requires_grad=True)
    found = scan(runs, device)(ScanInputs(*tensors), initial)

    query, key, value = (tensor.float() for tensor in tensors[:3])
    outputs = {}
    finals = []
    for run in runs.runs:
        state = finals[run.parent] if run.depth else initial[run.parent]
        for row in run.rows:
            state = state * log_decay[row].exp()[:, None, None]
            update = value[row]
            if has_delta_rule:
                update = beta[row][:, None] * (update - torch.einsum("hk,hkv->hv", key[row], state))
            state = state + torch.einsum("hk,hv->hkv", key[row], update)
            outputs[row] = torch.einsum("hk,hkv->hv", query[row], state)
        finals.append(state)
    expected = torch.stack([outputs[row] for row in range(count)]), torch.stack(finals)
    directions = [torch.randn_like(tensor) for tensor in expected]
    if backward:
        found = [*found, *torch.autograd.grad(found, [*tensors, initial], directions)]
        expected = [*expected, *torch.autograd.grad(expected, [*tensors, initial], directions)]
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).float().norm() <= tolerance * theirs.float().norm()


def rounding_error(folder, traces, device):
    """The worst relative error of a parameter's gradient when plain transformers computes in bf16."""
    models = [plain_model(folder, device) for _ in range(2)]
    for model, is_rounded in zip(models, (False, True), strict=True):
        with torch.autocast(device.type, torch.bfloat16, is_rounded):
            logprobs = [action_logprobs(model, episode[0]).float() for episode in traces]
        (-torch.cat(logprobs).mean()).backward()
    pairs = zip(*(model.parameters() for model in models), strict=True)
    return max(float((b.grad - a.grad).norm() / a.grad.norm()) for a, b in pairs if a.grad is not None)


def assert_packed_gradients_are_plain(
    folder, budget, tolerance, traces=None, device=CPU, dtype=torch.float32, **settings
):
    traces = traces or branching_traces()
    plain = plain_model(folder, device)
    (-torch.cat([action_logprobs(plain, episode[0]) for episode in traces]).mean()).backward()
    trainer = make_trainer(folder, None, device, dtype, micro_batch_tokens=budget, **settings)
    record = make_record(traces, [0.0] * len(traces), budget=budget)
    _, gradients = step_with_gradients(trainer, record, traces)
    expected = {
        name: parameter.grad for name, parameter in plain.named_parameters() if parameter.grad is not None
    }
    assert gradients.keys() == expected.keys()
    for name, gradient in expected.items():
        assert gradients[name].dtype == torch.float32
        assert (gradients[name] - gradient).norm() <= tolerance * gradient.norm(), name


def make_trainer(folder, algorithm=None, device=CPU, dtype=torch.float32, **settings):
    algorithm = AlgorithmSettings(**algorithm) if algorithm is not None else None
    algorithm_inputs = algorithm and AlgorithmInputs.gather(algorithm, is_resumed=False)
    return Trainer(
        Policy(folder, device, torch.float32), TrainerSettings(**settings), algorithm, dtype, algorithm_inputs
    )


def count_turns(episode):
    return sum(len(trace.turn_ends) for trace in episode)


def make_record(traces, rewards, groups=None, budget=4096, temperature=1.0, **changes):
    """A number as an episode's reward is put on its last turn."""
    episodes = list(range(len(traces)))
    turns = [count_turns(episode) for episode in traces]
    fields = {
        "step": 1,
        "episodes": episodes,
        "groups": groups or [0] * len(traces),
        "rewards": [
            reward if isinstance(reward, list) else [0.0] * (count - 1) + [reward]
            for reward, count in zip(rewards, turns, strict=True)
        ],
        "updates": [cut_micro_batches(traces, episodes, budget)],
        "minibatches": [episodes],
        "lr_scale": 1.0,
        "lr": 0.0,
        "temperature": temperature,
        "seed": 0,
        "threads": 1,
    }
    fields["observations"] = [
        1000 * group + turn
        for group, count in zip(fields["groups"], turns, strict=True)
        for turn in range(count)
    ]
    return StepRecord(**fields | changes)


def step_with_gradients(trainer, record, traces):
    """The step's result, and the gradients that the optimiser was last given."""
    named = dict(trainer.policy.trainable)
    named |= {"value_head": trainer.critic.weight} if trainer.critic else {}
    gradients = {}
    hooks = [
        parameter.register_post_accumulate_grad_hook(
            lambda parameter, name=name: gradients.update({name: parameter.grad.clone()})
        )
        for name, parameter in named.items()
    ]
    result = trainer.step(record, traces)
    for hook in hooks:
        hook.remove()
    return result, gradients


class Bench:
    """Drives an embedded engine by hand."""

    def __init__(self, folder, capacity=4096, device=CPU, dtype=torch.float32, seed=0, **settings):
        self.policy = Policy(folder, device, dtype)
        self.engine = EmbeddedEngine(self.policy, EngineSettings(**settings), capacity, seed, dtype)
        self.done = {}
        self.computed = []
        self._tickets = itertools.count()
        self.policy.model.get_input_embeddings().register_forward_hook(
            lambda _, inputs, __: self.computed.append(inputs[0].numel())
        )

    def submit(self, prompt, max_tokens, temperature=1.0, stop=()):
        ticket = next(self._tickets)
        request = Request(prompt, max_tokens, temperature, frozenset(stop))
        self.engine.submit(ticket, request, lambda completion: self.done.update({ticket: completion}))
        return ticket

    def drain(self):
        for _ in range(20_000):
            if not self.engine.busy:
                return
            self.engine.step()
        raise AssertionError("the engine makes no progress")

    def generate(self, prompts, max_tokens, temperature=1.0, stop=()):
        tickets = [self.submit(prompt, max_tokens, temperature, stop) for prompt in prompts]
        self.drain()
        return [self.done[ticket] for ticket in tickets]


def worst_gap(model, prompts, completions, temperature=1.0):
    """The largest difference between an engine's log-probabilities and plain transformers'."""
    gaps = []
    for prompt, completion in zip(prompts, completions, strict=True):
        with torch.no_grad():
            expected = plain_logprobs(model, [*prompt, *completion.tokens], temperature)[len(prompt) - 1 :]
        gaps.append(float((expected.cpu() - torch.tensor(completion.logprobs)).abs().max()))
    return max(gaps)
