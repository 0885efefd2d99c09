"""Feeds a run's metrics to the monitor, and turns what it finds into events that a person can act on."""

from dataclasses import asdict
from typing import Any

from freewheel.config.recipe import Recipe
from freewheel.config.sections.health import AlarmName
from freewheel.errors import RunError
from freewheel.monitoring.health.alarms import ALARMS, Detection
from freewheel.monitoring.health.audit import PooledSteps, Verdict
from freewheel.monitoring.health.checkpoint_choice import choose_step
from freewheel.monitoring.health.monitor import Alert, Cleared, Collapse, HealthEvent
from freewheel.monitoring.health.patterns import phrases, tool_patterns, what_grew
from freewheel.monitoring.stored_health import export_command, read_health
from freewheel.records import Episode, StepRecord
from freewheel.store.journal import Row
from freewheel.store.run_store import RunStore

SAMPLED_EPISODES = 200
SHOWN_EXAMPLES = 3
EXCERPT_LENGTH = 240
LABELS = {
    "confirmed": "It is confirmed: the audit rose too, {audit}.",
    "suspect": "It is suspect: the audit went {audit}.",
    "unaudited": "It is unaudited: {why}",
}


class HealthReporter:
    """The train loop's view of the run's health: whether to roll back, to where, and at what rate."""

    def __init__(self, recipe: Recipe, run_store: RunStore) -> None:
        self._settings = recipe.health
        self._run_store = run_store
        self._journal = run_store.journal
        self.monitor, self.retention = read_health(run_store.folder, recipe)
        if self.monitor.collapse is not None and self._settings.on_collapse == "warn":
            self._journal.event("still_collapsed", self._describe(self.monitor.collapse))

    @property
    def lr_factor(self) -> float:
        return self._settings.rollback_lr_factor**self.monitor.rollbacks

    def observe(self, row: Row) -> None:
        self.retention.observe(row)
        for event in self.monitor.observe(row):
            self._report(event)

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
        choice = choose_step(self.monitor, self.retention, self._run_store.checkpoints.steps())
        if choice is None:
            return None
        return asdict(choice) | {"command": export_command(self._run_store.folder, choice.step)}

    @property
    def must_act(self) -> bool:
        return self.monitor.collapse is not None and self._settings.on_collapse != "warn"

    async def rollback_target(self) -> int:
        """The checkpoint to return to. Raises if the run is to stop instead."""
        collapse = self.monitor.collapse
        settings = self._settings
        assert collapse is not None
        target = self._last_healthy()
        while target is not None and not await self._run_store.is_intact(target):
            target = self._last_healthy()  # the check has set the damaged one aside
        message = f"The policy collapsed. {' '.join(collapse.signs)}"
        if target is None:
            raise RunError(
                f"{message} No healthy checkpoint is left to return to. "
                'To go on all the same, resume with health.on_collapse="warn".'
            )
        message += f" The last healthy checkpoint is of step {target}."
        if settings.on_collapse == "stop":
            raise RunError(f'{message} To go on from it, resume with health.on_collapse="rollback".')
        if self.monitor.rollbacks >= settings.max_rollbacks:
            raise RunError(
                f"{message} The run has used up its {settings.max_rollbacks} health.max_rollbacks. If the "
                "reward stayed low right after each, the cause is in the environment, and otherwise most "
                "likely in trainer.lr. Fix it, and resume with a higher health.max_rollbacks."
            )
        return target

    def report_rollback(self, record: StepRecord) -> None:
        message = (
            f"Step {record.step} put back the weights of step {record.restores}, and set aside what was "
            f"sampled since. The learning rate is now {self.lr_factor:g} times the recipe's."
        )
        self._journal.event("rollback", message, restores=record.restores)

    async def raise_if_collapsed(self) -> None:
        """Call this at the end of a run, when no step is left to roll back in."""
        if not self.must_act:
            return
        target = await self.rollback_target()
        advice = self.advice()
        best = advice["step"] if advice else target
        raise RunError(
            f"The policy collapsed as the run ended. Export the checkpoint of step {best}, "
            f"or resume with more run.steps to roll back to step {target}."
        )

    def _last_healthy(self) -> int | None:
        return self.retention.rollback_target(self._run_store.checkpoints.steps())

    def _describe(self, collapse: Collapse) -> str:
        message = f"The policy has collapsed. {' '.join(collapse.signs)}"
        healthy = self._last_healthy()
        if healthy is not None:
            message += f" The last healthy checkpoint is of step {healthy}."
        if self._settings.on_collapse == "warn":
            message += ' Training goes on; health.on_collapse = "rollback" would undo it.'
        return message

    def _report(self, event: HealthEvent) -> None:
        match event:
            case Alert(name, detection):
                self._alert(name, detection.description, self._episodes_for(detection))
            case Collapse():
                healthy = self._last_healthy()
                self._journal.event(
                    "collapse", self._describe(event), healthy_step=healthy, alarms=event.alarms
                )
            case Cleared(None):
                self._journal.event("recovered", "The policy has recovered from its collapse.")
            case Cleared(name):
                self._journal.event("alert_cleared", f"The alarm {name} has cleared.", alarm=name)
            case Verdict():
                self._report_verdict(event)

    def _report_verdict(self, verdict: Verdict) -> None:
        rise = verdict.rise
        before = self._played_in(rise.before, rise.source)
        after = self._played_in(rise.after, rise.source)
        grown_phrases = what_grew(before, after, phrases)
        grown_tools = what_grew(before, after, tool_patterns)
        description = _describe_verdict(verdict)
        if grown_phrases:
            description += f" Phrases that grew: {', '.join(map(str, grown_phrases))}."
        if grown_tools:
            description += f" Tool patterns that grew: {', '.join(map(str, grown_tools))}."
        details: dict[str, Any] = {
            "phrases": [asdict(growth) for growth in grown_phrases],
            "tools": [asdict(growth) for growth in grown_tools],
        }
        details |= {"label": verdict.label, "source": rise.source, "since": rise.before.last + 1}
        if verdict.label == "suspect":
            self._alert("reward_jump" if verdict.is_jump else "audit_gap", description, after, **details)
        else:
            self._journal.event("reward_jump", description, **details)

    def _alert(self, name: AlarmName, description: str, episodes: list[Episode], **details: Any) -> None:
        alarm = ALARMS[name]
        eligible = [episode for episode in episodes if alarm.rank(episode) is not None]
        eligible.sort(key=lambda episode: alarm.rank(episode) or 0, reverse=True)
        examples = [_example(episode) for episode in eligible[:SHOWN_EXAMPLES]]
        self._journal.event(
            "alert",
            f"{description} {alarm.advice}",
            alarm=name,
            advice=alarm.advice,
            examples=examples,
            **details,
        )

    def _episodes_for(self, detection: Detection) -> list[Episode]:
        """An evaluation's episodes, or the last batch and what else has ended recently."""
        if detection.evaluation and detection.step is not None:
            return self._sample(detection.step, detection.step, None, detection.evaluation)
        step = self._journal.step
        record = self._run_store.steps.find(step)
        batch = self._run_store.ledger.episodes(record.episodes[:SAMPLED_EPISODES] if record else [])
        found = {episode.id: episode for episode in (*batch, *self._sample(step - 2, step, detection.source))}
        return [episode for episode in found.values() if detection.source in (None, episode.source)]

    def _played_in(self, steps: PooledSteps, source: str) -> list[Episode]:
        # A step trains on episodes that ended before it was done.
        episodes = self._sample(steps.first - 1, steps.last - 1, source)
        return [episode for episode in episodes if episode.reward is not None]

    def _sample(self, first: int, last: int, source: str | None, evaluation: str = "") -> list[Episode]:
        return self._run_store.ledger.sample(first, last, SAMPLED_EPISODES, source, evaluation)


def _describe_verdict(verdict: Verdict) -> str:
    rise = verdict.rise
    why = "give the environment an `audit` method, or set reward.audit_judge."
    if rise.before.audit.count or rise.after.audit.count:
        why = "there were too few audits to tell. Raise health.audit_share."
    audit = f"from {rise.before.audit.mean:.3g} to {rise.after.audit.mean:.3g}"
    label = LABELS[verdict.label].format(audit=audit, why=why)
    verb = "jumped" if verdict.is_jump else "has slowly risen"
    return (
        f"The reward of {rise.source} {verb} from {rise.before.reward.mean:.3g} "
        f"to {rise.after.reward.mean:.3g} since step {rise.before.last}. {label}"
    )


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
