"""What an agent is given to reach the policy."""

from dataclasses import dataclass, field
from typing import Any

MODEL = "policy"
"""The name under which the policy is served."""


@dataclass(frozen=True)
class Endpoint:
    """An OpenAI-compatible API that serves one episode. Its key stops working when that episode ends."""

    base_url: str
    api_key: str = field(repr=False)
    model: str
    info: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """JSON that is stored with the episode, as an environment's `self.info` is."""
