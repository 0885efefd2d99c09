"""The real rollout loop, ledger and turns.db on a virtual clock, through stops and crashes."""

import asyncio
import random
import shutil
import stat
from collections import Counter
from types import SimpleNamespace

import pytest

from freewheel.config.sections.schedule import ScheduleSettings
from freewheel.errors import InputError
from freewheel.playing import turn_logs
from freewheel.playing.turn_logs import SpareTime, TurnLogs
from freewheel.rollout.continuation.log import LoggedTurn, encode_turn
from freewheel.schedule.scheduler import RunShape
from freewheel.store.continuation.turn_logs import LogEntry, TurnLogFile
from freewheel.store.database import Database
from freewheel.store.ledger import Ledger

from support.simulated.resumes import SimulatedAttempt, episodes_of
from support.simulated.rollouts import one_token_trace

TURNS = 4


def as_a_crash_leaves_it(folder, copy):
    shutil.copytree(folder, copy)
    return TurnLogFile(copy / "turns.db")


class LoggingAttempt(SimulatedAttempt):
    """Each turn's one token is its episode's id, and each snapshot is the number of turns."""

    def __init__(self, folder, tally, *arguments, **options):
        super().__init__(*arguments, **options)
        self.folder = folder
        self.tally = tally
        self.file = TurnLogFile(folder / "turns.db")
        self.turn_logs = TurnLogs(self.file, self)
        self.task_source.continues_episodes = True

    def can_continue(self, log):
        return log.can_continue("snapshot")

    def on_deadline(self):
        shutil.copytree(self.folder, self.folder.with_suffix(".crashed"))

    async def play(self, episode, router, on_restart, log):
        if log.turns:
            self.tally["continued"] += 1
            assert log.snapshot == bytes([len(log.turns)])
            assert all(log.turn(index).tokens == [episode.id] for index in range(len(log.turns)))
            rollbacks = [step for step in range(1, self.log.recorded + 1) if self.is_rollback(step)]
            assert log.oldest_version >= max(rollbacks, default=0)
        episode.traces.append(one_token_trace(log.oldest_version if log.turns else self.version))
        while len(log.turns) < TURNS:
            turn = LoggedTurn(0, [episode.id], [0.0], [self.version], "stop", [], b"", b"", [], 0, 0, [], "")
            await asyncio.sleep(self.chance.lognormvariate(-1, 1))
            log.append([encode_turn(turn)], bytes([len(log.turns) + 1]))
        episode.reward = float(self.chance.random() < 0.5)

    def is_rollback(self, step):
        return self.log.find(step).restores is not None


@pytest.mark.parametrize("stragglers", ["wait", "retry", "trim"])
def test_continued_episodes_keep_the_staleness_bound_and_are_counted_once(tmp_path, stragglers):
    tally = Counter()
    for seed in range(2):
        chance = random.Random(seed)
        database = Database(":memory:")
        folder = tmp_path / f"{seed}-0"
        folder.mkdir()
        shape = RunShape(12, 2, 3, seed == 1)
        for number in range(1, 200):
            # A resume may tighten the bound. `SimulatedAttempt.train` asserts it of every batch.
            settings = ScheduleSettings(stragglers=stragglers, max_staleness=chance.choice([0, 1, 2, 2]))
            attempt = LoggingAttempt(folder, tally, database, settings, shape, chance, rollbacks=0.1)
            crashes = chance.random() < 0.5
            database = attempt.run_for(chance.uniform(0.5, 4), crashes=crashes)
            attempt.file.close()
            if attempt.step == shape.steps:
                break
            left = folder.with_suffix(".crashed") if crashes else folder
            folder = left.rename(tmp_path / f"{seed}-{number}")
        ledger = Ledger(database)
        ledger.abandon(shape.steps)
        counts = ledger.counts()
        assert attempt.step == shape.steps
        assert counts.pop("started") == sum(counts.values()) == len(episodes_of(database))
        cut_short = {row["id"] for row in episodes_of(database) if row["state"] == "unused"}
        assert TurnLogFile(folder / "turns.db").read().keys() <= cut_short
    assert tally["continued"] > 20


def test_the_file_is_private_keeps_one_snapshot_and_goes_with_its_last_log(tmp_path):
    path = tmp_path / "run" / "turns.db"
    path.parent.mkdir()
    file = TurnLogFile(path)
    file.write({1: LogEntry([b"a"], b"first"), 2: LogEntry([b"x"], b"")})
    file.write({1: LogEntry([b"b", b"c"], b"second"), 2: LogEntry([b"y"], b"")}, deleted=[2])
    assert {stat.S_IMODE(part.stat().st_mode) for part in path.parent.iterdir()} == {0o600}
    left = as_a_crash_leaves_it(path.parent, tmp_path / "crashed")
    assert left.read() == {1: ([b"a", b"b", b"c"], b"second"), 2: ([b"y"], b"")}
    file.write({}, deleted=[1, 2])
    file.close()
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(("keeps_turns", "expected"), [(True, {1: ([b"a", b"b"], b"")}), (False, {})])
def test_no_crash_after_a_call_with_side_effects_begins_finds_an_earlier_snapshot(
    tmp_path, keeps_turns, expected
):
    async def scenario():
        logs = TurnLogs(TurnLogFile(tmp_path / "run" / "turns.db"), None)
        log = logs.log_for(1, "source")
        log.append([b"a"], b"written")
        logs.write()
        log.append([b"b"], b"not written yet")
        log.before_side_effects("send", keeps_turns=keeps_turns)
        at_once = as_a_crash_leaves_it(tmp_path / "run", tmp_path / "at once").read()
        assert not any(entry.snapshot for entry in at_once.values()) and bool(at_once) == keeps_turns
        logs.write()
        assert as_a_crash_leaves_it(tmp_path / "run", tmp_path / "later").read() == expected

    (tmp_path / "run").mkdir()
    asyncio.run(scenario())


@pytest.mark.parametrize(("is_idle", "logged"), [(True, 1000), (False, 52)])
def test_logging_gets_the_idle_time_and_else_a_small_share(monkeypatch, is_idle, logged):
    """Each turn takes 10 ms of CPU in 30 ms, and logging it 1 ms. 2 ms are saved up at the start."""
    clocks = SimpleNamespace(monotonic=lambda: 0.03 * turn, thread_time=lambda: 0.01 * turn)
    monkeypatch.setattr(turn_logs, "time", clocks)
    monkeypatch.setattr(turn_logs, "_queued_seconds", lambda: 0.0 if is_idle else 0.02 * turn)
    turn = 0
    spare_time = SpareTime()
    count = 0
    while turn < 1000:
        turn += 1
        if spare_time.is_left():
            spare_time.charge(0.001)
            count += 1
    assert count == pytest.approx(logged, abs=1)


def test_a_damaged_file_is_named_with_what_to_do(tmp_path):
    (tmp_path / "turns.db").write_bytes(b"no database" * 100)
    with pytest.raises(InputError, match=r"turns\.db is damaged.*Delete it"):
        TurnLogFile(tmp_path / "turns.db").read()
