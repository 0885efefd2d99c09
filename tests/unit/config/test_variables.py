"""`"$NAME"` in a recipe, and what a resume says of a changed key."""

import pytest

import freewheel as fw
from freewheel.config.loading import load_recipe
from freewheel.config.resuming import describe_changes, load_resumed
from freewheel.config.sharing import shareable_event
from freewheel.config.stored import VARIABLES_HEADER, dump_recipe
from freewheel.redaction import Secrets, without_credentials

RECIPE = """
model = { name = "$MODEL" }
health = { webhook = "$HOOK" }
eval = [{}]
[[source]]
env = "$ENV"
options = { api_key = "$KEY", mirrors = ["$KEY"], currency = "$$USD", price = "$5", shell = "echo $KEY" }
"""
VALUES = {"MODEL": "tiny", "HOOK": "https://example.com/h00k-0f-m1ne", "ENV": "vault", "KEY": "$ALSO_A_KEY"}


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    for name, value in VALUES.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "recipe.toml").write_text(RECIPE)
    return load_recipe(tmp_path)


def store(recipe, folder):
    (folder / "episodes.db").touch()
    (folder / "recipe.toml").write_text(dump_recipe(recipe))
    return folder / "recipe.toml"


def test_any_string_can_be_a_variable_and_only_its_name_is_stored(recipe, tmp_path, monkeypatch):
    key = VALUES["KEY"]
    options = {"api_key": key, "mirrors": [key], "currency": "$USD", "price": "$5", "shell": "echo $KEY"}
    assert recipe.source[0].options == recipe.eval[0].options == options
    assert (recipe.source[0].name, recipe.health.webhook) == ("vault", VALUES["HOOK"])
    stored = store(recipe, tmp_path)
    assert key not in stored.read_text() and "h00k" not in stored.read_text()
    monkeypatch.setenv("KEY", "an0ther-key")
    monkeypatch.delenv("MODEL")  # what isn't private is stored with its value
    assert load_resumed(stored, ()).eval[0].options == options | {
        "api_key": "an0ther-key",
        "mirrors": ["an0ther-key"],
    }


def test_an_unset_variable_is_named_unless_it_is_not_needed(recipe, tmp_path, monkeypatch):
    stored = store(recipe, tmp_path)
    monkeypatch.delenv("HOOK")
    with pytest.raises(fw.InputError, match=r"health\.webhook: the variable HOOK"):
        load_resumed(stored, ())
    assert load_recipe(stored, runs_episodes=False).model.name == "tiny"
    assert load_resumed(stored, ["health.webhook=http://other"]).health.webhook == "http://other"


def test_in_a_run_of_the_first_release_only_the_webhook_is_a_variable(recipe, tmp_path):
    stored = store(recipe, tmp_path)
    stored.write_text(stored.read_text().replace(VARIABLES_HEADER, ""))
    loaded = load_resumed(stored, ())
    assert (loaded.source[0].options["api_key"], loaded.health.webhook) == ("$KEY", VALUES["HOOK"])
    assert load_resumed(store(loaded, tmp_path), ()).source[0].options["api_key"] == "$KEY"


def test_a_resume_names_a_changed_key_and_neither_of_its_values():
    old = load_recipe("vault-ppo", ["source.0.options.note=old"])
    new = load_recipe("vault-ppo", ["source.0.options.note=new", "run.steps=70", "engine.flags=['new']"])
    assert describe_changes(old, new) == [
        "engine.flags has changed.",
        "eval.val.options.note has changed.",
        f"run.steps is 70, and was {old.run.steps}.",
        "source.vault.options.note has changed.",
    ]
    earlier = {
        "kind": "resumed",
        "message": "Resuming /r after step 2. source.a.options.k is 'b', and was 'a'.",
    }
    assert shareable_event(earlier, Secrets())["message"] == "Resuming /r after step 2."


@pytest.mark.parametrize(
    "override",
    [
        "engine.urls=['http://me:pw@host']",
        "health.webhook=host/pw",
        "engine.flags=--key pw",
        "source.0.options=['pw']",
        "trackers.wandb.project=a/pw",
    ],
)
def test_a_refused_setting_is_not_quoted_if_it_may_be_private(override):
    with pytest.raises(fw.InputError, match="hidden") as refusal:
        load_recipe("vault-ppo", [override])
    assert "pw" not in str(refusal.value)


def test_a_new_key_changes_nothing_that_bears_on_scores():
    def settings(key, secret="rosebud"):
        options = {"api_key": key, "db": f"pg://me:{key}@db", "secret": secret}
        return without_credentials({"options": options, "agent": ["run", "--api-key", key]})

    assert settings("first") == settings("second") != settings("first", secret="xanadu")
