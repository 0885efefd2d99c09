"""The best weights are kept, and are what commands take when no step is named."""

import pytest

from freewheel.cli.scores import recipe_to_score
from freewheel.config.loading import load_recipe
from freewheel.config.stored import dump_recipe
from freewheel.errors import InputError
from freewheel.monitoring.health.history import CHANGED, CONDITIONS_CHANGED
from freewheel.monitoring.stored_health import choose_checkpoint
from freewheel.store.files import append_lines
from freewheel.store.folder import RunFolder

from support.simulated.rewards import SOURCE_CHANGED, ScriptedRun


def stored(run, folder, events=()):
    """A run folder with these rows, and empty checkpoints of the steps that were kept."""
    folder = RunFolder(folder)
    folder.recipe.write_text(dump_recipe(run.recipe))
    folder.episodes.touch()
    append_lines(folder.metrics, run.rows)
    append_lines(folder.events, list(events))
    for step in run.retention.wanted(run.kept, is_over=True):
        folder.checkpoints.commit(step, folder.checkpoints.begin(step))
    return folder


def evaluated(run, *scores, reward=0.8):
    for score in scores:
        run.train(10, reward).evaluate(score)
    return run


def test_commands_take_the_best_healthy_weights_of_a_collapsed_run_and_say_why(tmp_path, capsys):
    run = evaluated(
        evaluated(ScriptedRun({"health.on_collapse": "warn"}), 0.7, 0.9, 0.8), 0, 0, 0, 0, reward=0
    )
    folder = stored(run, tmp_path)
    chosen = choose_checkpoint(folder)
    assert chosen.step == 20 and "step 70, is from a collapse" in chosen.reason
    assert recipe_to_score(str(tmp_path), [], None).model.name == str(folder.checkpoints.path(20))
    assert recipe_to_score("vault-ppo", [], tmp_path).model.name == str(folder.checkpoints.path(20))
    assert chosen.reason in capsys.readouterr().err
    named = choose_checkpoint(folder, 70)
    assert named.step == 70 and "from a collapse" in named.reason
    folder.checkpoints.keep_only([60, 70], folder.checkpoints.steps())
    with pytest.raises(InputError, match=r"no healthy checkpoint.*--step"):
        choose_checkpoint(folder)


@pytest.mark.parametrize(("last", "step"), [(0.95, 50), (0.86, 50), (0.7, 20)])
def test_the_newest_is_taken_unless_the_best_beats_it_by_more_than_chance(tmp_path, last, step):
    folder = stored(evaluated(ScriptedRun(), 0.6, 0.9, 0.8, 0.8, last), tmp_path)
    assert choose_checkpoint(folder).step == step
    assert choose_checkpoint(folder, best=True).step == (50 if last > 0.9 else 20)


def test_a_handful_of_tasks_does_not_overrule_the_newest(tmp_path):
    run = ScriptedRun().train(10, 0.3).evaluate(0.75, tasks=4).train(10, 0.3).evaluate(0.25, tasks=4)
    assert choose_checkpoint(stored(run, tmp_path)).step == 20


def test_a_run_that_ends_two_steps_into_a_fall_gives_the_weights_from_before(tmp_path):
    run = ScriptedRun({"eval": []}).train(28, 0.85).train(2, 0)
    assert not run.collapses and choose_checkpoint(stored(run, tmp_path)).step in (10, 20)


@pytest.mark.parametrize("is_fixed", [False, True])
def test_an_edit_does_not_end_a_fall_that_came_with_errors_of_a_tool(tmp_path, is_fixed):
    def errors(count):
        return {"tools/look/calls": 32, "tools/look/errors": count}

    run = ScriptedRun({"eval": []}).train(30, 0.85, extra=errors(1)).train(19, 0, extra=errors(30))
    reward = 0.85 if is_fixed else 0
    run.train(1, reward, extra=SOURCE_CHANGED).train(30, reward)
    assert not run.collapses
    assert choose_checkpoint(stored(run, tmp_path)).step in ((80,) if is_fixed else (10, 20))


def test_training_reward_under_a_curriculum_does_not_choose(tmp_path):
    run = ScriptedRun({"eval": [], "curriculum.enabled": True}).train(10, 0.9).train(30, 0.4)
    assert choose_checkpoint(stored(run, tmp_path)).step == 40


@pytest.mark.parametrize("is_late", [False, True])
def test_the_step_just_before_a_collapse_is_healthy_if_its_evaluation_is_good(is_late):
    run = evaluated(ScriptedRun().evaluate(0.55), 0.55, 0.6, 0.917).train(10, 0.8)
    if not is_late:
        run.evaluate(0.986)
    assert run.train(2, 0.8).train(5, 0).roll_back() == (30 if is_late else 40)
    if is_late:
        run.evaluate(0.986, step=40)
    evaluated(run, 0.9, 0.9, 0.9, 0.9, 0.9)
    assert run.retention.best(run.kept) == 40 and len(run.collapses) == 1
    evaluated(run, 1, 1, 1, 1)
    assert (30 if is_late else 40) in run.retention.wanted(run.kept, is_over=True)


def test_an_evaluation_that_tells_nothing_clears_no_step():
    run = evaluated(ScriptedRun().evaluate(0), 0, 0, 0).train(5, 0)
    assert run.roll_back() == 20


def test_the_best_is_never_deleted_for_a_score_under_other_conditions(tmp_path):
    run = evaluated(ScriptedRun({"checkpoint.keep": 1}), 0.6, 0.9, 0.7)
    for score in (0.3, 1.0):
        run.train(10, 0.8).evaluate(score, extra={CONDITIONS_CHANGED: 1, f"{CHANGED}eval/val": 1})
        evaluated(run, score - 0.1, score - 0.1)
    assert run.retention.wanted(run.kept, is_over=True) == {20, 40, 70, 90}
    # A change to the training tasks leaves the evaluation's scores comparable.
    run = evaluated(evaluated(ScriptedRun(), 0.6, 0.9).train(10, 0.8, extra=SOURCE_CHANGED), 0.7, 0.7)
    assert run.retention.best(run.kept) == 20


def test_an_evaluated_step_between_checkpoints_is_kept_only_as_the_best():
    run = ScriptedRun({"checkpoint.every": 20, "checkpoint.keep": 2, "run.steps": 80})
    evaluated(run, 0.6, 0.6, 0.9, 0.7, 0.7, 0.7, 0.7, 0.7)
    assert run.retention.wanted(run.kept, is_over=True) == {30, 60, 80}


def test_a_score_of_format_1_that_left_out_failed_episodes_is_not_the_best():
    run = (
        evaluated(ScriptedRun(), 0.75)
        .train(10, 0.8)
        .evaluate(26 / 32, tasks=32, extra={"eval/val/failed": 8})
    )
    assert run.retention.best([10, 20]) == 10


def test_a_collapse_outlasts_the_evaluation_that_showed_it(tmp_path):
    run = evaluated(ScriptedRun({"health.on_collapse": "warn"}), 0.8, 0.8, 0)
    event = {"step": 30, "kind": "collapse", "healthy_step": 20, "alarms": run.collapses[0].alarms}
    folder = stored(run, tmp_path, [event])
    folder.recipe.write_text(dump_recipe(load_recipe(tmp_path, {"eval": []})))
    assert choose_checkpoint(folder).step in (10, 20)
    folder.recipe.write_text(dump_recipe(load_recipe(tmp_path, {"health.ignore": ["greedy_gap"]})))
    assert choose_checkpoint(folder, 30).reason == ""


@pytest.mark.parametrize(
    ("metric", "nearest"),
    [
        ("eval/val/rewrad", "eval/val/reward"),
        ("train/rewards", "train/reward"),
        ("source/vault/ending/answerd", "source/vault/ending/answered"),
        ("eval/val/pass@8", "eval/val/pass@1"),
        ("train/reward_part/correct", "train/reward"),
    ],
)
def test_a_misspelt_metric_is_refused_with_the_nearest_name(metric, nearest):
    with pytest.raises(InputError, match=f"checkpoint.best.*Did you mean '{nearest}"):
        load_recipe("vault-ppo", {"checkpoint.best": metric})


def test_a_stored_run_with_a_misspelt_metric_opens_and_keeps_its_best(tmp_path):
    folder = stored(evaluated(ScriptedRun(), 0.6, 0.95, 0.6, 0.6, 0.6, 0.6), tmp_path)
    folder.recipe.write_text(
        folder.recipe.read_text().replace("keep = 3", 'keep = 3\nbest = "eval/val/rewrad"')
    )
    assert load_recipe(tmp_path).checkpoint.best == "eval/val/rewrad"
    assert choose_checkpoint(folder).step == 20
