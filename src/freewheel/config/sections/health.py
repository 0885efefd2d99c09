"""The `[health]` section."""

from typing import Annotated, Literal

from pydantic import Field

from freewheel.config.sections.base import Count, PositiveAmount, Section, Share

AlarmName = Literal[
    "reward_falling",
    "entropy_collapse",
    "kl_spike",
    "gradient_spike",
    "critic_diving",
    "malformed_calls",
    "short_episodes",
    "greedy_gap",
    "non_finite_steps",
    "no_gradient",
    "tool_failures",
    "length_bias",
    "audit_failures",
    "reward_jump",
    "audit_gap",
]


class HealthSettings(Section):
    """How a run detects and handles [bad training](alarms.md) and [failed
    workers](stability.md#supervision)."""

    on_collapse: Literal["warn", "stop", "rollback"] = "rollback"
    """What happens when [training collapses](alarms.md#collapse-and-rollback)."""
    max_rollbacks: Count = 3
    """After this many rollbacks, the next collapse fails the run."""
    rollback_lr_factor: Annotated[float, Field(gt=0, le=1)] = 0.5
    """Each rollback multiplies the learning rate by this."""
    ignore: list[AlarmName] = Field(default_factory=list)
    """The [alarms](alarms.md#alarms) to turn off."""
    audit_share: Share = 0.2
    """The share of episodes that get an [audit](alarms.md#reward-hacking)."""
    max_mismatch: PositiveAmount | None = None
    """The largest KL divergence that passes [the mismatch check](stability.md#the-mismatch-check). The
    default is 1e-4 in fp32, and 0.02 otherwise."""
    max_restarts: Count = 5
    """How many times a worker can be restarted within 10 steps before the run fails."""
    stall_seconds: PositiveAmount = 600.0
    """[The watchdog](stability.md#the-watchdog) acts after this many seconds without progress."""
    webhook: Annotated[str, Field(pattern=r"^https?://[^\s/]+")] | None = None
    """The URL of [a webhook](alarms.md#the-webhook) that is told of alerts, restarts and the run's end."""
