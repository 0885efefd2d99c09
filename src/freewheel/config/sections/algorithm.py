"""The `[algorithm]` section. A preset is a set of defaults for its parts."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from freewheel.config.sections.base import Amount, Count, Positive, PositiveAmount, Section, Share
from freewheel.errors import suggest

ADVANTAGES = ("group", "leave-one-out", "reinforce++", "gae", "segment-value")
OBJECTIVES = ("clipped", "unclipped", "decoupled", "ewma", "gspo", "cispo")

_GRPO = {"advantage": "group", "divide_by_std": True}
PRESETS: dict[str, dict[str, Any]] = {
    "ppo": {"advantage": "gae"},
    "grpo": _GRPO | {"normalizer": "sequence"},
    "dr-grpo": {"advantage": "group", "normalizer": "constant"},
    "rloo": {"advantage": "leave-one-out", "normalizer": "constant"},
    "reinforce++": {"advantage": "reinforce++"},
    "dapo": _GRPO | {"clip_high": 0.28, "filter_groups": True, "overlong_penalty": 1.0},
    "gspo": _GRPO | {"objective": "gspo", "clip_low": 3e-4, "clip_high": 4e-4, "normalizer": "sequence"},
    "cispo": _GRPO | {"objective": "cispo"},
    "decoupled-ppo": _GRPO | {"objective": "decoupled"},
    "ppo-ewma": _GRPO | {"objective": "ewma"},
    "m2po": _GRPO | {"objective": "unclipped", "correction": "m2po"},
}
DEFAULT_PRESET = "grpo"
APART_FROM_PRESETS = ("entropy_bonus", "kl_weight", "reference", "filter_groups", "shuffle_rewards")
"""What a recipe's file keeps when an override names another preset."""
FORMER_DEFAULTS = {"gae_lambda": 0.95}
"""A stored run's recipe and steps hold every key, also those that its algorithm doesn't use."""


def preset_name(table: Mapping[str, Any]) -> str:
    """An advantage of the user's choice doesn't get the parts that belong to the default's."""
    return str(table.get("name", "ppo" if "advantage" in table else DEFAULT_PRESET))


def is_plugin(part: str) -> bool:
    return part.rpartition(":")[0].endswith(".py")


class AlgorithmSettings(Section):
    name: str = DEFAULT_PRESET
    """A [preset](algorithms.md#presets). Its parts replace the defaults below, and any key that you set
    replaces its part. If you set `advantage` and no name, it is `"ppo"`."""

    advantage: str = "gae"
    """An [advantage](algorithms.md#advantages), or `file.py:function`."""
    divide_by_std: bool = False
    """Divide a group's advantages by its sample deviation."""
    gamma: Share = 1.0
    """For `"gae"`: the discount for each action token."""
    gae_lambda: Share = 1.0
    """For `"gae"`. A reward reaches an action n tokens earlier with this to the power n, so
    [a lower value](algorithms.md#credit-for-early-turns) loses the early turns of long episodes."""

    objective: str = "clipped"
    """An [objective](algorithms.md#objectives), or `file.py:function`."""
    clip_low: Share = 0.2
    """The ratio is clipped at 1 minus this."""
    clip_high: Amount = 0.2
    """And at 1 plus this."""
    cispo_cap: Annotated[float, Field(ge=1)] = 5.0
    """For `"cispo"`: the cap on the ratio."""
    ewma_beta: Annotated[float, Field(ge=0, lt=1)] = 0.889
    """For `"ewma"`: the decay of the moving average."""

    correction: Literal["none", "truncate", "mask", "sequence-mask", "m2po"] = "none"
    """A [correction](algorithms.md#corrections) for off-policy data."""
    correction_level: Literal["token", "sequence", "geometric"] = "token"
    """Take its ratio by token, as a product over the sequence, or as that product's geometric mean."""
    correction_low: Share = 0.5
    """The lower end of the band of `"mask"`."""
    correction_high: Annotated[float, Field(ge=1)] = 2.0
    """The upper end of that band, and the cap of `"truncate"`."""
    sequence_mask_limit: Amount = 0.5
    """For `"sequence-mask"`."""
    m2po_limit: PositiveAmount = 0.04
    """For `"m2po"`."""

    normalizer: Literal["token", "sequence", "constant"] = "token"
    """What [a token's loss is divided by](algorithms.md#normalisers)."""
    normalizer_tokens: Positive | None = None
    """For `"constant"`. Without it, `rollout.max_turn_tokens`."""

    value_clip: PositiveAmount = 0.2
    """How far the critic's value may move before its error is clipped."""
    value_weight: Amount = 0.5
    """The loss adds this times the larger of the clipped and unclipped squared errors."""
    value_head: str | None = None
    """Start from this `value_head.safetensors`, or from the one in this folder."""
    critic_warmup_steps: Count = 0
    """For so many steps only the value head trains. They count toward `trainer.warmup_steps`."""

    entropy_bonus: Amount = 0.0
    """Times each action's entropy, over the whole vocabulary."""
    kl_weight: Amount = 0.0
    """Times `r - 1 - log r`, for `r` the reference's probability over the policy's."""
    reference: str | None = None
    """A hub name or folder with the same tokenizer, loaded beside the trainer. Without it, the starting
    model."""

    segment_tokens: Positive | None = None
    """Cut episodes into [segments](algorithms.md#compaction) of up to so many new tokens."""
    divide_by_segments: bool = False
    """Divide the advantage by the episode's number of segments."""

    overlong_penalty: Amount = 0.0
    """Subtract this from the reward, in a ramp toward `max_turn_tokens` or `max_episode_tokens`, whichever is
    nearer. Filtering and metrics see the reward without it."""
    overlong_share: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The last share of that limit, which the ramp covers."""
    filter_groups: bool = False
    """Dynamic sampling: replace groups whose rewards are all equal."""
    shuffle_rewards: bool = False
    """Shuffle the rewards within each batch: a control that should not learn."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        name = preset_name(given)
        if name not in PRESETS:
            raise ValueError(f"there is no preset named '{name}'. {suggest(name, PRESETS)}")
        return PRESETS[name] | {"name": name} | given

    @field_validator("advantage", "objective")
    @classmethod
    def _is_known(cls, part: str, info: Any) -> str:
        known = ADVANTAGES if info.field_name == "advantage" else OBJECTIVES
        if part not in known and not is_plugin(part):
            raise ValueError(
                f"there is none named '{part}'. {suggest(part, known)} For your own, write file.py:function."
            )
        return part

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        for is_wrong, reason in self._conflicts():
            if is_wrong:
                raise ValueError(reason)
        for keys, is_used, user in self._uses():
            for key in keys:
                default = type(self).model_fields[key].default
                unset = (default, PRESETS[self.name].get(key, default), FORMER_DEFAULTS.get(key, default))
                if not is_used and getattr(self, key) not in unset:
                    raise ValueError(f"{key} would have no effect: it is only for {user}. Leave it out.")
        return self

    @property
    def has_critic(self) -> bool:
        return self.advantage in ("gae", "segment-value")

    @property
    def weighs_by_correction(self) -> bool:
        return self.correction in ("truncate", "mask")

    @property
    def has_proximal_policy(self) -> bool:
        """Whether the trust region is centred on a policy other than the sampler."""
        return self.objective in ("decoupled", "ewma") or self.weighs_by_correction

    @property
    def learns_from_ties(self) -> bool:
        """Whether a group whose rewards are all equal still gives a gradient, in any batch."""
        return (
            self.has_critic
            or is_plugin(self.advantage)
            or is_plugin(self.objective)
            or bool(self.entropy_bonus or self.kl_weight)
        )

    def _conflicts(self) -> Iterator[tuple[bool, str]]:
        is_gspo = self.objective == "gspo"
        yield (
            is_gspo and self.advantage == "gae",
            'objective "gspo" has one advantage for a sequence, but "gae" has one for each token. '
            'Use a group advantage, or objective = "clipped".',
        )
        yield (
            is_gspo and self.correction == "m2po",
            'correction "m2po" drops single tokens by their own ratio, which "gspo" never uses. '
            'Use objective = "unclipped".',
        )
        yield (
            self.advantage == "gae" and self.segment_tokens is not None,
            '"gae" runs across a whole episode, so it can\'t be cut by segment_tokens. '
            'For compacted PPO, set advantage = "segment-value".',
        )
        yield (
            self.advantage == "segment-value" and self.segment_tokens is None,
            'advantage "segment-value" needs segments. Set segment_tokens.',
        )

    def _uses(self) -> Iterator[tuple[tuple[str, ...], bool, str]]:
        clips = self.objective in ("clipped", "decoupled", "ewma", "gspo")
        yield ("divide_by_std",), self.advantage in ("group", "leave-one-out"), '"group" and "leave-one-out"'
        yield ("gamma", "gae_lambda"), self.advantage == "gae", 'advantage "gae"'
        yield ("clip_low", "clip_high"), clips, "objectives that clip"
        yield ("cispo_cap",), self.objective == "cispo", 'objective "cispo"'
        yield ("ewma_beta",), self.objective == "ewma", 'objective "ewma"'
        yield (
            ("correction_level", "correction_high"),
            self.weighs_by_correction,
            'corrections "truncate" and "mask"',
        )
        yield ("correction_low",), self.correction == "mask", 'correction "mask"'
        yield ("sequence_mask_limit",), self.correction == "sequence-mask", 'correction "sequence-mask"'
        yield ("m2po_limit",), self.correction == "m2po", 'correction "m2po"'
        yield ("normalizer_tokens",), self.normalizer == "constant", 'normalizer "constant"'
        yield ("value_clip", "value_weight", "value_head", "critic_warmup_steps"), self.has_critic, "a critic"
        yield ("reference",), self.kl_weight > 0, "a kl_weight above 0"
        yield ("divide_by_segments",), self.segment_tokens is not None, "an episode that segment_tokens cuts"
        yield ("overlong_share",), self.overlong_penalty > 0, "an overlong_penalty above 0"
