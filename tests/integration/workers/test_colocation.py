"""A trainer that generates while it waits, and the record of where its time goes."""

import asyncio
import json
from itertools import chain, pairwise

import pytest
from pytest import approx

from freewheel.config.sections.workers import EngineSettings, TrainerSettings
from freewheel.engines.protocol import Request
from freewheel.monitoring.step_times import ACTIVITIES
from freewheel.workers.placement import usable_cores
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
from support.waiting import until
from support.workers import ON_CPU


def test_a_colocated_trainer_matches_a_dedicated_engine_and_hands_its_request_over(each_model, tmp_path):
    engine_spec = EngineSpec(EngineSettings(guess_tokens=0), 100, 0)
    trainer = TrainerService(
        each_model, ON_CPU, TrainerSpec(TrainerSettings(lr=0.01), None, engine=engine_spec)
    )
    prompt = random_tokens(20, 0)
    traces = branching_traces()
    record = make_record(traces, [0.0] * 8)

    async def train_and_begin_a_request():
        await trainer.step(record, traces)
        await trainer.save_policy(tmp_path)
        await trainer.start_generating(1)
        generating = asyncio.create_task(trainer.generate(0, Request(prompt, 10, 0.0, frozenset())))
        await until(lambda: trainer.busy)
        for _ in range(6):
            trainer.work()
        assert await trainer.stop_generating() > 0
        assert not trainer.busy
        return await generating

    part = asyncio.run(train_and_begin_a_request())
    (whole,) = Bench(tmp_path).generate([prompt], 10, 0.0)
    assert (part.finish, part.tokens, part.versions) == ("abort", whole.tokens[:6], [1] * 6)
    assert part.logprobs == approx(whole.logprobs[:6], abs=1e-5)
    assert asyncio.run(trainer.step(record, traces)).applied_updates == 1


@pytest.mark.parametrize("layout", ["schedule.mode=hybrid", "engine.workers=0"])
def test_a_colocated_run_is_exact_and_accounts_for_its_time(tmp_path, layout):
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
    for trace in chain.from_iterable(episode["traces"] for episode in episodes):
        for version in set(trace["versions"]) - {-1}:
            positions = [index for index, found in enumerate(trace["versions"]) if found == version]
            expected = plain_logprobs(models[version], trace["tokens"])[[index - 1 for index in positions]]
            assert [trace["logprobs"][index] for index in positions] == approx(expected.tolist(), abs=1e-3)
    files.assert_replay_is_exact(0)

    trainer = files.summary["workers"]["trainer"]
    assert trainer["generating"] > 0 and trainer["training"] > 0
    assert sum(trainer[name] for name in (*ACTIVITIES, "idle")) == approx(1, abs=1e-3)
    assert trainer["idle"] >= 0
    freewheel("trace", files.path, tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (track,) = (event["tid"] for event in events if event["ph"] == "M" and event["args"]["name"] == "trainer")
    spans = [event for event in events if event["ph"] == "X" and event["tid"] == track]
    assert [span["name"] for span in spans].count("training") == 8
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


@pytest.mark.long
def test_in_sync_mode_both_workers_generate_and_the_trainer_steps_on_every_core(tmp_path):
    freewheel("train", write_recipe(tmp_path, schedule={"mode": "sync"}))
    summary = RunFiles(tmp_path / "run").summary
    assert summary["workers"]["trainer"]["generating"] > 0 < summary["workers"]["engine"]["generating"]
    assert {record.threads for record in RunFiles(tmp_path / "run").records()} == {usable_cores()}
