"""A run's health as its logs tell it, and the checkpoint that a command takes from it."""

import shlex

from freewheel.config.loading import load_recipe
from freewheel.config.recipe import Recipe
from freewheel.errors import InputError
from freewheel.monitoring.health.checkpoint_choice import CheckpointChoice, choose_step, describe_flaw
from freewheel.monitoring.health.monitor import Collapse, HealthMonitor
from freewheel.monitoring.health.retention import Retention
from freewheel.store.files import read_lines
from freewheel.store.folder import RunFolder


def read_health(folder: RunFolder, recipe: Recipe) -> tuple[HealthMonitor, Retention]:
    monitor = HealthMonitor(recipe)
    retention = Retention(monitor, recipe)
    for row in read_lines(folder.metrics):
        retention.observe(row)
        monitor.observe(row)
    monitor.collapse = monitor.collapse or _reported_collapse(folder, recipe, monitor)
    return monitor, retention


def choose_checkpoint(folder: RunFolder, step: int | None = None, *, best: bool = False) -> CheckpointChoice:
    """The one to use, or the healthy one with the highest score, or the step that is named."""
    if best and step is not None:
        raise InputError("Give --best or --step, not both.")
    steps = folder.checkpoints.steps()
    if not steps:
        raise InputError(f"{folder.path} has no checkpoint yet.")
    monitor, retention = read_health(folder, load_recipe(folder.recipe, runs_episodes=False))
    monitor.conclude()
    if step is not None:
        flaw = describe_flaw(monitor, step)
        return CheckpointChoice(step, f"The checkpoint of step {step} {flaw}." if flaw else "")
    if best:
        step = retention.best(steps)
        if step is None:
            raise InputError(
                f"{folder.path} has no best checkpoint: none has a score that can be trusted. Use --step."
            )
        ranking = retention.ranking
        return CheckpointChoice(
            step, f"Step {step} has the highest {ranking.metric}: {ranking.scores[step].value:.3f}."
        )
    choice = choose_step(monitor, retention, steps)
    if choice is None:
        raise InputError(
            f"{folder.path} has no healthy checkpoint: the newest {describe_flaw(monitor, steps[-1])}. "
            f"To take one all the same, name it with --step. It has: {', '.join(map(str, steps))}."
        )
    return choice


def export_command(folder: RunFolder, step: int) -> str:
    out = f"./{folder.path.name}-step-{step}"
    return shlex.join(["freewheel", "export", str(folder.path), out, "--step", str(step)])


def _reported_collapse(folder: RunFolder, recipe: Recipe, monitor: HealthMonitor) -> Collapse | None:
    """One that the metrics no longer show, since a resume has removed its evaluation, say."""
    kinds = ("collapse", "recovered", "rollback")
    events = [event for event in read_lines(folder.events) if event.get("kind") in kinds]
    if not events or events[-1]["kind"] != "collapse":
        return None
    event = events[-1]
    ignored = recipe.health.ignore
    is_dismissed = any(alarm in ignored for alarm in event.get("alarms", ignored))
    if is_dismissed or event["step"] > monitor.step or monitor.has_had_collapse_at(event["step"]):
        return None
    last_good = event.get("healthy_step") or 0
    signs = [f"That was reported at step {event['step']}."]
    return Collapse(signs, event.get("alarms", []), last_good, first_bad=last_good + 1, losses=None)
