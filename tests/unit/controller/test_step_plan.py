"""What a step's plan takes from the registry of advantages and objectives."""

import pytest

from freewheel.config.algorithm_registry import ADVANTAGES
from freewheel.config.loading import load_recipe
from freewheel.controller.step_plan import plan_step
from freewheel.records import Episode, Task, Trace


def episode(group, reward):
    trace = Trace()
    trace.add_context([1, 2])
    trace.add_turn([3], [-1.0], [0])
    return Episode(Task({}), source="vault", group=group, traces=[trace], turn_rewards=[reward])


@pytest.mark.parametrize(("like", "trained"), [("reinforce++", [0, 1, 2, 3]), ("group", [0, 1])])
def test_a_new_advantage_trains_on_tied_groups_if_it_whitens(monkeypatch, like, trained):
    monkeypatch.setitem(ADVANTAGES, "new", ADVANTAGES[like])
    recipe = load_recipe("vault-grpo", ["algorithm.advantage=new"])
    episodes = [episode(0, 0.0), episode(0, 1.0), episode(1, 1.0), episode(1, 1.0)]
    (update,) = plan_step(recipe, 1, episodes, threads=1, lr_factor=1.0).updates
    assert sorted(index for micro_batch in update for index, _ in micro_batch) == trained
