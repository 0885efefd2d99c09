"""Run folders that the real store, metrics and alarms write from made-up episodes, with no training."""

from freewheel.config.loading import load_recipe
from freewheel.config.stored import dump_recipe
from freewheel.dashboard import run_reader
from freewheel.monitoring.batch_metrics import batch_metrics
from freewheel.monitoring.health.monitor import ROLLED_BACK
from freewheel.monitoring.health_reporter import HealthReporter
from freewheel.monitoring.summary import write_summary
from freewheel.monitoring.usage import UsageCounter
from freewheel.records import Episode, StepRecord, Task
from freewheel.schedule.rollout_batch import RolloutBatch
from freewheel.schedule.scheduler import Batch
from freewheel.store.episodes import WAITING
from freewheel.store.files import append_lines
from freewheel.store.folder import RunFolder
from freewheel.store.run_store import RunStore
from freewheel.store.tasks import TaskRecords

from support.simulated.rollouts import one_token_trace

STEP_SECONDS = 10.0


def run_id(path):
    return run_reader.run_id(path.resolve())


class StoredRun:
    """Each step takes `STEP_SECONDS` on a clock of its own. A folder that holds a run is continued."""

    def __init__(self, path, *overrides, recipe="vault-ppo"):
        path.mkdir(exist_ok=True)
        self.path = path
        self.id = run_id(path)
        self.folder = RunFolder(path)
        if not self.folder.recipe.exists():
            self.folder.recipe.write_text(dump_recipe(load_recipe(recipe, [*overrides, f"run.dir={path}"])))
        self.recipe = load_recipe(self.folder.recipe, runs_episodes=False)
        self.store = RunStore(self.folder)
        self.journal = self.store.journal
        self.health = HealthReporter(self.recipe, self.store)
        self.journal.on_metrics.append(self.health.observe)
        self.clock = self.journal.seconds if self.journal.step else 0.0
        tools = {source.name: ["look", "open"] for source in self.recipe.source}
        self._usage = UsageCounter(tools, {}, self.folder.usage, self.journal)
        self._episodes = self.store.ledger.started
        self._groups = self._episodes

    def group(self, *rewards, task="t0", text="Done.", **fields):
        """An episode for each reward. `fields` are those of `Episode`."""
        self._groups += 1
        episodes = []
        for reward in rewards:
            messages = [{"role": "user", "content": "Open it."}, {"role": "assistant", "content": text}]
            usual = {
                "source": self.recipe.source[0].name,
                "group": self._groups,
                "messages": messages,
                "final_text": text,
                "traces": [one_token_trace(self.journal.step)],
                "ending": "answered",
                "turn_rewards": [reward or 0.0],
                "reward_parts": {} if reward is None else {"reward": reward},
            }
            episodes.append(Episode(Task({"id": task}), self._episodes, reward=reward, **usual | fields))
            self._episodes += 1
        return episodes

    def step(self, trained, *, dropped=None, restores=None, busy=None, metrics=None):
        """`busy` gives, for a worker and an activity, the share of the step that it took."""
        done = self.journal.step
        batch = RolloutBatch(Batch([], 0, 0.0), trained, dropped or {})
        self.store.ledger.start(batch.played)
        for state, episodes in ({WAITING: trained} | batch.dropped).items():
            self.store.ledger.end([(episode, state) for episode in episodes], done)
        ids = [episode.id for episode in trained]
        record = StepRecord(done + 1, ids, [], [], [], [], 1, 1e-3, 1, 0, 1, restores=restores)
        self.store.steps.record(record)
        self.work(STEP_SECONDS, busy or {})
        row = batch_metrics(batch, record, self._usage) | {"time": self.clock, "time/step": STEP_SECONDS}
        if restores is not None:
            row[ROLLED_BACK] = restores
        solved = {episode.id: episode.reward >= 1 for episode in batch.scored}
        TaskRecords(self.store.database).add(batch.scored, solved, record.step)
        row = self.journal.row(record.step, row | (metrics or {}))
        self.store.steps.commit(record, row)
        self.journal.step_done(row)
        if restores is not None:
            self.health.report_rollback(record)

    def work(self, seconds, busy):
        times = {"start": self.clock, "end": self.clock + seconds}
        spans = [
            {"worker": worker, "activity": activity, **times, "busy": share * seconds}
            for (worker, activity), share in busy.items()
        ]
        append_lines(self.folder.spans, spans)
        self.clock += seconds

    def evaluate(self, reward):
        scores = {
            "reward": reward,
            "reward_low": reward - 0.03,
            "reward_high": reward + 0.03,
            "episodes": 200,
        }
        row = {f"eval/val/{name}": value for name, value in scores.items()} | {"time": self.clock}
        self.journal.metrics(self.journal.row(self.journal.step, row))

    def checkpoint(self):
        """It has no weights."""
        checkpoints = self.store.checkpoints
        partial = checkpoints.begin(self.journal.step)
        (partial / "config.json").write_text("{}")
        checkpoints.commit(self.journal.step, partial)

    def end(self, status="finished", error=None):
        checkpoints = self.store.checkpoints
        ranking = self.health.retention.ranking
        best = self.health.retention.best(checkpoints.steps())
        if best is not None:
            checkpoints.set_best(
                {"step": best, "metric": ranking.metric, "value": ranking.scores[best].value}
            )
        write_summary(self.store, status, {"export": self.health.advice()}, error)
        self.store.close()
        return self
