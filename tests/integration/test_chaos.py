from signal import SIGKILL, SIGSTOP

from support.chaos import Blow, Ordeal


def test_a_run_survives_blows_to_every_kind_of_process(tmp_path):
    blows = [
        Blow("trainer", SIGKILL, "sync-write"),
        Blow("engine", SIGSTOP, "sync-read"),
        Blow("environment", SIGKILL),
        Blow("evaluator", SIGKILL),
        Blow("trainer", SIGSTOP, "checkpoint-write"),
        Blow("engine", SIGKILL),
        Blow("controller", SIGKILL, "checkpoint-seal"),
        Blow("trainer", SIGKILL, "step"),
        Blow("environment", SIGSTOP),
    ]
    run = Ordeal(tmp_path, "hybrid", blows, seed=0).endure().run
    assert {row["worker"] for row in run.event_rows("restart")} == {"trainer", "engine", "worker of toy"}
    assert run.events("evaluator_failed") and run.events("replayed") and len(run.events("resumed")) == 2
