import pytest

import freewheel as fw
from freewheel.config.loading import BUILT_IN, load_recipe
from freewheel.config.sections.algorithm import PRESETS, AlgorithmSettings
from freewheel.config.stored import dump_recipe


@pytest.mark.parametrize("name", ["ppo-ewma", "grpo"])
def test_a_run_that_was_stored_with_the_former_ewma_beta_keeps_it(tmp_path, name):
    stored = dump_recipe(load_recipe("vault-grpo", [f"algorithm.name={name}"]))
    (tmp_path / "recipe.toml").write_text(stored.replace("ewma_beta = 0.667", "ewma_beta = 0.889"))
    algorithm = load_recipe(tmp_path).algorithm
    assert algorithm.ewma_beta == AlgorithmSettings(**algorithm.model_dump()).ewma_beta == 0.889


def test_the_presets():
    ppo = AlgorithmSettings(name="ppo")
    grpo = AlgorithmSettings(name="grpo", divide_by_std=False)
    assert (ppo.advantage, ppo.gamma, ppo.gae_lambda) == ("gae", 1, 1)
    assert (ppo.clip_low, ppo.clip_high, ppo.value_clip, ppo.value_weight) == (0.2, 0.2, 0.2, 0.5)
    assert (grpo.advantage, grpo.divide_by_std) == ("group", False)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("name=gspo advantage=gae", "one advantage for a sequence"),
        ("name=gspo correction=m2po", "drops single tokens"),
        ("name=gspo advantage=rebn", "one for each turn"),
        ("name=gigpo segment_tokens=9", "can't be cut"),
        ("name=dppo correction=truncate", "from the sampler"),
        ("name=ppo segment_tokens=9", "compacted PPO"),
        ("advantage=segment-value", "needs segments"),
        ("name=cispo clip_high=0.28", 'only for objective "clipped" or "decoupled" or "ewma" or "gspo"'),
        ("name=ppo divide_by_std=true", "no effect"),
        ("critic_warmup_steps=5", "only for a critic"),
        ("correction_level=sequence", "only for corrections"),
        ("reference=some/model", "kl_weight"),
        ("divide_by_segments=true", "segment_tokens"),
        ("objective=gsp", "Did you mean 'gspo'"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused_with_the_reason(overrides, reason):
    with pytest.raises(fw.InputError, match=reason):
        load_recipe("vault-grpo", [f"algorithm.{override}" for override in overrides.split()])


@pytest.mark.parametrize("recipe", [path.stem for path in BUILT_IN.glob("*.toml")])
def test_the_name_switches_any_recipe_to_any_preset(recipe):
    for name in PRESETS.keys() - {load_recipe(recipe).algorithm.name, "distill"}:
        assert load_recipe(recipe, [f"algorithm.name={name}"]).algorithm == AlgorithmSettings(name=name)


@pytest.mark.parametrize(
    "arm", ["full-grpo", "compacted-grpo", "segment-grpo", "compacted-ppo", "vanilla-ppo"]
)
def test_the_published_recipes_hold_the_published_settings(arm):
    recipe = load_recipe(f"qwen3-{arm}")
    (source,) = recipe.source
    (evaluation,) = recipe.eval
    assert recipe.model.name == "Qwen/Qwen3-4B-Instruct-2507" and source.options["depths"] == [3, 5]
    assert (recipe.run.steps, recipe.trainer.batch_size, recipe.rollout.group_size, recipe.trainer.lr) == (
        150,
        64,
        8,
        1e-6,
    )
    assert (source.max_turns, source.max_episode_tokens, source.max_turn_tokens) == (24, 32768, 4096)
    assert (
        recipe.rollout.temperature,
        recipe.schedule.max_staleness,
        evaluation.every,
        evaluation.temperature,
    ) == (0.7, 8, 10, 0)
    assert (recipe.trainer.workers, recipe.engine.workers) == (2, 2)
    assert recipe.algorithm.has_critic == arm.endswith("ppo")
    assert recipe.algorithm.segment_tokens == (None if arm in ("full-grpo", "vanilla-ppo") else 384)
    assert recipe.algorithm.divide_by_segments == (arm == "segment-grpo")
    assert "has not been run" in (BUILT_IN / f"qwen3-{arm}.toml").read_text()
