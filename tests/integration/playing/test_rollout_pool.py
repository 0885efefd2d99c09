"""Real rollout workers under the real rollout loop and store, with scripted engines in other processes."""

import asyncio
import json
import os
import pickle
import shutil
import signal
import socket
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest

from freewheel.config.mesh import Mesh
from freewheel.controller.step_plan import plan_step
from freewheel.engines.protocol import Request
from freewheel.episode_tree import trained_episodes
from freewheel.errors import InputError, RunError
from freewheel.monitoring.batch_metrics import batch_metrics
from freewheel.monitoring.usage import UsageCounter
from freewheel.network import LOOPBACK
from freewheel.playing.api import ROLLOUT_WORKER, EngineAddress
from freewheel.playing.worker.engines import AssignedEngines
from freewheel.records import Snapshot
from freewheel.rewards.answers import commonest_answer
from freewheel.runtime.local import LocalRuntime
from freewheel.runtime.protocol import Setup
from freewheel.schedule.scheduler import Scheduler
from freewheel.store.episodes import EpisodeReader
from freewheel.store.readers.search import Content, Filter, Search
from freewheel.store.reading import open_to_read
from freewheel.trainer.shares import episodes_of_rank, split_batch
from freewheel.workers.services.fetching import fetch_share
from freewheel.workers.trainer_group import TrainerGroup

from support import rollout_pool
from support.rollout_pool import HELD, ScriptedService, call, open_rollouts, pool_recipe
from support.servers import says, serving, verdict
from support.waiting import until

SUPPORT = Path(rollout_pool.__file__).parent
ADDING = {"Add": [call("add", amount=1), call("add", amount=2), call("double"), "Well?", "Done"]}
WAITING = {"Add": [call("add", amount=1), call("add", amount=3), call("wait"), "Done"]}
WORKING = {"Work": [call("work"), "Done"]}
ANSWERING = {"Work": ["It is 42."], "Well": ["Quite."]}
DELEGATING = {"Delegate": [call("delegate"), "Done"], "one": ["A"], "two": [call("look"), "BB"]}


@pytest.fixture(scope="module")
def pool():
    """Runs a coroutine function that takes the runtime. All workers are forked from one import."""
    with asyncio.Runner() as runner, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(SUPPORT.parent), prepend=os.pathsep)

        async def open_runtime():
            return LocalRuntime(Setup([ROLLOUT_WORKER.module, rollout_pool.__name__]))

        runtime = runner.run(open_runtime())
        yield lambda test: runner.run(test(runtime))
        runner.run(runtime.__aexit__())


def env(name, **settings):
    file = {"Boss": "delegating", "Snapshots": "long_envs", "Waits": "long_envs"}.get(name, "pooled_envs")
    return {"env": f"{SUPPORT / file}.py:{name}"} | settings


def play_batch(pool, recipe, scripts):
    async def test(runtime):
        async with open_rollouts(runtime, recipe, scripts) as rollouts:
            rollouts.batch = await rollouts.run(rollouts.loop.next_batch)
            rollouts.batch.episodes.sort(key=lambda episode: episode.id)
            rollouts.stored = rollouts.store.ledger.episodes(
                episode.id for episode in rollouts.batch.episodes
            )
            return rollouts

    return pool(test)


def without_times(value):
    if isinstance(value, dict):
        timed = ("seconds", "time/")
        return {
            key: without_times(own) for key, own in value.items() if not any(word in key for word in timed)
        }
    return list(map(without_times, value)) if isinstance(value, list) else getattr(value, "traces", value)


def step_of(rollouts):
    """All that the controller makes of the batch, but for its micro-batches."""
    batch = rollouts.batch
    record = plan_step(rollouts.recipe, 1, batch.episodes, 1, 1.0)
    roles = rollouts.runners["toy"].task_source.roles
    tools = {role: played.host.tool_names for role, played in roles.items()}
    metrics = batch_metrics(batch, record, UsageCounter(tools, {}, rollouts.folder.usage, None))
    sequences = sorted(sequence for update in record.updates for pack in update for sequence in pack)
    planned = {name: value for name, value in vars(record).items() if name not in ("updates", "probe")}
    return planned, sequences, without_times(metrics), commonest_answer(batch.episodes)


def waiters(folder, pattern="waiter-*"):
    return [int(file.name.split("-")[1]) for file in folder.glob(pattern)]


@pytest.mark.parametrize(
    ("source", "scripts", "algorithm"),
    [
        (env("Snapshots", keep_tool_results=1), ADDING, "gigpo"),
        (env("Boss", agents={"helper": {"env": f"{SUPPORT}/delegating.py:Helper"}}), DELEGATING, "ppo"),
        (env("Ranked"), ANSWERING, "grpo"),
        pytest.param(
            {"agent": f"{SUPPORT}/pooled_envs.py:agent", "tasks": "tasks.jsonl", "tool_workers": 1},
            ANSWERING,
            "ppo",
            marks=pytest.mark.long,
        ),
    ],
    ids=["a context policy", "sub-agents", "a group reward", "an external agent"],
)
def test_workers_store_the_same_episodes_and_give_the_same_step(pool, tmp_path, source, scripts, algorithm):
    if "tasks" in source:
        source = source | {"tasks": str(tmp_path / "tasks.jsonl")}
        Path(source["tasks"]).write_text('{"id": "a"}\n{"id": "b"}\n')
    alone, helped = (
        play_batch(
            pool, pool_recipe(tmp_path / str(count), source, count, algorithm={"name": algorithm}), scripts
        )
        for count in (0, 2)
    )
    assert len(alone.rows()) == 4
    assert without_times(helped.rows()) == without_times(alone.rows())
    assert step_of(helped) == step_of(alone)
    assert len(list((helped.folder.path / "episodes" / "0").iterdir())) == 2
    assert not list(helped.folder.worker_turns.glob("*"))
    for episode in trained_episodes(helped.batch.episodes):
        assert len(episode.messages) == 1 and not episode.final_text
        with pytest.raises(AttributeError):
            episode.traces[0].tokens  # noqa: B018


def test_each_rank_reads_the_share_that_it_would_have_been_sent(pool, tmp_path):
    source = env("Boss", agents={"helper": {"env": f"{SUPPORT}/delegating.py:Helper"}})
    trainer = {"workers": 6, "context_parallel": 2}
    recipe = pool_recipe(tmp_path / "run", source, algorithm={"name": "ppo"}, trainer=trainer)
    rollouts = play_batch(pool, recipe, DELEGATING)
    batch = [rollouts.stored[0], *rollouts.batch.episodes[1:]]  # as after a resume, one of them is whole
    record = plan_step(recipe, 1, batch, 1, 1.0)
    shares = []

    def receive(rank):
        def step(method, pickled, sent):
            own = episodes_of_rank(record, rank, recipe.trainer.mesh)
            shares.append((rank, fetch_share(pickle.loads(pickled), own, sent)))

        return SimpleNamespace(call=step, tell=step, death=SimpleNamespace(add_done_callback=id))

    TrainerGroup([*map(receive, range(6))], recipe.trainer.mesh).step_on(record, batch, rollouts.folder.path)
    traces = [episode.traces for episode in trained_episodes(rollouts.stored)]
    assert dict(shares) == dict(enumerate(split_batch(record, traces, Mesh(6, context=2))))


@pytest.mark.parametrize(
    "sent_signal", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.long)]
)
@pytest.mark.parametrize("continues", [True, False])
def test_a_lost_workers_episodes_go_on_in_another(pool, tmp_path, sent_signal, continues):
    source = env("Waits", options={"folder": str(tmp_path)}, continue_episodes=continues)
    timeout = 5 if sent_signal == signal.SIGSTOP else 60
    recipe = pool_recipe(tmp_path / "run", source, rollout={"worker_timeout": timeout})

    async def test(runtime):
        async with open_rollouts(runtime, recipe, WAITING) as rollouts:

            async def scenario():
                await until(lambda: len(waiters(tmp_path)) == 4)
                assert sorted(waiters(tmp_path)) == sorted(2 * rollouts.pids)
                os.kill(rollouts.pids[0], sent_signal)
                await until(lambda: len(waiters(tmp_path)) == 6)
                (tmp_path / "go").touch()
                batch = await rollouts.loop.next_batch()
                while await rollouts.engine.call(ScriptedService.held) != (0, 0):
                    await asyncio.sleep(0.05)
                return batch

            return rollouts, await rollouts.run(scenario)

    rollouts, batch = pool(test)
    assert len(rollouts.events("restart")) == 1
    assert {episode.turns for episode in batch.episodes} == {4}
    assert {row["reward"] - row["task"]["start"] for row in rollouts.rows()} == {1006.29}
    assert sum(episode.restarts for episode in batch.episodes) == (0 if continues else 2)
    assert sum(bool(episode.continued) for episode in batch.episodes) == (2 if continues else 0)
    assert not list(rollouts.folder.worker_turns.glob("*"))


@pytest.mark.parametrize(("before", "after"), [(2, 0), (0, 2), (2, 1)])
def test_a_resume_continues_episodes_whoever_played_them(pool, tmp_path, before, after):
    source = env("Waits", options={"folder": str(tmp_path)})

    async def stop_midway(runtime):
        async with open_rollouts(runtime, pool_recipe(tmp_path / "run", source, before), WAITING) as rollouts:
            await rollouts.run(lambda: until(lambda: len(waiters(tmp_path)) == 4))

    pool(stop_midway)
    (tmp_path / "go").touch()
    rollouts = play_batch(pool, pool_recipe(tmp_path / "run", source, after), WAITING)
    assert [row["id"] for row in rollouts.rows()] == [0, 1, 2, 3]
    assert all(row["continued"] and not row["restarts"] for row in rollouts.rows())
    assert not rollouts.folder.turns.exists() and not list(rollouts.folder.worker_turns.glob("*"))


@pytest.mark.long
def test_an_episode_that_loses_its_environments_worker_gets_a_new_deadline(pool, tmp_path, monkeypatch):
    source = env("Limited", options={"folder": str(tmp_path)})
    recipe = pool_recipe(tmp_path / "run", source, 1, tools={"workers": 1})
    renewed = []
    monkeypatch.setattr(Scheduler, "restart", lambda _, slot: renewed.append(slot.id))

    async def test(runtime):
        async with open_rollouts(runtime, recipe, WORKING) as rollouts:

            async def scenario():
                await until(lambda: len(list(tmp_path.glob("running-*"))) == 4)
                os.kill(int(next(tmp_path.glob("running-*")).name.split("-")[1]), signal.SIGKILL)
                (tmp_path / "go").touch()
                return await rollouts.loop.next_batch()

            return await rollouts.run(scenario)

    assert [episode.restarts for episode in pool(test).episodes] == [1, 1, 1, 1]
    assert sorted(renewed) == [0, 1, 2, 3]


def test_a_worker_that_keeps_dying_ends_the_run(pool, tmp_path):
    recipe = pool_recipe(tmp_path / "run", env("Waits"), 1, health={"max_restarts": 1})
    with pytest.raises(RunError, match=r"rollout worker has used up its 1 restarts.*health\.max_restarts"):
        play_batch(pool, recipe, {"Add": [call("die")]})


def test_a_crash_just_after_a_rollback_continues_none_of_the_dropped_episodes(pool, tmp_path):
    source = env("Waits", options={"folder": str(tmp_path)})

    async def crash(runtime):
        async with open_rollouts(runtime, pool_recipe(tmp_path / "run", source), WAITING) as rollouts:

            async def scenario():
                await until(lambda: len(waiters(tmp_path)) == 4)
                await asyncio.gather(*(worker.ping() for worker in runtime.workers))
                rollouts.loop.roll_back()
                shutil.copytree(tmp_path / "run", tmp_path / "left")  # before any worker has heard of it

            await rollouts.run(scenario)

    pool(crash)
    assert len(list((tmp_path / "left" / "turns").glob("*.db"))) == 2
    (tmp_path / "go").touch()
    batch = play_batch(pool, pool_recipe(tmp_path / "left", source, 0), WAITING).batch
    assert [episode.continued for episode in batch.episodes] == [[]] * 4


def test_a_worker_says_which_engine_it_cannot_reach():
    async def main():
        with socket.socket() as unused:
            unused.bind((LOOPBACK, 0))
            engines = AssignedEngines(
                lambda group: asyncio.get_running_loop().call_soon(engines.assign, group, address), b"", 0.1
            )
            address = EngineAddress(0, "engine 3", unused.getsockname())
            await engines.generate(0, Request([1], 1, 1.0, frozenset()))

    with pytest.raises(RunError, match=r"can't reach the engine 3 at 127\.0\.0\.1, port \d+"):
        asyncio.run(main())


@pytest.mark.parametrize("change", ["sync", "death", "removal"])
def test_a_turn_goes_on_under_new_weights_or_on_another_engine(pool, tmp_path, change):
    is_replaced = change != "sync"
    scripts = {"Work": [HELD]}

    async def test(runtime):
        async with open_rollouts(runtime, pool_recipe(tmp_path / "run", env("Limited")), scripts) as rollouts:

            async def scenario():
                while (await rollouts.engine.call(ScriptedService.held))[0] < 4:
                    await asyncio.sleep(0.01)
                await rollouts.engine.ping()
                assert rollouts.engine.pending_calls.total() == 4  # so a stall of the engine would be seen
                if change == "death":
                    os.kill(rollouts.engine.pid, signal.SIGKILL)
                    await rollouts.engine.death
                elif change == "removal":  # as of a rank that has begun its step, and so answers nothing
                    rollouts.router.remove(await rollouts.router.ready_engine(0))
                await rollouts.router.load(Snapshot(1, "", 1))
                if is_replaced:
                    await rollouts.add_engine(scripts)
                await rollouts.loop.next_batch()
                await until(lambda: rollouts.router.counts.sampled == 4 * (len(HELD) + 1))

            await rollouts.run(scenario)
            return rollouts.rows()

    for row in pool(test):
        (trace,) = row["traces"].traces
        assert row["final_text"] == HELD.strip()
        assert trace.versions[-21:].tolist() == [int(is_replaced)] * 10 + [1] * 11


def test_tools_concurrency_holds_across_workers_and_a_lost_worker_frees_its_slots(pool, tmp_path):
    source = env("Limited", options={"folder": str(tmp_path)}, tool_concurrency=1, tool_rate=1000)

    async def test(runtime):
        async with open_rollouts(runtime, pool_recipe(tmp_path / "run", source), WORKING) as rollouts:

            async def scenario():
                (holder,) = await until(lambda: waiters(tmp_path, "running-*"))
                os.kill(holder, signal.SIGKILL)
                next(tmp_path.glob("running-*")).unlink()
                (tmp_path / "go").touch()
                return await rollouts.loop.next_batch()

            return await rollouts.run(scenario)

    assert [episode.info["running"] for episode in pool(test).episodes] == [1] * 4


def test_second_models_and_judges_have_one_cache_and_one_count(pool, tmp_path):
    def answer(body):
        return says("Be brief.") if "Advise" in json.dumps(body) else verdict(0.5)

    with serving(answer) as server:
        source = env("Advised", reward={"judge": {"model": "helper", "rubric": "Be fair."}})
        models = {"helper": {"url": server.url, "model": "m", "concurrency": 1}}
        recipe = pool_recipe(tmp_path / "run", source, models=models)

        async def test(runtime):
            async with open_rollouts(runtime, recipe, ANSWERING) as rollouts:

                async def scenario():
                    batch = await rollouts.loop.next_batch()
                    await until(lambda: rollouts.models.usage["policy"].requests == 4)
                    return batch

                return await rollouts.run(scenario), rollouts.models.usage["helper"]

        batch, usage = pool(test)
    assert {(episode.info["advice"], episode.info["own"]) for episode in batch.episodes} == {
        ("Be brief.", "Quite.")
    }
    assert usage.requests == len(server.requests) == 4 + 1


def test_an_episode_that_timed_out_comes_back_whole_for_the_controller_to_judge(pool, tmp_path):
    rollouts = play_batch(pool, pool_recipe(tmp_path / "run", env("Dozing")), ANSWERING)
    failed = rollouts.batch.dropped["failed"]
    assert [(episode.exceeded, episode.final_text, episode.brief) for episode in failed] == [
        ("time", "It is 42.", None)
    ] * 2
    assert [row["state"] for row in rollouts.rows()] == ["waiting", "failed"] * 2


def test_filed_episodes_are_searched_hidden_pruned_and_missed(pool, tmp_path):
    secret = "sk-9f8e7d6c5b4a39281706abcd"
    source = env("Limited", options={"api_key": secret})
    rollouts = play_batch(pool, pool_recipe(tmp_path / "run", source), {"Work": [f"It is {secret}."]})
    files = list(rollouts.folder.path.glob("episodes/0/*"))
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    assert [row["redacted"] and secret not in str(row["messages"]) for row in rollouts.rows()] == [True] * 4
    database = open_to_read(rollouts.folder.episodes)
    found = [
        Search(database).page(Filter(), Content(text), "oldest", None, 9) for text in ("it IS", "is not")
    ]
    database.close()
    assert [len(page.episodes) for page in found] == [4, 0]

    files[0].write_bytes(files[0].read_bytes()[:-1])
    with pytest.raises(InputError, match=f"{files[0].name} is damaged"):
        rollouts.rows()
    files[0].unlink()
    with pytest.raises(InputError, match=f"{files[0].name} is missing"):
        rollouts.rows()

    async def prune(runtime):
        async with open_rollouts(runtime, pool_recipe(tmp_path / "run", source, 0)) as again:
            ledger = again.store.ledger
            ledger.set_final_state(range(4), "trained", 1)
            for kept in ([3], []):
                assert files[1].exists()
                ledger.prune(1, kept)
                ledger.remove_unused_files(again.folder.path)

    rollouts.folder.episodes.unlink()  # the damaged rows can't be resumed
    play_batch(pool, pool_recipe(tmp_path / "run", source), {"Work": ["No."]})
    paused_reader = EpisodeReader(rollouts.folder.episodes).rows()
    next(paused_reader)
    pool(prune)
    assert list(paused_reader) == []
    assert not list(rollouts.folder.path.glob("episodes/*"))


def test_a_busy_worker_shows_in_the_timeline(pool, tmp_path):
    async def test(runtime):
        seen = set()
        recipe = pool_recipe(tmp_path / "run", env("Spinning"), workers=1)
        async with open_rollouts(runtime, recipe, ANSWERING) as rollouts:
            rollouts.workers.on_spans = lambda name, spans: seen.update(
                (name, span.activity) for span in spans
            )
            await rollouts.run(lambda: until(lambda: seen))
        return seen

    assert pool(test) == {("rollout worker", "playing")}


def test_a_full_disk_stops_the_run_and_is_no_restart(pool, tmp_path):
    recipe = pool_recipe(tmp_path / "run", env("Limited"))

    async def test(runtime):
        async with open_rollouts(runtime, recipe, ANSWERING) as rollouts:
            (rollouts.folder.path / "episodes").touch()  # so that nothing can be written under it
            with pytest.raises(OSError, match="episodes"):
                await rollouts.run(asyncio.Future)
            return rollouts

    rollouts = pool(test)
    assert not rollouts.events("restart")
    assert "It is 42." in {row["final_text"] for row in rollouts.rows()}


def test_main_is_refused_when_the_recipe_loads(tmp_path):
    with pytest.raises(InputError, match=r"source\.toy: a rollout worker can't import __main__"):
        pool_recipe(tmp_path, {"env": "__main__:Mine"})
