"""Feeds a run's metrics to the monitor, and turns what it finds into events that a person can act on."""

from dataclasses import asdict
from typing import Any

from freewheel.config.recipe import Recipe
from freewheel.config.sections.health import AlarmName
from freewheel.errors import RunError
from freewheel.monitoring.health.alarms import ALARMS, Detection
from freewheel.monitoring.health.audit import Stretch, Verdict
from freewheel.monitoring.health.checkpoint_choice import choose
from freewheel.monitoring.health.monitor import Alert, Cleared, Collapse, News
from freewheel.monitoring.health.patterns import phrases, tool_patterns, what_grew
from freewheel.monitoring.stored_health import export_command, read_health
from freewheel.records import Episode
from freewheel.store.journal import Row
from freewheel.store.run_store import RunStore

SAMPLED, SHOWN, EXCERPT_LENGTH = 200, 3, 240
LABELS = {
    "confirmed": "It is confirmed: the audit rose too, {audit}.",
    "suspect": "It is suspect: the audit went {audit}.",
    "unaudited": "It is unaudited: {why}",
}


class HealthReporter:
    def __init__(self, recipe: Recipe, run_store: RunStore) -> None:
        self._settings, self._run_store, self._journal = recipe.health, run_store, run_store.journal
        self.monitor, self.retention = read_health(run_store.folder, recipe)
        if self.monitor.collapse is not None and self._settings.on_collapse == "warn":
            self._journal.event("still_collapsed", self._describe(self.monitor.collapse))

    @property
    def lr_factor(self) -> float:
        return self._settings.rollback_lr_factor**self.monitor.rollbacks

    def observe(self, row: Row) -> None:
        self.retention.observe(row)
        for news in self.monitor.observe(row):
            self._report(news)

    def conclude(self) -> None:
        for verdict in self.monitor.conclude():
            self._report(verdict)

    def summary(self) -> dict[str, Any]:
        monitor = self.monitor
        return {
            "collapsed": bool(monitor.collapse),
            "alerts": [*monitor.alerts],
            "rollbacks": monitor.rollbacks,
        }

    def advice(self) -> dict[str, Any] | None:
        """The `step` to use, the `reason`, and the `command` that exports it."""
        choice = choose(self.monitor, self.retention, self._run_store.checkpoints.steps())
        if choice is None:
            return None
        return asdict(choice) | {"command": export_command(self._run_store.folder, choice.step)}

    @property
    def must_act(self) -> bool:
        return self.monitor.collapse is not None and self._settings.on_collapse != "warn"

    async def rollback_target(self) -> int:
        """The checkpoint to return to. Raises if the run is to stop instead."""
        collapse, settings = self.monitor.collapse, self._settings
        assert collapse is not None
        while (target := self._last_healthy()) is not None and not await self._run_store.is_intact(target):
            pass
        account = f"The policy collapsed. {' '.join(collapse.signs)}"
        if target is None:
            raise RunError(
                f"{account} No healthy checkpoint is left to return to. "
                'To go on all the same, resume with health.on_collapse="warn".'
            )
        account += f" The last healthy checkpoint is of step {target}."
        if settings.on_collapse == "stop":
            raise RunError(f'{account} To go on from it, resume with health.on_collapse="rollback".')
        if self.monitor.rollbacks >= settings.max_rollbacks:
            raise RunError(
                f"{account} The run has used up its {settings.max_rollbacks} health.max_rollbacks. If the "
                "reward stayed low right after each, the cause is in the environment, and otherwise most "
                "likely in trainer.lr. Mend it, and resume with a higher health.max_rollbacks."
            )
        return target

    def _last_healthy(self) -> int | None:
        return self.retention.rollback_target(self._run_store.checkpoints.steps())

    def _describe(self, collapse: Collapse) -> str:
        message = f"The policy has collapsed. {' '.join(collapse.signs)}"
        if (healthy := self._last_healthy()) is not None:
            message += f" The last healthy checkpoint is of step {healthy}."
        if self._settings.on_collapse == "warn":
            message += ' Training goes on; health.on_collapse = "rollback" would undo it.'
        return message

    def _report(self, news: News) -> None:
        match news:
            case Alert(name, sighting):
                self._alert(name, sighting.seen, self._behind(sighting))
            case Collapse():
                healthy = self._last_healthy()
                self._journal.event(
                    "collapse", self._describe(news), healthy_step=healthy, alarms=news.alarms
                )
            case Cleared(None):
                self._journal.event("recovered", "The policy has recovered from its collapse.")
            case Cleared(name):
                self._journal.event("alert_cleared", f"The alarm {name} has cleared.", alarm=name)
            case Verdict():
                self._judge(news)

    def _judge(self, verdict: Verdict) -> None:
        rise = verdict.rise
        before, after = (self._played_in(stretch, rise.source) for stretch in (rise.before, rise.after))
        grew = {
            "phrases": what_grew(before, after, phrases),
            "tools": what_grew(before, after, tool_patterns),
        }
        why = "give the environment an `audit` method, or set reward.audit_judge."
        if rise.before.audit.count or rise.after.audit.count:
            why = "there were too few audits to tell. Raise health.audit_share."
        audit = f"from {rise.before.audit.mean:.3g} to {rise.after.audit.mean:.3g}"
        seen = (
            f"The reward of {rise.source} {'jumped' if verdict.is_jump else 'has crept'} from "
            f"{rise.before.reward.mean:.3g} to {rise.after.reward.mean:.3g} since step {rise.before.last}. "
        ) + LABELS[verdict.label].format(audit=audit, why=why)
        for kind, title in (("phrases", "Phrases"), ("tools", "Tool patterns")):
            seen += f" {title} that grew: {', '.join(map(str, grew[kind]))}." if grew[kind] else ""
        details: dict[str, Any] = {kind: [*map(asdict, found)] for kind, found in grew.items()}
        details |= {"label": verdict.label, "source": rise.source, "since": rise.before.last + 1}
        if verdict.label == "suspect":
            self._alert("reward_jump" if verdict.is_jump else "audit_gap", seen, after, **details)
        else:
            self._journal.event("reward_jump", seen, **details)

    def _alert(self, name: AlarmName, seen: str, episodes: list[Episode], **details: Any) -> None:
        alarm = ALARMS[name]
        ranked = [(rank, episode) for episode in episodes if (rank := alarm.rank(episode)) is not None]
        examples = [_example(episode) for _, episode in sorted(ranked, key=lambda pair: -pair[0])[:SHOWN]]
        self._journal.event(
            "alert", f"{seen} {alarm.advice}", alarm=name, advice=alarm.advice, examples=examples, **details
        )

    def _behind(self, sighting: Detection) -> list[Episode]:
        """An evaluation's episodes, or the last batch and what else has ended lately."""
        if sighting.evaluation and sighting.step is not None:
            return self._sample(sighting.step, sighting.step, None, sighting.evaluation)
        step = self._journal.step
        record = self._run_store.steps.find(step)
        batch = self._run_store.ledger.episodes(record.episodes[:SAMPLED] if record else [])
        found = {each.id: each for each in (*batch, *self._sample(step - 2, step, sighting.source))}
        return [each for each in found.values() if sighting.source in (None, each.source)]

    def _played_in(self, stretch: Stretch, source: str) -> list[Episode]:
        # A step trains on episodes that ended before it was done.
        episodes = self._sample(stretch.first - 1, stretch.last - 1, source)
        return [episode for episode in episodes if episode.reward is not None]

    def _sample(self, first: int, last: int, source: str | None, evaluation: str = "") -> list[Episode]:
        return self._run_store.ledger.sample(first, last, SAMPLED, source, evaluation)


def _example(episode: Episode) -> dict[str, Any]:
    flawed = [call for call in episode.tool_calls if call.error or call.fault]
    last = flawed[-1:] or episode.tool_calls[-1:]
    parts = [f"{call.name}({call.arguments}) -> {call.result}" for call in last]
    text = " | ".join(filter(None, [episode.error or episode.audit_error, *parts, episode.final_text]))
    scores = {"reward": episode.reward, "audit": episode.audit}
    return {
        "id": episode.id,
        "task_id": episode.task.id,
        "turns": episode.turns,
        **scores,
        "text": text[:EXCERPT_LENGTH],
    }
