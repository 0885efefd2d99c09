import pytest

from freewheel.config.loading import load_recipe
from freewheel.monitoring.step_times import ACTIVITIES, find_bottleneck, shares_of


@pytest.mark.parametrize(
    ("training", "generating", "controller", "mode", "name", "setting"),
    [
        (0.95, 0.4, 0.1, "async", "training", "trainer.threads"),
        (0.3, 0.95, 0.1, "async", "generation", "hybrid"),
        (0.1, 0.2, 0.1, "async", "environment", "max_staleness"),
        (0.1, 0.2, 0.1, "sync", "environment", "schedule.mode"),
        (0.2, 0.5, 0.95, "async", "controller", "environment of vault runs in it"),
        (0.45, 0.5, 0.1, "sync", "taking turns", "schedule.mode"),
    ],
)
def test_the_bottleneck_is_named_with_a_setting(training, generating, controller, mode, name, setting):
    nothing = dict.fromkeys(ACTIVITIES, 0.0)
    workers = {
        "trainer": nothing | {"busy": training, "training": training},
        "engine": nothing | {"busy": generating, "generating": generating},
    }
    recipe = load_recipe("vault-ppo", [f"schedule.mode={mode}"])
    found, advice = find_bottleneck(workers, controller, recipe, env_share=0.9)
    assert found == name and setting in advice


@pytest.mark.parametrize(
    ("env_share", "name", "finding"),
    [(0.9, "environment", "90% of"), (0.02, "unclear", "often idle"), (None, "unclear", "nothing records")],
)
def test_idle_workers_are_blamed_on_the_environment_only_if_episodes_wait_for_it(env_share, name, finding):
    workers = {"trainer": shares_of({"training": 0.3}), "engine": shares_of({"generating": 0.4})}
    found, advice = find_bottleneck(workers, 0.1, load_recipe("vault-grpo"), env_share)
    assert found == name
    assert finding in advice


@pytest.mark.parametrize(
    ("training", "generating", "controller", "override", "misfit"),
    [
        (0.2, 0.5, 0.95, "tools.workers=1", "tools.workers"),
        (0.2, 0.5, 0.95, "rollout.workers=1", "Set rollout.workers"),
        (0.95, 0.4, 0.1, "trainer.epochs=1", "epochs"),
        (0.45, 0.5, 0.1, "schedule.max_staleness=0", "schedule.mode"),
        (0.45, 0.5, 0.1, "schedule.mode=sync", "max_staleness"),
    ],
)
def test_advice_never_asks_for_what_is_set_already(training, generating, controller, override, misfit):
    workers = {"trainer": shares_of({"training": training}), "engine": shares_of({"generating": generating})}
    _, advice = find_bottleneck(workers, controller, load_recipe("vault-ppo", [override]))
    assert misfit not in advice


@pytest.mark.parametrize(("playing", "name"), [(0.95, "rollout workers"), (0.2, "environment")])
def test_busy_rollout_workers_are_not_taken_for_a_slow_environment(playing, name):
    workers = {
        "trainer": shares_of({"training": 0.3}),
        "engine": shares_of({"generating": 0.4}),
        "rollout worker": shares_of({"playing": playing}),
    }
    recipe = load_recipe("vault-grpo", ["rollout.workers=1"])
    assert find_bottleneck(workers, 0.1, recipe, env_share=0.9)[0] == name
