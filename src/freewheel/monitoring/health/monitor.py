"""Tracks which alarms are open, whether they amount to a collapse, and which versions are healthy."""

import math
from dataclasses import dataclass
from statistics import fmean, median

from freewheel.config.recipe import Recipe
from freewheel.config.sections.health import AlarmName
from freewheel.monitoring.health.alarms import ALARMS, Detection, RewardLoss
from freewheel.monitoring.health.audit import AuditMonitor, Verdict
from freewheel.monitoring.health.detectors import DETECTORS
from freewheel.monitoring.health.history import History, Row, changed_scopes, is_trustworthy
from freewheel.monitoring.health.reward_history import COLLAPSE_STEPS

ROLLED_BACK = "health/rolled_back_to"
LARGEST = 1e100
"""Metrics are clamped to this, so that their squares don't overflow."""
EXPLAINED_BY_OUTAGE = ("reward_falling", "greedy_gap", "short_episodes", "critic_diving", "entropy_collapse")
QUIET_STEPS = 10
"""An alarm closes after so many steps without a detection."""
DETECTION_STEPS = 3
"""By how many steps, staleness aside, a detection can trail the update that caused it."""
RECOVERY_STEPS = 10


@dataclass
class Alert:
    """An alarm that is open."""

    name: AlarmName
    detection: Detection
    last_good: int
    first_bad: int
    """The first version that is known to have it."""
    seen_at: int


@dataclass(frozen=True)
class Collapse:
    """A collapse of the policy that has been neither rolled back nor recovered from."""

    signs: list[str]
    alarms: list[AlarmName]
    last_good: int
    first_bad: int
    """The versions between these two count as collapsed, unless their evaluation is good."""
    losses: list[RewardLoss] | None
    """The rewards that must come back for it to be over. None if they are unknown."""


@dataclass(frozen=True)
class UnhealthyVersions:
    """Versions that collapsed, or that a rollback undid."""

    versions: range
    first_bad: int


@dataclass(frozen=True)
class Cleared:
    """An alarm has closed, or a collapse has ended."""

    name: AlarmName | None
    """None for the collapse."""


HealthEvent = Alert | Collapse | Cleared | Verdict


class HealthMonitor:
    """Is given every row of metrics in order, and returns what each changes about the run's health."""

    def __init__(self, recipe: Recipe) -> None:
        self._history = History(recipe)
        self._ignored = recipe.health.ignore
        self._lag = recipe.schedule.staleness_bound + DETECTION_STEPS
        self._audits = {f"source/{source.name}": AuditMonitor(source.name) for source in recipe.source}
        self._main_evaluation = recipe.eval[0].name if recipe.eval else None
        self._unhealthy: list[UnhealthyVersions] = []
        self._well_evaluated: set[int] = set()
        self._changed_in_collapse: dict[str, list[Row]] = {}
        """For each scope that was changed during the open collapse, its first rows since."""
        self._is_outage = False
        self.step = 0
        self.alerts: dict[AlarmName, Alert] = {}
        self.collapse: Collapse | None = None
        self.restored: list[int] = []
        """The version that each rollback put back."""

    @property
    def rollbacks(self) -> int:
        return len(self.restored)

    def observe(self, row: Row) -> list[HealthEvent]:
        row = {key: max(-LARGEST, min(LARGEST, value)) for key, value in row.items()}
        if ROLLED_BACK in row:
            self._roll_back(row["step"], int(row[ROLLED_BACK]))
            return self._apply_changes(row)
        events = self._apply_changes(row)
        if "train/episodes" not in row:
            return [*events, *self._observe_evaluation(row)]
        self.step = row["step"]
        self._history.add_step(row)
        verdicts = self._not_ignored([audit.observe(row) for audit in self._audits.values()])
        return [*events, *self._detect(list(DETECTORS)), *self._diagnose(), *verdicts]

    def conclude(self) -> list[Verdict]:
        """At the run's end, label the jumps that were still waiting for audits."""
        return self._not_ignored([audit.conclude() for audit in self._audits.values()])

    def is_healthy(self, version: int) -> bool:
        """Whether it is from no collapse, and was not undone by a rollback."""
        limits = [unhealthy.first_bad for unhealthy in self._unhealthy if version in unhealthy.versions]
        if self.collapse is not None and version > self.collapse.last_good:
            limits.append(self.collapse.first_bad)
        return not limits or (version < min(limits) and version in self._well_evaluated)

    def has_had_collapse_at(self, step: int) -> bool:
        """Whether one that is over, or was rolled back, came near this step."""
        return any(
            unhealthy.versions.start - self._lag <= step <= unhealthy.versions.stop
            for unhealthy in self._unhealthy
        )

    def is_suspect(self, version: int) -> bool:
        if {"reward_jump", "audit_gap"} <= set(self._ignored):
            return False
        return any(audit.is_suspect(version) for audit in self._audits.values())

    def is_falling(self, version: int) -> bool:
        """Whether it is from a fall in reward that goes on, and is no collapse or not one yet."""
        return any(
            version > alert.last_good and not (version < alert.first_bad and version in self._well_evaluated)
            for alert in self._current_signs()
            if alert.detection.loss and not self.has_adaptive_tasks(alert.detection.loss.scope)
        )

    def has_adaptive_tasks(self, scope: str) -> bool:
        """Whether a curriculum or self-play picks its tasks, so that its scores don't rank the versions."""
        sources = self._history.rewards_by_source.items()
        return any(
            reward_history.is_adaptive and scope in ("train", f"source/{name}")
            for name, reward_history in sources
        )

    @property
    def fallbacks(self) -> list[int]:
        """The versions that a collapse, now or at the next row, could send the run back to at the latest."""
        if self.collapse is not None:
            return [self.collapse.last_good]
        history = self._history
        greedy_rows = [history.evaluations[name] for name in history.greedy]
        evaluated = [rows[-1]["step"] for rows in greedy_rows if rows]
        peaks = [
            reward_history.peak_step - self._lag
            for reward_history in history.rewards_by_source.values()
            if reward_history.peak_step
        ]
        sudden = self.step - COLLAPSE_STEPS - self._lag
        return [sudden, *evaluated, *peaks, *(alert.last_good for alert in self._signs())]

    @property
    def decided_through(self) -> int:
        """No version up to this one can still turn out to be collapsed or suspect."""
        undecided = (audit.undecided_since for audit in self._audits.values())
        return min(*self.fallbacks, *(since - 1 for since in undecided if since is not None), self.step)

    def _observe_evaluation(self, row: Row) -> list[HealthEvent]:
        scored = [
            name
            for name in self._history.evaluations
            if f"eval/{name}/reward" in row and is_trustworthy(row, name)
        ]
        if self._main_evaluation in scored:
            key = f"eval/{self._main_evaluation}/reward"
            scores = [*self._history.values(key), row[key]]
            if row[key] > max(scores) - 0.1 * (max(scores) - min(scores)):
                self._well_evaluated.add(row["step"])
        if any(row["step"] in unhealthy.versions for unhealthy in self._unhealthy):
            return []
        for name in scored:
            self._history.evaluations[name].append(row)
        return [*self._detect(["greedy_gap"]), *self._diagnose()]

    def _detect(self, names: list[AlarmName]) -> list[HealthEvent]:
        events: list[HealthEvent] = []
        for name in names:
            if name in self._ignored:
                continue
            detection = DETECTORS[name](self._history)
            alert = self.alerts.get(name)
            if detection is None:
                if alert and self.step - alert.seen_at >= QUIET_STEPS:
                    del self.alerts[name]
                    events.append(Cleared(name))
                continue
            shown_at = self.step if detection.step is None else detection.step
            last_good = max(0, shown_at - self._lag if detection.last_good is None else detection.last_good)
            if alert:
                alert.detection = detection
                alert.seen_at = self.step
                alert.last_good = min(alert.last_good, last_good)
            else:
                # Noise can make a sudden fall seem to have begun a few steps early.
                first_bad = shown_at if detection.evaluation else min(self.step, shown_at + self._lag)
                self.alerts[name] = Alert(name, detection, last_good, first_bad, self.step)
                events.append(self.alerts[name])
        return events

    def _signs(self) -> list[Alert]:
        return [
            alert
            for alert in self.alerts.values()
            if ALARMS[alert.name].is_collapse_sign or alert.name == "reward_falling"
        ]

    def _current_signs(self) -> list[Alert]:
        return [alert for alert in self._signs() if alert.seen_at == self.step]

    def _diagnose(self) -> list[HealthEvent]:
        """One odd metric is an alert. A collapse takes lost reward and a second sign, or one severe sign."""
        current = self._current_signs()
        if self.collapse is not None:
            losses = self.collapse.losses
            if losses is None:
                return []
            # Each is looked at, since the first look after a change notes the level to compare with.
            recovered = [self._has_recovered(loss) for loss in losses]
            if current or not all(recovered):
                return []
            self._unhealthy.append(
                UnhealthyVersions(range(self.collapse.last_good + 1, self.step), self.collapse.first_bad)
            )
            self.collapse = None
            return [Cleared(None)]
        # Tools that fail lose reward too, and no rollback would fix that.
        self._is_outage = "tool_failures" in self.alerts or (
            self._is_outage and "reward_falling" in self.alerts
        )
        is_harmed = any(alert.detection.loss for alert in current)
        if any(alert.detection.is_collapse for alert in current) or (is_harmed and len(self._signs()) > 1):
            return self._declare_collapse()
        return []

    def _declare_collapse(self) -> list[HealthEvent]:
        signs = self._signs()
        if self._is_outage and all(alert.name in EXPLAINED_BY_OUTAGE for alert in signs):
            return []
        self._changed_in_collapse.clear()
        self.collapse = Collapse(
            signs=[alert.detection.description for alert in signs],
            alarms=[alert.name for alert in signs],
            last_good=min(alert.last_good for alert in signs),
            first_bad=min(alert.first_bad for alert in signs),
            losses=[alert.detection.loss for alert in signs if alert.detection.loss],
        )
        return [self.collapse]

    def _has_recovered(self, loss: RewardLoss) -> bool:
        key = f"{loss.scope}/reward"
        count = 1 if loss.scope.startswith("eval/") else RECOVERY_STEPS
        rows = self._history.rows(key)
        if len(rows) < count:
            return False
        now: float = median(row[key] for row in rows[-count:])
        size = loss.level - loss.now
        is_back = now >= loss.level - size / 4
        first_rows = self._changed_in_collapse.get(loss.scope)
        if first_rows is None:
            return is_back
        # A changed reward may pay the collapsed policy as much as the old one paid the healthy one.
        if not first_rows:
            first_rows += rows[:count]
        rise: float = now - median(row[key] for row in first_rows)
        error = math.sqrt(fmean(row.get(f"{key}_error", 0.0) ** 2 for row in (*first_rows, *rows[-count:])))
        return is_back and rise > max(size / 2, 6 * error / math.sqrt(count))

    def _roll_back(self, step: int, version: int) -> None:
        first_bad = version if self.collapse is None else self.collapse.first_bad
        self._unhealthy.append(UnhealthyVersions(range(version + 1, step), first_bad))
        self._history.rewind(version)
        for audit in self._audits.values():
            audit.rewind(version, step)
        self.step = step
        self.collapse = None
        self.restored.append(version)
        self.alerts.clear()
        self._is_outage = False

    def _apply_changes(self, row: Row) -> list[HealthEvent]:
        """A resume has changed a reward or its tasks, so the old levels say nothing about the new."""
        scopes = changed_scopes(row, self._history.scopes)
        losses = [alert.detection.loss for alert in self._current_signs() if alert.detection.loss]
        # A fall that was still being confirmed could never be seen again.
        fallen = {loss.scope for loss in losses if loss.is_large and loss.scope in scopes}
        events = self._declare_collapse() if fallen and self.collapse is None else []
        if self.collapse is None:
            # Failing tools may explain the fall or be part of it. Only the old level can show which.
            scopes = [scope for scope in scopes if scope not in fallen]
        for scope in scopes:
            self._history.forget(scope, row["step"])
            self._changed_in_collapse[scope] = []
            if scope in self._audits:
                self._audits[scope].restart()
        return events

    def _not_ignored(self, verdicts: list[Verdict | None]) -> list[Verdict]:
        return [
            verdict
            for verdict in verdicts
            if verdict and ("reward_jump" if verdict.is_jump else "audit_gap") not in self._ignored
        ]
