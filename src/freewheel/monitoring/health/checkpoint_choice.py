"""Which checkpoint a command takes when the user names none, and why."""

from collections.abc import Sequence
from dataclasses import dataclass

from freewheel.monitoring.health.monitor import HealthMonitor
from freewheel.monitoring.health.retention import Ranking, Retention


@dataclass(frozen=True)
class CheckpointChoice:
    """A checkpoint to use, and why."""

    step: int
    reason: str
    """Whole sentences, for the user."""


def choose_step(
    monitor: HealthMonitor, retention: Retention, steps: Sequence[int]
) -> CheckpointChoice | None:
    """The best healthy checkpoint. The newest counts as that unless another beats it by more than chance.

    The highest of many noisy scores is partly luck, and the newest has had the most training.
    """
    usable = [step for step in steps if retention.is_usable(step)]
    if not usable:
        return None
    ranking = retention.ranking
    newest = max(steps)
    best = None if monitor.has_adaptive_tasks(ranking.scope) else retention.best(usable)
    if newest not in usable:
        flaw = f"The newest checkpoint, of step {newest}, {describe_flaw(monitor, newest)}."
        if best is None:
            return CheckpointChoice(max(usable), f"{flaw} Step {max(usable)} is the last healthy one.")
        return CheckpointChoice(
            best, f"{flaw} Step {best} is the best healthy one, with {_score(ranking, best)}."
        )
    if best is None:
        return CheckpointChoice(newest, f"Step {newest} is the newest checkpoint.")
    if best == newest:
        return CheckpointChoice(
            best, f"Step {best} is the newest checkpoint and the best, with {_score(ranking, best)}."
        )
    latest = max(
        (step for step in ranking.scores if step <= newest and monitor.is_healthy(step)), default=best
    )
    if ranking.period(best) != ranking.period(newest):
        comparison = f"Step {best} was the best before the reward or the tasks changed."
    elif ranking.scores[best].beats(ranking.scores[latest]):
        later = f"By step {latest} that had fallen to {ranking.scores[latest].value:.3f}."
        return CheckpointChoice(
            best, f"Step {best} is the best checkpoint, with {_score(ranking, best)}. {later}"
        )
    else:
        comparison = f"Step {best}, with {_score(ranking, best)}, is not measurably better."
    return CheckpointChoice(newest, f"Step {newest} is the newest checkpoint. {comparison}")


def describe_flaw(monitor: HealthMonitor, step: int) -> str | None:
    """The rest of a sentence about a checkpoint, or None if it is healthy."""
    if not monitor.is_healthy(step):
        return "is from a collapse of the policy"
    if monitor.is_suspect(step):
        return "is suspect: its reward rose and the audit didn't"
    if monitor.is_falling(step):
        return "is from a fall in reward that has not ended"
    return None


def _score(ranking: Ranking, step: int) -> str:
    return f"{ranking.metric} {ranking.scores[step].value:.3f}"
