from signal import SIGKILL, SIGSTOP

import pytest

from support.chaos import ChaosRun, Fault


def test_a_run_survives_faults_in_every_kind_of_process(tmp_path):
    faults = [
        Fault("trainer", SIGKILL, "sync-write"),
        Fault("engine", SIGSTOP, "sync-read"),
        Fault("environment", SIGKILL),
        Fault("evaluator", SIGKILL),
        Fault("trainer", SIGSTOP, "checkpoint-write"),
        Fault("engine", SIGKILL),
        Fault("controller", SIGKILL, "checkpoint-seal"),
        Fault("trainer", SIGKILL, "step"),
        Fault("environment", SIGSTOP),
    ]
    run = ChaosRun(tmp_path, "hybrid", faults, seed=0).run_and_verify().run
    assert {row["worker"] for row in run.event_rows("restart")} == {"trainer", "engine", "worker of toy"}
    assert run.events("evaluator_failed") and run.events("replayed") and len(run.events("resumed")) == 2


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_run_with_rollout_workers_survives_them_too(tmp_path):
    faults = [
        Fault("rollout worker", SIGSTOP, "step"),
        Fault("engine", SIGKILL, "sync-read"),
        Fault("environment", SIGKILL),
        Fault("trainer", SIGKILL, "step"),
        Fault("rollout worker", SIGKILL),
    ]
    run = ChaosRun(tmp_path, "rollout workers", faults, seed=0).run_and_verify().run
    restarted = [row["worker"] for row in run.event_rows("restart")]
    assert sum(name.startswith("rollout worker") for name in restarted) >= 2
    assert run.events("replayed") and list(run.path.glob("episodes/0/*.bin"))


@pytest.mark.long
@pytest.mark.timeout(900)
def test_ranks_that_read_their_own_shares_lose_nothing_and_replay_exactly(tmp_path):
    faults = [
        Fault("rollout worker", SIGKILL),
        Fault("trainer", SIGKILL, "step"),
        Fault("rollout worker", SIGKILL, "sync-read"),
        Fault("controller", SIGKILL, "step"),
        Fault("rollout worker", SIGKILL, "checkpoint-write"),
        Fault("trainer", SIGKILL),
    ]
    run = ChaosRun(tmp_path, "rollout workers, two ranks", faults, seed=1).run_and_verify().run
    restarted = {row["worker"] for row in run.event_rows("restart")}
    assert "trainer" in restarted and any(name.startswith("rollout worker") for name in restarted)
    assert len(run.events("resumed")) == 2 and list(run.path.glob("episodes/0/*.bin"))
