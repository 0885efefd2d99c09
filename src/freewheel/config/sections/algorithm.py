"""The `[algorithm]` section. A preset is a set of defaults for its parts."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import Field, ValidationInfo, field_validator, model_validator

from freewheel.config.algorithm_registry import ADVANTAGES, OBJECTIVES, AdvantageSpec, ObjectiveSpec
from freewheel.config.sections.base import Amount, Count, Positive, PositiveAmount, Section, Share
from freewheel.config.sections.rollout import MAX_SUPPORT
from freewheel.errors import suggest

Hint: TypeAlias = Literal["none", "demonstration", "reference", "sibling"]

_GRPO = {"advantage": "group", "divide_by_std": True}
PRESETS: dict[str, dict[str, Any]] = {
    "ppo": {"advantage": "gae"},
    "grpo": _GRPO | {"normalizer": "sequence"},
    "dr-grpo": {"advantage": "group", "normalizer": "constant"},
    "rloo": {"advantage": "leave-one-out", "normalizer": "constant"},
    "reinforce++": {"advantage": "reinforce++"},
    "maxrl": {"advantage": "maxrl"},
    "dapo": _GRPO | {"clip_high": 0.28, "filter_groups": True, "overlong_penalty": 1.0},
    "gspo": _GRPO | {"objective": "gspo", "clip_low": 3e-4, "clip_high": 4e-4, "normalizer": "sequence"},
    "cispo": _GRPO | {"objective": "cispo"},
    "dppo": {"advantage": "group", "objective": "dppo"},
    "sapo": _GRPO | {"objective": "sapo", "normalizer": "sequence"},
    "gigpo": {"advantage": "gigpo", "gamma": 0.95},
    "rebn": {"advantage": "rebn"},
    "decoupled-ppo": _GRPO | {"objective": "decoupled"},
    "ppo-ewma": _GRPO | {"objective": "ewma"},
    "m2po": _GRPO | {"objective": "unclipped", "correction": "m2po"},
    "distill": {"advantage": "none"},
}
DEFAULT_PRESET = "grpo"
APART_FROM_PRESETS = ("entropy_bonus", "kl_weight", "reference", "filter_groups", "shuffle_rewards")
"""What a recipe's file keeps when an override names another preset."""
TEACHER_KEYS = (
    *("teacher", "distill_loss", "distill_weight"),
    *("hint", "hint_column", "hint_template", "hint_tokens"),
)
"""They are kept too, unless the file's own preset is the one that they belong to."""
CENTERING_CANDIDATES = 128
DISTILLING_CANDIDATES = 16
FORMER_DEFAULTS = {"gae_lambda": 0.95, "ewma_beta": 0.889}
"""A stored run's recipe and steps hold every key, also those that its algorithm doesn't use."""


def preset_name(table: Mapping[str, Any]) -> str:
    """An advantage of the user's choice doesn't get the parts that belong to the default's."""
    return str(table.get("name", "ppo" if "advantage" in table else DEFAULT_PRESET))


def is_plugin(part: str) -> bool:
    return part.rpartition(":")[0].endswith(".py")


class AlgorithmSettings(Section):
    """How rewards become a loss: a preset, and changes to its components. See [Algorithms](algorithms.md)."""

    name: str = DEFAULT_PRESET
    """A [preset](algorithms.md#presets). A key that you set takes precedence over the preset, and the preset
    over the defaults in this table. If you set `advantage` but no name, the preset is `"ppo"`."""

    advantage: str = "gae"
    """The name of an [advantage](algorithms.md#advantages), or your own as `file.py:function`. The default
    preset, `"grpo"`, sets this to `"group"`."""
    divide_by_std: bool = False
    """Divide a group's advantages by the sample standard deviation of its rewards."""
    gamma: Share = 1.0
    """The discount: per action token for `"gae"`, and per turn for the
    [advantages by turn](algorithms.md#advantages-by-turn)."""
    gigpo_weight: Amount = 1.0
    """For `"gigpo"`: the weight of the term that compares turns, against the one that compares episodes."""
    gae_lambda: Share = 1.0
    """For `"gae"`: a reward's weight in the advantage of the token n positions earlier is this value to the
    power n. [A value below 1](algorithms.md#credit-for-early-turns) gives little signal to the early turns of
    a long episode. For `"turn-gae"`, n counts turns."""

    objective: str = "clipped"
    """The name of an [objective](algorithms.md#objectives), or your own as `file.py:function`."""
    clip_low: Share = 0.2
    """The importance ratio is clipped from below at `1 - clip_low`."""
    clip_high: Amount = 0.2
    """The importance ratio is clipped from above at `1 + clip_high`."""
    cispo_cap: Annotated[float, Field(ge=1)] = 5.0
    """For `"cispo"`: the cap on the importance ratio."""
    dppo_divergence: Literal["tv", "kl"] = "tv"
    """For `"dppo"`: how a token's change is measured, as binary total variation or binary KL divergence."""
    dppo_limit: PositiveAmount | None = None
    """For `"dppo"`: the divergence past which a token is dropped. The default is 0.15 for `"tv"` and 0.05 for
    `"kl"`."""
    dppo_cap: Annotated[float, Field(ge=1)] = 10_000.0
    """For `"dppo"`: the cap on the importance ratio."""
    sapo_tau_positive: PositiveAmount = 1.0
    """For `"sapo"`: how quickly the gradient of a token with a positive advantage fades as its ratio leaves
    1."""
    sapo_tau_negative: PositiveAmount = 1.05
    """For `"sapo"`: the same for the other tokens."""
    ewma_beta: Annotated[float, Field(ge=0, lt=1)] = 0.667
    """For `"ewma"`: the decay of the weights' moving average, per update. The default makes its mean age 2
    updates. An older average [slows learning](study.md#why-ppo-ewma-is-slow)."""
    candidates: Annotated[int, Field(ge=1, le=MAX_SUPPORT)] | None = None
    """For `"score-centering"` and a teacher's top-k losses: how many of the sampler's
    [likeliest tokens](algorithms.md#candidates) they sum over. The default is 128 for the first, and 16 for
    the second."""

    correction: Literal["none", "truncate", "mask", "sequence-mask", "m2po"] = "none"
    """A [correction](algorithms.md#corrections) for off-policy data."""
    correction_level: Literal["token", "sequence", "geometric"] = "token"
    """For `"truncate"` and `"mask"`: whether the ratio is per token, the product over a sequence, or the
    geometric mean over a sequence."""
    correction_low: Share = 0.5
    """For `"mask"`: a ratio below this is masked."""
    correction_high: Annotated[float, Field(ge=1)] = 2.0
    """For `"mask"`: a ratio above this is masked. For `"truncate"`: the cap on the ratio."""
    sequence_mask_limit: Amount = 0.5
    """For `"sequence-mask"`: a sequence with a negative advantage is dropped if its mean `log(mu / pi)` is
    above this."""
    m2po_limit: PositiveAmount = 0.04
    """For `"m2po"`: tokens are dropped until the mean of `log(pi / mu)^2` is at most this."""

    normalizer: Literal["token", "sequence", "constant"] = "token"
    """What [each token's loss is divided by](algorithms.md#normalisers)."""
    normalizer_tokens: Positive | None = None
    """For `"constant"`: the tokens that each episode counts as. The default is `rollout.max_turn_tokens`."""

    value_clip: PositiveAmount = 0.2
    """PPO's value clipping: how far the critic's prediction may move from its old value before it is
    clipped."""
    value_weight: Amount = 0.5
    """The weight of the critic's loss, which is the larger of the clipped and unclipped squared errors."""
    value_head: str | None = None
    """Initialise the critic from this `value_head.safetensors` file, or from the one in this folder."""
    critic_warmup_steps: Count = 0
    """Train only the critic for this many steps at the start. They count toward `trainer.warmup_steps`."""

    entropy_bonus: Amount = 0.0
    """The weight of an entropy bonus. The entropy is taken over the whole vocabulary, at each action
    token."""
    kl_weight: Amount = 0.0
    """The weight of a KL penalty against the reference model. The estimator is `r - 1 - log r` (k3), where
    `r` is the reference's probability divided by the policy's."""
    reference: str | None = None
    """The reference model for the KL penalty: a hub name or a folder, with the same tokenizer as the policy.
    It is loaded on the trainer's devices. The default is the starting model."""

    teacher: str = ""
    """The [teacher](distillation.md) to distil from: a hub name, a folder, a name of `[models]`, `"policy"`
    or `"start"`. With any preset but `"distill"`, it adds to what the rewards teach."""
    distill_loss: Literal["sampled", "top-k", "forward-top-k"] = "sampled"
    """[What is learned](distillation.md#losses) from the teacher."""
    distill_weight: PositiveAmount = 1.0
    """The weight of the teacher's term."""
    hint: Hint = "none"
    """[What the teacher is shown](distillation.md#a-self-teacher), and the student is not."""
    hint_column: str = "answer"
    """The task column that holds the reference answer."""
    hint_template: Annotated[str, Field(pattern=r"\{hint\}")] | None = None
    """The text that is added to the teacher's prompt, with `{hint}` where the hint goes."""
    hint_tokens: Positive = 4096
    """The most tokens in a hint, with its template. A longer one has its middle cut out."""

    segment_tokens: Positive | None = None
    """Cut each episode into [segments](algorithms.md#compaction) of up to this many new tokens. Cuts fall
    between turns, so a longer turn is a segment of its own."""
    divide_by_segments: bool = False
    """Divide the advantage by the episode's number of segments."""

    overlong_penalty: Amount = 0.0
    """DAPO's soft length penalty. It grows linearly to this value as an episode approaches `max_turn_tokens`
    or `max_episode_tokens`, whichever is nearer. Group filtering and metrics use the reward without it."""
    overlong_share: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The share of the token limit over which `overlong_penalty` grows. At 0.2, the penalty starts at 80% of
    the limit."""
    filter_groups: bool = False
    """Dynamic sampling: [drop and replace](scheduling.md#filtered-groups) groups whose rewards are all
    equal."""
    shuffle_rewards: bool = False
    """Shuffle the rewards within each batch. This is a control experiment, in which the model shouldn't
    learn."""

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
    def _is_known(cls, part: str, info: ValidationInfo) -> str:
        known = ADVANTAGES if info.field_name == "advantage" else OBJECTIVES
        if part not in known and not is_plugin(part):
            raise ValueError(
                f"there is none named '{part}'. {suggest(part, known)} For your own, write file.py:function."
            )
        return part

    @model_validator(mode="after")
    def _check_parts_fit(self) -> Self:
        has_sequence_ratio = self.objective_spec.has_sequence_ratio
        unit = self.advantage_spec.unit
        if has_sequence_ratio and unit != "sequence":
            raise ValueError(
                f'objective "{self.objective}" has one advantage for a sequence, '
                f'but "{self.advantage}" has one for each {unit}. '
                'Use a group advantage, or objective = "clipped".'
            )
        if has_sequence_ratio and self.correction == "m2po":
            raise ValueError(
                'correction "m2po" drops single tokens by their own ratio, '
                f'which "{self.objective}" never uses. Use objective = "unclipped".'
            )
        if self.objective_spec.needs_sampler and self.weighs_by_correction:
            raise ValueError(
                f'objective "{self.objective}" measures its trust region from the sampler, '
                f'but correction "{self.correction}" moves it to a proximal policy. Leave the correction out.'
            )
        weighs_each_token = self.weighs_by_correction and self.correction_level == "token"
        if self.objective_spec.needs_candidates and self.correction != "none" and not weighs_each_token:
            raise ValueError(
                f'objective "{self.objective}" also weighs tokens that were not sampled, so it takes only '
                'the corrections "truncate" and "mask", at correction_level "token".'
            )
        if unit != "sequence" and self.segment_tokens is not None:
            raise ValueError(
                f'"{self.advantage}" runs across a whole episode, so it can\'t be cut by segment_tokens. '
                'For compacted PPO, set advantage = "segment-value".'
            )
        if self.has_critic and unit == "sequence" and self.segment_tokens is None:
            raise ValueError(f'advantage "{self.advantage}" needs segments. Set segment_tokens.')
        return self

    @model_validator(mode="after")
    def _check_keys_have_effect(self) -> Self:
        for key, purpose in self._unused_keys():
            default = type(self).model_fields[key].default
            defaults = (default, PRESETS[self.name].get(key, default), FORMER_DEFAULTS.get(key, default))
            if getattr(self, key) not in defaults:
                raise ValueError(f"{key} would have no effect: it is only for {purpose}. Leave it out.")
        return self

    @property
    def advantage_spec(self) -> AdvantageSpec:
        """Nothing is assumed of a user's own function."""
        return AdvantageSpec(self.advantage) if is_plugin(self.advantage) else ADVANTAGES[self.advantage]

    @property
    def objective_spec(self) -> ObjectiveSpec:
        return ObjectiveSpec(self.objective) if is_plugin(self.objective) else OBJECTIVES[self.objective]

    @property
    def has_critic(self) -> bool:
        return self.advantage_spec.function is None

    @property
    def compares_within_groups(self) -> bool:
        """Whether its baseline comes from an episode's group, and not from a critic or the whole batch."""
        return not self.has_critic and self.advantage != "rebn" and self.uses_rewards

    @property
    def uses_rewards(self) -> bool:
        return self.advantage != "none"

    @property
    def distills_top_k(self) -> bool:
        return self.distill_loss != "sampled"

    @property
    def candidates_needed(self) -> int:
        """How many of the sampler's likeliest tokens the loss sums over at each action."""
        if self.objective_spec.needs_candidates:
            return self.candidates or CENTERING_CANDIDATES
        if self.distills_top_k:
            return self.candidates or DISTILLING_CANDIDATES
        return 0

    @property
    def weighs_by_correction(self) -> bool:
        return self.correction in ("truncate", "mask")

    @property
    def has_proximal_policy(self) -> bool:
        """Whether the trust region is centred on a policy other than the sampler."""
        spec = self.objective_spec
        return spec.is_decoupled or (self.weighs_by_correction and not spec.needs_candidates)

    @property
    def learns_from_ties(self) -> bool:
        """Whether a group whose rewards are all equal still gives a gradient, in any batch."""
        if self.entropy_bonus or self.kl_weight:
            return True
        return not (self.advantage_spec.zero_on_ties and self.objective_spec.zero_on_ties)

    @property
    def learns_without_teacher(self) -> bool:
        """Whether an episode that no teacher scored can give a gradient."""
        return self.uses_rewards or self.learns_from_ties

    def _unused_keys(self) -> Iterator[tuple[str, str]]:
        """Each key that the chosen parts ignore, with what it is for."""
        yield from _keys_of_others("advantage", ADVANTAGES, self.advantage_spec.keys)
        yield from _keys_of_others("objective", OBJECTIVES, self.objective_spec.keys)
        if not self.candidates_needed:
            yield "candidates", 'objective "score-centering", and a top-k distill_loss'
        if not self.weighs_by_correction:
            for key in ("correction_level", "correction_high"):
                yield key, 'corrections "truncate" and "mask"'
        if self.correction != "mask":
            yield "correction_low", 'correction "mask"'
        if self.correction != "sequence-mask":
            yield "sequence_mask_limit", 'correction "sequence-mask"'
        if self.correction != "m2po":
            yield "m2po_limit", 'correction "m2po"'
        if self.normalizer != "constant":
            yield "normalizer_tokens", 'normalizer "constant"'
        if not self.has_critic:
            for key in ("value_clip", "value_weight", "value_head", "critic_warmup_steps"):
                yield key, "a critic"
        if self.hint != "reference":
            yield "hint_column", 'hint "reference"'
        if self.hint == "none":
            for key in ("hint_template", "hint_tokens"):
                yield key, "a hint"
        if not self.uses_rewards:
            for key in ("overlong_penalty", "shuffle_rewards"):
                yield key, "an algorithm that learns from rewards"
        if not self.kl_weight:
            yield "reference", "a kl_weight above 0"
        if self.segment_tokens is None:
            yield "divide_by_segments", "an episode that segment_tokens cuts"
        if not self.overlong_penalty:
            yield "overlong_share", "an overlong_penalty above 0"


def _keys_of_others(
    kind: str, table: Mapping[str, AdvantageSpec | ObjectiveSpec], used_keys: tuple[str, ...]
) -> Iterator[tuple[str, str]]:
    readers = defaultdict(list)
    for name, spec in table.items():
        for key in spec.keys:
            readers[key].append(f'"{name}"')
    for key, names in readers.items():
        if key not in used_keys:
            yield key, f"{kind} {' or '.join(names)}"
