"""The `[algorithm]` section. A preset is a set of defaults for its parts."""

from typing import Any, Literal

from pydantic import model_validator

from freewheel.errors import suggest
from freewheel.recipe.section import Amount, PositiveAmount, Section, Share

PRESETS: dict[str, dict[str, Any]] = {
    "ppo": {"advantage": "gae", "normalizer": "token"},
    "grpo": {"advantage": "group", "divide_by_std": True, "normalizer": "sequence"},
}


class AlgorithmSettings(Section):
    name: str = "ppo"
    advantage: Literal["group", "gae"] = "gae"
    divide_by_std: bool = False
    gamma: Share = 1.0
    gae_lambda: Share = 0.95
    objective: Literal["clipped"] = "clipped"
    clip_low: Share = 0.2
    clip_high: Amount = 0.2
    value_clip: PositiveAmount = 0.2
    value_weight: Amount = 0.5
    normalizer: Literal["token", "sequence"] = "token"
    filter_groups: bool = False
    shuffle_rewards: bool = False

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        name = str(given.get("name", "ppo"))
        if name not in PRESETS:
            raise ValueError(f"there is no preset named '{name}'. {suggest(name, PRESETS)}")
        return PRESETS[name] | given

    @property
    def has_critic(self) -> bool:
        return self.advantage == "gae"
