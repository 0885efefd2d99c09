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
    on_collapse: Literal["warn", "stop", "rollback"] = "rollback"
    """See [collapse and rollback](stability.md#collapse-and-rollback)."""
    max_rollbacks: Count = 3
    """The next collapse fails the run."""
    rollback_lr_factor: Annotated[float, Field(gt=0, le=1)] = 0.5
    """Each rollback multiplies the learning rate by this."""
    ignore: list[AlarmName] = Field(default_factory=list)
    """[Alarms](stability.md#alarms) to turn off."""
    audit_share: Share = 0.2
    """The share of episodes that get an [audit](stability.md#reward-hacking)."""
    max_mismatch: PositiveAmount | None = None
    """The limit of [the mismatch check](stability.md#the-mismatch-check). Without it, 1e-4 in fp32 and
    otherwise 0.02."""
    max_restarts: Count = 5
    """For each worker, within 10 steps."""
    stall_seconds: PositiveAmount = 600.0
    """After so long without progress, [the watchdog](stability.md#supervision) acts."""
    webhook: Annotated[str, Field(pattern=r"^https?://[^\s/]+")] | None = None
    """The URL of [the webhook](stability.md#the-webhook)."""
