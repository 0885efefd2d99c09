"""The recipe's keys for teachers."""

import tomllib

import pytest
import tomli_w

from freewheel.config.loading import load_recipe
from freewheel.config.resuming import load_resumed
from freewheel.config.stored import dump_recipe
from freewheel.errors import InputError

from support.runs import write_recipe

SERVER = "algorithm.teacher=big models.big.url=http://127.0.0.1:1/v1 models.big.model=big"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algorithm.name=distill", "source.vault has none. Set algorithm.teacher"),
        ("algorithm.name=distill algorithm.teacher=a/b source.vault.teacher=", "Set source.vault.teacher"),
        ("algorithm.teacher=polcy", "Did you mean 'policy'"),
        ("algorithm.teacher=policy", "Set algorithm.hint"),
        ("algorithm.hint=sibling", "algorithm.hint would have no effect"),
        ("algorithm.distill_weight=2", "algorithm.distill_weight would have no effect"),
        ("algorithm.teacher=a/b algorithm.hint_tokens=9", "only for a hint"),
        ("algorithm.teacher=a/b algorithm.hint=sibling algorithm.hint_column=x", 'only for hint "reference"'),
        ("algorithm.teacher=a/b algorithm.hint=sibling algorithm.hint_template=x", "hint_template"),
        ("algorithm.teacher=a/b algorithm.distill_loss=top-k engine.kind=vllm", "Set rollout.top_k"),
        ("algorithm.teacher=a/b algorithm.candidates=8", "candidates would have no effect"),
        ("algorithm.teacher=a/b algorithm.name=gspo", '"gspo" can\'t take'),
        ("algorithm.teacher=a/b algorithm.name=m2po", '"m2po" can\'t take'),
        (f"{SERVER} rollout.temperature=0.7", "Set rollout.temperature = 1"),
        (f"{SERVER} rollout.top_k=4 algorithm.distill_loss=top-k", "only the sampled token"),
    ],
)
def test_a_teacher_that_cannot_work_is_refused_with_the_remedy(overrides, message):
    with pytest.raises(InputError, match=message):
        load_recipe("vault-grpo", overrides.split())


def test_each_source_has_its_own_teacher_or_the_algorithms_or_none(tmp_path):
    for name in ("near", "big", "start"):  # a folder doesn't hide a name
        (tmp_path / name).mkdir()
    own = {"a": {}, "b": {"teacher": "near"}, "c": {"teacher": ""}, "d": {"teacher": "start"}}
    path = write_recipe(tmp_path, algorithm={"teacher": "big"}, models={"big": {"name": "owner/model"}})
    table = tomllib.loads(path.read_text())
    table["source"] += [{"name": name, "env": "vault", **keys} for name, keys in own.items()]
    path.write_text(tomli_w.dumps(table))
    recipe = load_recipe(path)
    assert recipe.teachers == {"toy": "big", "a": "big", "b": str(tmp_path / "near"), "d": "start"}
    assert recipe.needs_starting_model


def test_another_preset_keeps_a_teacher_that_was_added_to_rewards_and_drops_that_of_distill(tmp_path):
    added = write_recipe(tmp_path, algorithm={"teacher": "a/b", "distill_weight": 0.5})
    assert load_recipe(added, ["algorithm.name=rloo"]).algorithm.distill_weight == 0.5
    alone = write_recipe(tmp_path, algorithm={"name": "distill", "teacher": "a/b"}, rollout={"group_size": 2})
    assert load_recipe(alone, ["algorithm.name=rloo"]).teachers == {}
    assert load_recipe(alone, ["rollout.group_size=1"]).teachers == {"toy": "a/b"}


def test_a_resume_may_change_the_teacher_unless_that_needs_the_starting_weights(tmp_path):
    stored = tmp_path / "stored.toml"
    stored.write_text(dump_recipe(load_recipe(write_recipe(tmp_path, algorithm={"teacher": "a/b"}))))
    assert load_resumed(stored, ["algorithm.teacher=c/d"]).teachers == {"toy": "c/d"}
    with pytest.raises(InputError, match="whether the starting weights teach"):
        load_resumed(stored, ["algorithm.teacher=start"])
