"""The `[cluster]` section."""

import re
from typing import Annotated, Self

from pydantic import Field, model_validator

from freewheel.config.sections.base import Amount, Count, Section


class ClusterSettings(Section):
    """Runs the workers on a [Ray cluster](clusters.md#ray) instead of on this machine."""

    address: str = ""
    """`"auto"`, or the `host:port` of the cluster's head. If it is empty, Ray is not used."""
    gpus: Count | None = None
    """How many of the cluster's GPUs the run takes. The default is all. They are assigned as on one machine,
    so `"cuda:5"` in `devices` means the run's sixth GPU."""
    wait: Amount = 0.0
    """Seconds to wait for the cluster to have room. On an autoscaling cluster, set both this and `gpus`."""
    timeout: Annotated[float, Field(ge=5)] = 60.0
    """A node that gives no answer for this many seconds is [given up](clusters.md#network-faults), and its
    workers are replaced."""
    variables: list[str] = Field(default_factory=list)
    """Environment variables to pass to the workers. Variables that other keys refer to are always passed."""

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
