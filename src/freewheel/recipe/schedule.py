"""The `[schedule]` section."""

from typing import Literal

from freewheel.recipe.section import Count, Positive, Section


class ScheduleSettings(Section):
    mode: Literal["async", "sync", "hybrid"] = "async"
    max_staleness: Count = 4
    stragglers: Literal["retry", "wait", "trim"] = "retry"
    max_filtered_groups: Positive = 16

    @property
    def staleness_bound(self) -> int:
        return 0 if self.mode == "sync" else self.max_staleness
