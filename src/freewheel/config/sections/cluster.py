"""The `[cluster]` section."""

import re
from typing import Self

from pydantic import Field, model_validator

from freewheel.config.sections.base import Amount, Count, Section


class ClusterSettings(Section):
    address: str = ""
    """Of a [Ray cluster](scaling.md#ray): `"auto"`, or the head's `host:port`. Without it the run stays on
    this machine."""
    gpus: Count | None = None
    """How many the run takes, by default all. They are shared out as on one machine, and `"cuda:5"` in
    `devices` is the run's sixth."""
    wait: Amount = 0.0
    """Seconds to wait for room. Set it, and `gpus`, on a cluster that scales up."""
    variables: list[str] = Field(default_factory=list)
    """Environment variables to pass to the workers. Those that other keys name are passed anyway."""

    @model_validator(mode="after")
    def _names_a_running_cluster(self) -> Self:
        # Given anything else, such as "local", Ray would start a cluster of its own.
        found = re.fullmatch(r"|auto|(?:[\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", self.address)
        if not found or int(found[1] or 0) > 65535:
            raise ValueError(
                f"address '{self.address}' must be \"auto\" or the head's host:port, as `ray start --head` "
                "prints it. Run Freewheel on one of the cluster's nodes."
            )
        return self
