"""Gives an episode that exceeded a limit the lowest reward, unless the policy may not be to blame.

The episode is dropped instead if its whole group failed, if it ran during an outage, or if it is one of the
first few isolated time-outs, which the start or end of an outage can cause. See `schedule/timeouts.py`.
"""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

from freewheel.records import Episode
from freewheel.rollout.runner import RolloutRunner
from freewheel.schedule.groups import Slot
from freewheel.schedule.timeouts import Outcome, OutcomeHistory


class LimitPenalties:
    """If such episodes were dropped, a policy could escape a bad reward by exceeding a limit."""

    def __init__(self, runners: Mapping[str, RolloutRunner], group_size: int) -> None:
        self._runners = runners
        self._histories = {name: OutcomeHistory(group_size) for name in runners}
        self._outcomes: WeakKeyDictionary[Slot, Outcome] = WeakKeyDictionary()

    def note_start(self, slot: Slot) -> None:
        self._outcomes[slot] = self._histories[slot.group.source].start(slot.group.id)

    def note_end(self, slot: Slot, episode: Episode) -> None:
        self._outcomes[slot].end(episode)

    def neighbours_have_ended(self, slot: Slot) -> bool:
        """Whether the episodes that started just before and after this slot's have ended."""
        return self._histories[slot.group.source].neighbours_have_ended(self._outcomes[slot])

    def penalize_if_policy_is_to_blame(self, slot: Slot, episode: Episode) -> None:
        history = self._histories[episode.source]
        outcome = self._outcomes[slot]
        failed_tool = next((call.name for call in episode.tool_calls if call.fault), None)
        if history.is_in_outage(outcome, failed_tool):
            return
        if episode.exceeded == "time":
            is_recurring = history.follows_isolated_timeouts(outcome)
            history.record_isolated_timeout(outcome)
            if not is_recurring:
                return
        task_source = self._runners[episode.source].task_source
        weights = task_source.settings.reward.weights
        earned = sum(value * weights.get(part, 1.0) for _, part, value in episode.credits)
        episode.penalize(min(earned, history.lowest_reward(outcome)))
        episode.reward_version = task_source.reward_version
