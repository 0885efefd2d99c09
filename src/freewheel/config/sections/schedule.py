"""The `[schedule]` section."""

from typing import Literal, Self

from pydantic import model_validator

from freewheel.config.sections.base import Count, Positive, Section


class ScheduleSettings(Section):
    mode: Literal["async", "sync", "hybrid"] = "async"
    """`"hybrid"` also lends a waiting trainer to generation, which pays [when engines are the
    limit](performance.md#scheduling). `"sync"` is hybrid with no lag."""
    max_staleness: Count = 4
    """The most versions by which a trained token may lag."""
    stragglers: Literal["wait", "retry", "trim"] = "wait"
    """What happens to [a rollout that runs late](architecture.md#staleness-is-bounded). Only `"wait"` trains
    slow episodes at their true share."""
    max_filtered_groups: Positive = 16
    """After so many filtered groups in a row, batches go out short."""
    force_staleness: bool = False
    """For experiments: each batch waits until it is `max_staleness` versions old. With `engine.workers = 0`
    that is exact."""

    @model_validator(mode="after")
    def _can_force(self) -> Self:
        if self.force_staleness and self.mode == "sync" and self.max_staleness:
            raise ValueError('force_staleness needs a lag, and mode "sync" has none. Set mode = "async".')
        return self

    @property
    def staleness_bound(self) -> int:
        return 0 if self.mode == "sync" else self.max_staleness
