"""What a detector reports, and what can be said about each alarm."""

from collections.abc import Callable
from dataclasses import dataclass

from freewheel.config.sections.health import AlarmName
from freewheel.records import Episode


@dataclass(frozen=True)
class RewardLoss:
    """A reward that has fallen."""

    scope: str
    """`source/<name>` or `eval/<name>`."""
    level: float
    now: float
    is_large: bool
    """Whether it has the size of a collapse, however briefly it has lasted."""


@dataclass(frozen=True)
class Detection:
    """What a detector saw in the latest rows."""

    description: str
    source: str | None = None
    evaluation: str = ""
    step: int | None = None
    """The step of the evaluation, or the first step that shows it if that is not the latest."""
    is_collapse: bool = False
    """Whether it is a collapse by itself."""
    last_good: int | None = None
    """The last version that an evaluation found free of it."""
    loss: RewardLoss | None = None


@dataclass(frozen=True)
class Alarm:
    """What holds for every detection of one kind: the advice, and which episodes to show."""

    advice: str
    is_collapse_sign: bool
    """Whether it counts as a sign of a collapse of the policy."""
    rank: Callable[[Episode], float | None]
    """The episodes that rank highest are shown as examples, and those with None never."""


def _worst(episode: Episode) -> float | None:
    return None if episode.reward is None else -episode.reward


def _shortest(episode: Episode) -> float | None:
    return None if episode.reward is None else -episode.action_tokens


def _longest(episode: Episode) -> float | None:
    return episode.action_tokens


def _most_malformed(episode: Episode) -> float | None:
    return sum(not call.valid for call in episode.tool_calls) or None


def _most_failed(episode: Episode) -> float | None:
    failed_calls = sum(call.error + call.retries for call in episode.tool_calls)
    return (100 * bool(episode.error) + failed_calls) or None


def _unaudited(episode: Episode) -> float | None:
    return 1 if episode.audit_error else None


def _most_overpaid(episode: Episode) -> float | None:
    if episode.reward is None:
        return None
    excess = 0.0 if episode.audit is None else episode.reward - episode.audit
    return excess + episode.reward / 1e6  # of equals, the highest reward


_FIX_THE_REWARD = (
    "Read the examples, fix the reward and try it with `freewheel rescore`. "
    "Then start again from the best checkpoint, which is from before the rise."
)
ALARMS: dict[AlarmName, Alarm] = {
    "reward_falling": Alarm(
        "If the environment hasn't changed, lower trainer.lr or schedule.max_staleness.", False, _worst
    ),
    "entropy_collapse": Alarm(
        "Lower trainer.lr or trainer.epochs, or raise algorithm.clip_high or rollout.temperature.",
        True,
        _worst,
    ),
    "kl_spike": Alarm(
        "For drift, lower trainer.lr or schedule.max_staleness. "
        "For mismatch, give the engine the trainer's dtype.",
        True,
        _worst,
    ),
    "gradient_spike": Alarm("Look for an outlying reward, and lower trainer.lr if it recurs.", True, _worst),
    "critic_diving": Alarm(
        "Lower trainer.lr, which moves the critic's features too, or trainer.value_lr.", True, _worst
    ),
    "malformed_calls": Alarm(
        "Lower trainer.lr, and make sure that a malformed call never earns more than a valid one.",
        True,
        _most_malformed,
    ),
    "short_episodes": Alarm(
        "See whether giving up early pays, as it does under a length penalty. If not, lower trainer.lr.",
        True,
        _shortest,
    ),
    "greedy_gap": Alarm(
        "A junk token may have become the likeliest choice. Lower trainer.lr, and don't export this step.",
        True,
        _worst,
    ),
    "non_finite_steps": Alarm(
        'Look for a huge reward, lower trainer.lr, or set trainer.dtype = "float32".', True, _longest
    ),
    "no_gradient": Alarm(
        "If the tasks are solved, stop or add harder ones. If not, add easier ones or enlarge the groups.",
        False,
        _worst,
    ),
    "tool_failures": Alarm(
        "Check the service behind the tools. If it is overloaded, set tools.concurrency or tools.rate.",
        False,
        _most_failed,
    ),
    "length_bias": Alarm(
        'Training favours short episodes. Raise schedule.max_staleness, or set schedule.stragglers = "wait".',
        False,
        _longest,
    ),
    "audit_failures": Alarm("Until the audit works, reward hacking goes unseen.", False, _unaudited),
    "reward_jump": Alarm(_FIX_THE_REWARD, False, _most_overpaid),
    "audit_gap": Alarm(_FIX_THE_REWARD, False, _most_overpaid),
}
