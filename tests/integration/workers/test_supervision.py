"""Workers that are alive and wedged, loops that are stuck, and engines that disagree with the trainer."""

import asyncio
import random
import time
from dataclasses import replace

import pytest
import torch
from test_router import CountingEngine, request

from freewheel.engines.protocol import EngineLost
from freewheel.engines.router import Router
from freewheel.errors import RunError
from freewheel.monitoring.mismatch import MismatchCheck
from freewheel.monitoring.webhook import Webhook
from freewheel.records import Snapshot
from freewheel.workers.restarts import Restarts

from support.models import Bench, make_trainer, random_tokens, save_model
from support.runs import RunFiles, Traps, after_more_steps, freewheel, in_background, write_recipe
from support.servers import serving
from support.virtual_time import run_virtually
from support.waiting import eventually


class MortalEngine(CountingEngine):
    is_dead = False

    async def generate(self, request):
        return self.unless_dead(await super().generate(request))

    async def load(self, snapshot):
        async with self.in_order:
            self.unless_dead(await super().load(snapshot))

    def unless_dead(self, answer):
        if self.is_dead:
            raise EngineLost
        return answer


@pytest.mark.parametrize("seed", range(30))
def test_lost_engines_cost_no_token_and_their_replacements_start_at_the_current_version(seed):
    chance, published = random.Random(seed), [0]

    def hire(router):
        engine = MortalEngine(chance.uniform(0, 2))
        engine.in_order = asyncio.Lock()
        router.add(engine)
        return engine

    async def episode(router, group):
        await asyncio.sleep(chance.uniform(0, 60))
        with router.episode(group):
            length, budget, version = chance.randint(1, 5), chance.randint(1, 12), published[0]
            completion = await router.generate(group, request(length, budget))
        assert completion.tokens == list(range(length, length + budget))
        assert completion.versions[0] >= version

    async def post(router):
        while True:
            engine = hire(router)
            await asyncio.sleep(chance.uniform(0, 25))
            engine.is_dead, engine.epoch = True, engine.epoch + 1
            await asyncio.sleep(chance.uniform(0, 5))

    async def syncs(router):
        while True:
            await asyncio.sleep(chance.uniform(1, 8))
            published[0] += 1
            await router.load(Snapshot(published[0], "", published[0]))

    async def main():
        router = Router([])
        helpers = [
            asyncio.create_task(each)
            for each in (syncs(router), *(post(router) for _ in range(seed % 3 + 1)))
        ]
        await asyncio.wait_for(
            asyncio.gather(*(episode(router, number // 3) for number in range(30))), 10_000
        )
        assert not any(each.done() for each in helpers)

    run_virtually(main())


def test_restarts_are_budgeted_for_each_worker_and_forgiven_with_progress():
    class Journal:
        step = 0

        def event(self, *_, **__):
            pass

    restarts = Restarts(2, journal := Journal())
    for journal.step, name in [(0, "engine"), (1, "engine"), (1, "trainer"), (10, "engine")]:
        restarts.spend(name, RunError("It died."))
    with pytest.raises(RunError, match=r"It died\. The engine has used up its 2 restarts"):
        restarts.spend("engine", RunError("It died."))


def test_wedged_workers_and_a_deadlock_are_reported_with_stacks_and_recovered_from(tmp_path):
    run, traps = RunFiles(tmp_path / "run"), Traps(tmp_path)
    with serving(lambda body: (200, {}, {})) as hook:
        health = {"stall_seconds": 2.5, "max_restarts": 1, "webhook": hook.url}
        recipe = write_recipe(tmp_path, run={"steps": 10_000}, health=health, check={"enabled": False})
        with in_background(recipe, env=traps.environment) as process:
            eventually(lambda: run.steps)
            for count, point in enumerate(["sync-read", "step", "deadlock"], start=1):
                traps.arm(point)
                eventually(lambda point=point: traps.is_sprung(point))
                if point == "deadlock":
                    traps.release()
                eventually(lambda count=count: len(run.events("restart")) == count)
                traps.release()
                done = len(run.steps)
                eventually(lambda done=done: len(run.steps) > done)
            process.terminate()
            process.wait()
    assert [row["worker"] for row in run.event_rows("restart")] == ["engine", "trainer", "controller"]
    engine, trainer, deadlock = ((run.path / "stalls" / f"{number}.txt").read_text() for number in (1, 2, 3))
    assert "1 of load" in engine
    assert "engine_service.py" in engine.partition("== engine")[2] and " in load" in engine
    assert "\0" not in engine
    assert "waits for the trainer to do step" in trainer and "trainer.py" in trainer
    assert (
        "waits for the batch" in deadlock and "waits for no episode" in deadlock and "next_batch" in deadlock
    )
    assert "== worker of toy" in deadlock
    assert [each["body"]["kind"] for each in hook.requests] == ["stall", "restart"] * 3 + ["stopped"]
    assert [row["step"] for row in run.steps] == list(range(1, len(run.steps) + 1))
    run.assert_counts_add_up()


@pytest.mark.long
def test_a_controller_that_is_blocked_exits_with_status_1_and_says_where(tmp_path):
    traps, run = Traps(tmp_path), RunFiles(tmp_path / "run")
    recipe = write_recipe(
        tmp_path, "Blocking", tools={"workers": 0}, health={"stall_seconds": 2.0}, check={"enabled": False}
    )
    assert "was blocked" in freewheel("train", recipe, status=1, env=traps.environment).stderr
    assert "time.sleep(10_000)" in (run.path / "stalls" / "1.txt").read_text()
    assert run.summary["status"] == "failed"
    run.assert_counts_add_up()
    eventually(lambda: not traps.processes())


def test_steps_that_are_not_finite_never_reach_an_engine_and_end_in_a_plain_account(tmp_path):
    run, overflowing = RunFiles(tmp_path / "run"), {"lr_changes": {"3": 1e42}}
    recipe = write_recipe(tmp_path, run={"steps": 20}, trainer=overflowing, health={"on_collapse": "stop"})
    errors = freewheel("train", recipe, status=1).stderr
    assert "was not finite" in errors and "last healthy checkpoint is of step 0" in errors
    assert len(run.events("non_finite")) == 3 and not run.events("restart")
    assert [bool(record.updates) for record in run.records()] == [True, True, False, False, False]
    assert all(row["train/reward"] > 0 for row in run.steps) and run.summary["health"]["collapsed"]


@pytest.mark.long
def test_a_collapse_at_the_last_step_fails_the_run_and_rollbacks_are_bounded(tmp_path):
    run, health = RunFiles(tmp_path / "run"), {"on_collapse": "rollback", "max_rollbacks": 1}
    recipe = write_recipe(tmp_path, run={"steps": 5}, trainer={"lr_changes": {"3": 1e43}}, health=health)
    assert "as the run ended. Export the checkpoint of step 0" in freewheel("train", recipe, status=1).stderr
    assert (run.summary["status"], run.summary["steps"]) == ("failed", 5)
    errors = freewheel("resume", run.path, "run.steps=50", status=1).stderr
    assert "used up its 1 health.max_rollbacks" in errors
    assert [(row["step"], row["restores"]) for row in run.event_rows("rollback")] == [(6, 0)]
    assert len(run.events("collapse")) == 2
    run.assert_counts_add_up()


@pytest.mark.long
def test_an_outage_that_outlasts_the_watchdog_is_sat_out_and_is_no_stall(tmp_path):
    run, outage = RunFiles(tmp_path / "run"), tmp_path / "down"
    recipe = write_recipe(
        tmp_path,
        "Unreachable",
        {"options": {"while_exists": str(outage)}},
        run={"steps": 10_000},
        tools={"patience": 100.0},
        health={"stall_seconds": 6.0},
    )
    with in_background(recipe) as process:
        eventually(lambda: run.steps)
        outage.touch()
        eventually(lambda: run.events("source_paused"))
        time.sleep(7)
        outage.unlink()
        eventually(lambda: run.events("source_resumed"))
        after_more_steps(run, process)
        process.terminate()
        process.wait()
    assert not run.events("stall") and not run.events("restart")


class Altered:
    """A real engine, with one of the faults that servers are known for."""

    def __init__(self, folder, fault, dtype=torch.float32):
        self.bench, self.fault = Bench(folder, dtype=dtype), fault

    async def generate(self, request):
        (completion,) = self.bench.generate([request.prompt], request.max_tokens, request.temperature)
        if self.fault == "untempered":
            self.bench.engine.submit_scoring(
                -1,
                [*request.prompt, *completion.tokens],
                len(completion.tokens),
                1.0,
                lambda scored: setattr(completion, "logprobs", scored.logprobs),
            )
            self.bench.drain()
        if self.fault == "shifted":
            completion.logprobs = [-1.0, *completion.logprobs[:-1]]
        if self.fault == "truncated":
            completion.logprobs = [logprob + 0.35 for logprob in completion.logprobs]
        return completion


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (None, None),
        ("untempered", "before the temperature"),
        ("shifted", "out of line"),
        ("truncated", "top-p"),
        ("weights", "other weights"),
        ("bfloat16", "rounding"),
    ],
)
def test_the_check_at_start_up_names_the_cause_of_a_mismatch(model, tmp_path, fault, cause):
    async def scorer(trace, temperature):
        return trainer.score(trace, temperature)

    trainer, check = (
        make_trainer(model),
        MismatchCheck(random_tokens(20, 0), 100, 0.7, ("float32",) * 2, None),
    )
    engine = Altered(save_model(tmp_path, "qwen3", seed=1) if fault == "weights" else model, fault)
    if fault == "bfloat16":
        engine, check = Altered(model, fault, torch.bfloat16), replace(check, dtypes=("bfloat16", "float32"))
        assert asyncio.run(check.run("engine", engine, scorer)) > 0
        check = replace(check, limit=1e-7)
    if cause is None:
        assert asyncio.run(check.run("engine", engine, scorer)) < 1e-9
    else:
        with pytest.raises(RunError, match=cause):
            asyncio.run(check.run("engine", engine, scorer))


def test_a_run_refuses_to_train_on_a_mismatch(tmp_path):
    recipe = write_recipe(tmp_path, engine={"dtype": "bfloat16"}, health={"max_mismatch": 1e-12})
    assert "the engine computes in bfloat16" in freewheel("train", recipe, status=1).stderr
    assert RunFiles(tmp_path / "run").summary["episodes"]["started"] == 0


def test_a_failing_webhook_is_reported_once_without_its_secret_and_text_stays_text():
    async def main():
        async with Webhook(f"{server.url}/secret", "run", failures.append) as webhook:
            webhook.send({"kind": "alert", "step": 1, "message": "<!channel>"})
            webhook.send({"kind": "workers", "step": 1, "message": "not worth sending"})

    failures = []
    with serving(lambda body: (500, {}, {})) as server:
        asyncio.run(main())
    assert failures == ["The webhook at 127.0.0.1 answered HTTP 500. The run goes on."]
    assert [each["body"]["text"] for each in server.requests] == ["run, step 1: &lt;!channel&gt;"] * 3


@pytest.mark.long
def test_over_500_steps_every_process_keeps_its_size_and_the_folder_its_retention(tmp_path):
    def sizes():
        folder = [run.path / "episodes.db", *(run.path / "checkpoints").glob("step_*/*")]
        stored = sum(file.stat().st_size for file in folder)
        return {each.pid: each.memory_info().rss for each in traps.processes()} | {"disk": stored}

    run, traps, seen = RunFiles(tmp_path / "run"), Traps(tmp_path), []
    recipe = write_recipe(
        tmp_path,
        "Numbered",
        run={"steps": 10_000},
        model={"tiny": {"layers": 1, "width": 16}},
        rollout={"max_turns": 1, "max_turn_tokens": 3},
        trainer={"lr": 1e-5, "threads": 1},
        store={"keep_steps": 20},
        checkpoint={"best": "train/lr"},
        eval=[{"every": 20, "max_tasks": 4}],
    )
    with in_background(recipe, env=traps.environment) as process:
        for step in (150, 500):
            eventually(lambda step=step: max(run.checkpoints.steps(), default=0) >= step)
            traps.arm("checkpoint-seal")
            eventually(lambda: traps.is_sprung("checkpoint-seal"))
            seen.append(sizes())
            traps.release()
        process.terminate()
        process.wait()
    assert len(seen[0]) == 9 and seen[0].keys() == seen[1].keys()
    assert all(seen[1][name] < (1.3 if name == "disk" else 1.05) * size for name, size in seen[0].items()), (
        seen
    )
