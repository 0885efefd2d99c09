"""Every family through all that a run does to a model: turns, syncs, a resume and an export."""

from functools import partial

import pytest
import torch
from pytest import approx

import freewheel as fw
from freewheel.chat.transcript import transcribe
from freewheel.config.sections.model import LoraSettings
from freewheel.config.sections.workers import TrainerSettings
from freewheel.engines.protocol import Request
from freewheel.model.folder import WEIGHTS_FILE, find_model
from freewheel.model.policy import Policy
from freewheel.model.stored import map_tensors
from freewheel.records import Trace
from freewheel.trainer.trainer import Trainer
from freewheel.weight_sync.flat_file import FlatFiles

from support.chats import template_source, user
from support.families import FAMILIES, MIXTURES, PLAIN, WINDOW, WRAPPERS, save_family, save_wrapper
from support.models import (
    CPU,
    SHAPE,
    Bench,
    action_logprobs,
    make_record,
    make_trainer,
    plain_logprobs,
    plain_model,
    random_tokens,
    save_model,
)
from support.runs import RunFiles, freewheel, write_recipe
from support.templates import make

SAVERS = {kind: partial(save_wrapper, kind=kind) for kind in WRAPPERS}
for group, table in {"dense": FAMILIES, "moe": MIXTURES, "plain": PLAIN}.items():
    SAVERS |= {f"{kind}-{group}": partial(save_model, kind=kind, **table[kind]) for kind in table}
QUICK = ("qwen3_5_moe", "gpt_oss-moe", "nemotron_h-moe", "jamba-plain")
EVERY_MODEL = [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in SAVERS]
GRPO = {"name": "grpo"}
REWARDS = [1.0, 0.0]


def sample(bench, traces, count, steps=1000):
    """What each trace's next turn has after that many steps of the engine."""
    for ticket, trace in enumerate(traces):
        routes_from = trace.turn_ends[-1] - 1 if trace.turn_ends else 0
        request = Request(trace.tokens, count, 1.0, frozenset(), routes_from=routes_from)
        bench.engine.submit(ticket, request, partial(bench.done.__setitem__, ticket))
    for _ in range(steps):
        if bench.engine.busy:
            bench.engine.step()
    for ticket, trace in enumerate(traces):
        bench.engine.abort(ticket)
        done = bench.done[ticket]
        trace.add_turn(done.tokens, done.logprobs, done.versions, routes=done.routes)


def first_turns(bench, seed):
    traces = [Trace() for _ in REWARDS]
    for trace in traces:
        trace.add_context(random_tokens(2 * WINDOW, seed))
    sample(bench, traces, 3)
    for trace in traces:
        trace.add_context(random_tokens(4, seed + 1))
    return traces


def train_on(trainer, traces, step):
    episodes = [[trace] for trace in traces]
    return trainer.step(make_record(episodes, REWARDS, step=step, lr=0.01), episodes)


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_it_trains_over_turns_syncs_in_mid_turn_resumes_exactly_and_exports(tmp_path, name):
    start = find_model(str(SAVERS[name](tmp_path / "start")))
    trainer = make_trainer(start, GRPO, lr=0.01)
    bench = Bench(start, guess_tokens=0)
    assert bool(trainer.policy.plain) == name.endswith("plain") and "no_routing_replay" not in trainer.notices
    first_batch = first_turns(bench, 0)
    sample(bench, first_batch, 3)
    second_batch = first_turns(bench, 2)
    sample(bench, second_batch, 4, steps=2)

    assert train_on(trainer, first_batch, 1).metrics["mismatch_max"] < 1e-3
    FlatFiles(trainer.policy, torch.float32).write(str(tmp_path / "snapshot"), 1)
    bench.engine.drop_cache()
    FlatFiles(bench.policy, torch.float32).read(str(tmp_path / "snapshot"))
    bench.engine.version = 1
    sample(bench, second_batch, 2)
    trainer.copy_state().write(tmp_path / "saved")
    assert map_tensors(tmp_path / "saved", WEIGHTS_FILE).keys() == map_tensors(start, WEIGHTS_FILE).keys()
    for version, folder in enumerate([start, tmp_path / "saved"]):
        model = plain_model(folder)
        for trace in second_batch:
            assert list(trace.versions[-4:]) == [0, 0, 1, 1]
            positions = [index for index, sampled_by in enumerate(trace.versions) if sampled_by == version]
            expected = plain_logprobs(model, trace.tokens)[[index - 1 for index in positions]]
            assert [trace.logprobs[index] for index in positions] == approx(expected.tolist(), abs=1e-3)

    resumed = make_trainer(start, GRPO, lr=0.01)
    resumed.restore(tmp_path / "saved")
    assert train_on(resumed, second_batch, 2).metrics["grad_norm"] > 0
    train_on(trainer, second_batch, 2)
    assert all(map(torch.equal, resumed.policy.model.parameters(), trainer.policy.model.parameters()))


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_its_adapters_train_and_merge(tmp_path, name):
    start = SAVERS[name](tmp_path / "start")
    policy = Policy(start, CPU, torch.float32, LoraSettings(rank=2))
    trainer = Trainer(policy, TrainerSettings(lr=0.01), None, torch.float32)
    traces = [Trace(), Trace()]
    for seed, trace in enumerate(traces):
        trace.add_context(random_tokens(2 * WINDOW, 0))
        trace.add_turn(random_tokens(4, seed), [0.0] * 4, [0] * 4)
    before = trainer.score(traces[0], 1.0)
    train_on(trainer, traces, 1)
    after = trainer.score(traces[0], 1.0)
    assert after != approx(before, abs=1e-2)
    policy.save(tmp_path / "adapters")
    Policy(tmp_path / "adapters", CPU, torch.float32).save(tmp_path / "merged")
    assert after == approx(action_logprobs(plain_model(tmp_path / "merged"), traces[0]).tolist(), abs=1e-3)


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "template", "markup"),
    [
        ("olmo3", "olmo3_instruct", '<function_calls>go(to="x")</function_calls>'),
        ("lfm2", "lfm2", "<|tool_call_start|>[go(to='x')]<|tool_call_end|>"),
        ("gpt_oss", "gptoss", 'to=functions.go<|channel|>commentary json<|message|>{"to": "x"}<|call|>'),
        ("gemma4_text", "gemma4", '<|tool_call>call:go{to:<|"|>x<|"|>}<tool_call|><|tool_response>'),
    ],
    ids=["olmo3", "lfm2", "gpt_oss", "gemma4"],
)
def test_a_demonstration_teaches_a_family_to_call_in_its_own_format(tmp_path, kind, template, markup):
    renderer = make(template_source(template))
    sizes = {key: 320 for key in SHAPE | FAMILIES[kind] if key.startswith("vocab_size")}
    trainer = make_trainer(save_family(tmp_path / "start", kind, **sizes), lr=0.01)
    call = {"id": "call_0", "type": "function", "function": {"name": "go", "arguments": {"to": "x"}}}
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    episodes = [transcribe(renderer, [user("Go."), turn], (), 1000)]
    for step in range(1, 41):
        trainer.step(make_record(episodes, [0.0], step=step, lr=0.01), episodes)
    trainer.policy.save(tmp_path / "taught")
    prompt = renderer.prompt([user("Go.")], ())
    (sampled,) = Bench(tmp_path / "taught").generate([prompt], 60, 0.0, renderer.stop_tokens)
    assert markup in renderer.vocabulary.decode(sampled.tokens)
    assert renderer.parse(prompt, sampled.tokens, ()).calls[0].arguments == {"to": "x"}


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3_5_moe", "gpt_oss-moe", "jamba-plain"])
def test_a_whole_run_with_real_workers(tmp_path, name):
    start = SAVERS[name](tmp_path / "start")
    recipe = write_recipe(
        tmp_path,
        "Chatter",
        model={"name": str(start)},
        run={"steps": 2},
        rollout={"max_turns": 2},
        schedule={"max_staleness": 1},
        check={"enabled": False},
    )
    output = freewheel("train", recipe).stdout
    assert output.count("plain path") == name.endswith("plain")
    run = RunFiles(tmp_path / "run")
    fw.resume(run.path, {"run.steps": 3})
    run.assert_each_step_was_done_once()
    assert max(row["train/mismatch_max"] for row in run.steps) < 1e-3
    freewheel("export", run.path, tmp_path / "export", "--step", 3)
    exported = plain_model(tmp_path / "export")
    assert type(exported) is type(plain_model(start))
    assert all(map(torch.equal, exported.parameters(), run.replay(0).policy.model.parameters()))
