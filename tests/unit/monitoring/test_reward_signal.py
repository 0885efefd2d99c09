from unittest.mock import Mock

import pytest

from freewheel.config.loading import load_recipe
from freewheel.monitoring.reward_signal import RewardSignalMonitor
from freewheel.records import Episode, Task
from freewheel.schedule.rollout_batch import RolloutBatch
from freewheel.schedule.scheduler import Batch


def no_signal_message(recipe):
    run_store = Mock()
    run_store.database.note.return_value = None
    episodes = [Episode(Task({}), source="vault", reward=0.0) for _ in range(2)]
    RewardSignalMonitor(recipe, run_store).check(3, RolloutBatch(Batch([], 0, 0.0), episodes))
    kind, message = run_store.journal.event.call_args.args
    assert kind == "no_signal"
    return message


def test_a_warm_start_is_suggested_only_if_the_recipe_has_none():
    recipe = load_recipe("vault-grpo")
    assert no_signal_message(recipe).endswith("or raise warm_start.steps.")
    without = recipe.model_copy(update={"warm_start": None})
    assert no_signal_message(without).endswith("or add a [warm_start].")


@pytest.mark.parametrize(
    ("penalty", "consequence"),
    [(0, "there is nothing to learn from"), (1, "only algorithm.overlong_penalty can tell episodes apart")],
)
def test_a_length_penalty_is_something_to_learn_from(penalty, consequence):
    recipe = load_recipe("vault-grpo", [f"algorithm.overlong_penalty={penalty}"])
    assert f"every episode scored 0, so {consequence}." in no_signal_message(recipe)
