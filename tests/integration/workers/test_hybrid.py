"""Lending the trainer's device to generation, and the accounts of where time goes."""

import asyncio
import json
import random
from itertools import pairwise

import pytest
from pytest import approx
from test_router import CountingEngine, request, run

from freewheel.config.loading import load_recipe
from freewheel.config.sections.workers import EngineSettings, TrainerSettings
from freewheel.engines.protocol import Request
from freewheel.engines.router import Router
from freewheel.monitoring.step_times import ACTIVITIES, find_bottleneck
from freewheel.records import Snapshot
from freewheel.runtime.spans import SpanRecorder
from freewheel.schedule.colocation_policy import ColocationPolicy
from freewheel.workers.placement import WorkerPlacement, usable_cores
from freewheel.workers.services.trainer import TrainerService
from freewheel.workers.specs import EngineSpec, TrainerSpec

from support.models import (
    Bench,
    branching_traces,
    curt_model,
    make_record,
    plain_logprobs,
    plain_model,
    random_tokens,
)
from support.runs import RunFiles, freewheel, write_recipe


def test_a_lent_trainer_matches_a_dedicated_engine_and_hands_its_request_over(each_model, tmp_path):
    job, prompt = EngineSpec(EngineSettings(guess_tokens=0), 100, 0), random_tokens(20, 0)
    trainer = TrainerService(
        each_model,
        WorkerPlacement("cpu", "float32", 1),
        TrainerSpec(TrainerSettings(lr=0.01), None, engine=job),
    )
    traces = branching_traces()
    trainer.step(make_record(traces, [0.0] * 8), traces)
    trainer.save_policy(tmp_path)
    trainer.lend(1)
    answer = trainer.generate(0, Request(prompt, 10, 0.0, frozenset()))
    for _ in range(6):
        trainer.work()
    assert trainer.reclaim() > 0 and not trainer.busy
    part = answer.result(0)
    (whole,) = Bench(tmp_path).generate([prompt], 10, 0.0)
    assert (part.finish, part.tokens, part.versions) == ("abort", whole.tokens[:6], [1] * 6)
    assert part.logprobs == approx(whole.logprobs[:6], abs=1e-5)
    assert trainer.step(make_record(traces, [0.0] * 8), traces).applied_updates == 1


@pytest.mark.parametrize("dedicated", [0, 1, 2])
@pytest.mark.parametrize("seed", range(10))
def test_lending_loses_and_repeats_no_token(seed, dedicated):
    chance, lent = random.Random(seed), CountingEngine()

    async def episode(router, group):
        with router.episode(group):
            for _ in range(3):
                await asyncio.sleep(chance.uniform(0, 10))
                length, budget = chance.randint(1, 5), chance.randint(1, 20)
                completion = await router.generate(group, request(length, budget))
                assert completion.tokens == list(range(length, length + budget))
                assert completion.versions == sorted(completion.versions)

    async def take_turns(router):
        while True:
            router.add_colocated(lent)
            await asyncio.sleep(chance.uniform(0, 8))
            router.remove(lent)
            lent.epoch += 1
            asked = len(lent.requests)
            await asyncio.sleep(chance.uniform(0, 4))
            lent.version += 1
            await router.load(Snapshot(lent.version, "", lent.version))
            assert len(lent.requests) == asked, "it was sent a request while it trained"

    async def main():
        router = Router([CountingEngine(chance.uniform(0, 2)) for _ in range(dedicated)])
        playing = asyncio.gather(*(episode(router, number // 2) for number in range(24)))
        done, _ = await asyncio.wait(
            [playing, asyncio.create_task(take_turns(router))], return_when="FIRST_COMPLETED"
        )
        done.pop().result()

    run(main())
    assert lent.requests


def test_a_device_is_lent_at_once_only_when_the_wait_beats_the_switch():
    policy = ColocationPolicy()
    for _ in range(20):
        policy.note_switch(2.0)
        policy.note_wait(0.5)
    assert policy.delay == approx(2.0, abs=0.01)
    for _ in range(3):
        policy.note_wait(6.0)
    assert policy.delay == 0


@pytest.mark.parametrize("layout", ["schedule.mode=hybrid", "engine.workers=0"])
def test_a_run_that_lends_is_exact_and_accounts_for_its_time(tmp_path, layout):
    recipe = write_recipe(
        tmp_path,
        "Chatter",
        {"options": {"wait": 0.03}},
        model=curt_model(tmp_path),
        run={"steps": 8},
        rollout={"max_turns": 3, "max_turn_tokens": 30},
        trainer={"threads": 1},
        checkpoint={"every": 1, "keep": 9},
        eval=[{"every": 4, "max_tasks": 2}],
    )
    assert "Bottleneck: " in freewheel("train", recipe, layout).stdout
    files = RunFiles(tmp_path / "run")
    files.assert_counts_add_up()
    assert max(row["train/mismatch_max"] for row in files.steps) < 1e-3
    models = [plain_model(files.checkpoints.find(version)) for version in range(9)]
    episodes = files.episodes(state="trained") + files.episodes(evaluation="val")
    for trace in (trace for episode in episodes for trace in episode["traces"]):
        for version in set(trace["versions"]) - {-1}:
            positions = [index for index, each in enumerate(trace["versions"]) if each == version]
            expected = plain_logprobs(models[version], trace["tokens"])[[index - 1 for index in positions]]
            assert [trace["logprobs"][index] for index in positions] == approx(expected.tolist(), abs=1e-3)
    files.assert_replay_is_exact(0)

    trainer = files.summary["workers"]["trainer"]
    assert trainer["generating"] > 0 and trainer["training"] > 0
    assert (
        sum(trainer[name] for name in (*ACTIVITIES, "idle")) == approx(1, abs=1e-3) and trainer["idle"] >= 0
    )
    freewheel("trace", files.path, tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (track,) = (each["tid"] for each in events if each["ph"] == "M" and each["args"]["name"] == "trainer")
    spans = [each for each in events if each["ph"] == "X" and each["tid"] == track]
    assert [each["name"] for each in spans].count("training") == 8
    assert all(one["ts"] + one["dur"] <= after["ts"] for one, after in pairwise(spans))


@pytest.mark.long
def test_a_cache_kept_across_syncs_is_reported_as_drift_not_mismatch(tmp_path):
    freewheel(
        "train", write_recipe(tmp_path, run={"steps": 6}), "engine.keep_cache_syncs=2", "schedule.mode=sync"
    )
    steps = RunFiles(tmp_path / "run").steps
    assert ["train/mismatch_kl" in row for row in steps] == [True, False, False] * 2
    assert all(row["train/mismatch_max"] < 1e-4 for row in steps[::3])
    assert all(row["train/cache_drift_max"] > 1e-4 for row in steps[1::3])


def test_close_spans_merge_without_counting_their_gaps():
    recorder = SpanRecorder()
    for name, start, end in [("a", 0, 1), ("a", 1.01, 2.01), ("b", 2.01, 3), ("b", 5, 6)]:
        recorder.add(name, start, end)
    spans = [(span.activity, span.start, span.end, round(span.busy, 6)) for span in recorder.take()]
    assert spans == [("a", 0, 2.01, 2), ("b", 2.01, 3, 0.99), ("b", 5, 6, 1)]


@pytest.mark.parametrize(
    ("training", "generating", "controller", "mode", "name", "setting"),
    [
        (0.95, 0.4, 0.1, "async", "training", "trainer.threads"),
        (0.3, 0.95, 0.1, "async", "generation", "hybrid"),
        (0.1, 0.2, 0.1, "async", "environment", "max_staleness"),
        (0.1, 0.2, 0.1, "sync", "environment", "schedule.mode"),
        (0.2, 0.5, 0.95, "async", "controller", "Environments"),
        (0.45, 0.5, 0.1, "sync", "taking turns", "schedule.mode"),
    ],
)
def test_the_bottleneck_is_named_with_a_setting(training, generating, controller, mode, name, setting):
    nothing = dict.fromkeys(ACTIVITIES, 0.0)
    workers = {
        "trainer": nothing | {"busy": training, "training": training},
        "engine": nothing | {"busy": generating, "generating": generating},
    }
    found, advice = find_bottleneck(workers, controller, load_recipe("vault-ppo", [f"schedule.mode={mode}"]))
    assert found == name and setting in advice


@pytest.mark.long
def test_in_sync_mode_both_workers_generate_and_the_trainer_steps_on_every_core(tmp_path):
    freewheel("train", write_recipe(tmp_path, schedule={"mode": "sync"}))
    summary = RunFiles(tmp_path / "run").summary
    assert summary["workers"]["trainer"]["generating"] > 0 < summary["workers"]["engine"]["generating"]
    assert {record.threads for record in RunFiles(tmp_path / "run").records()} == {usable_cores()}
