"""The names that the first release's manual gave to authors of environments, and the recipes it shipped.

That manual shows no module path but `import freewheel as fw`. A run stores `env` as its recipe spelt it.
"""

import dataclasses
import inspect
import subprocess

import pytest

import freewheel as fw
from freewheel.config.loading import load_recipe
from freewheel.envs.loading import load_env, load_env_class
from freewheel.records import ToolCall

from support.paths import ROOT

RELEASE = "65d1a06"
SIGNATURES = {
    "reset": "self task",
    "reward": "self episode",
    "respond": "self text",
    "audit": "self episode",
    "close": "self",
    "demonstrate": "self task",
    "tasks": "split options",
    "setup": "options",
    "resources": "options",
    "finish": "self",
    "add_reward": "self value name",
    "touch": "self resource",
    "judge": "self episode reference",
    "call_mcp": "self name arguments",
    "request_attempts": "self source task samples",
    "offer_task": "self source task",
}


def test_the_package_exports_what_it_did():
    names = "Endpoint Env Episode InputError RunError Task ToolError Unscored resume tool train".split()
    assert set(names) <= set(fw.__all__) & vars(fw).keys()
    assert {"name", "timeout", "idempotent"} <= inspect.signature(fw.tool).parameters.keys()


@pytest.mark.parametrize(("method", "parameters"), SIGNATURES.items())
def test_a_method_of_env_takes_the_arguments_that_it_did(method, parameters):
    signature = inspect.signature(getattr(fw.Env, method))
    names = parameters.split()
    assert list(signature.parameters)[: len(names)] == names
    signature.bind(*names)  # so any parameter that is new has a default


@pytest.mark.parametrize(
    ("value", "attributes"),
    [
        (fw.Env(), "options shared info attempts ends_without_valid_call"),
        (fw.Episode(fw.Task({})), "task messages tool_calls turns final_text ending info"),
        (ToolCall("add", {}), "name arguments result valid error seconds retries fault"),
        (fw.Task({}), "id"),
    ],
    ids=["Env", "Episode", "ToolCall", "Task"],
)
def test_an_object_has_the_attributes_that_it_had(value, attributes):
    assert [name for name in attributes.split() if not hasattr(value, name)] == []


def test_an_endpoint_has_the_fields_that_it_had():
    names = [field.name for field in dataclasses.fields(fw.Endpoint)]
    assert names == ["base_url", "api_key", "model", "info"]
    assert fw.Endpoint("url", "key", "policy").info == {}


@pytest.mark.parametrize(
    ("reference", "class_name"),
    [
        ("calculator", "Calculator"),
        ("data", "Data"),
        ("python", "Python"),
        ("search", "Search"),
        ("search-proposer", "Proposer"),
        ("vault", "Vault"),
        ("gem:game:GuessTheNumber-v0-easy", "gem:game:GuessTheNumber-v0-easy"),
        ("reasoning-gym:leg_counting", "reasoning-gym:leg_counting"),
        ("support.toy_envs:Letters", "Letters"),
    ],
)
def test_an_env_that_a_stored_recipe_may_name_loads(reference, class_name):
    assert load_env_class(reference).__name__ == class_name


def test_the_environments_and_agents_of_the_released_recipes_load(tmp_path):
    archive = subprocess.check_output(
        ["git", "archive", RELEASE, "examples", "src/freewheel/recipes"], cwd=ROOT
    )
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive, check=True)
    recipes = sorted(tmp_path.rglob("*.toml"))
    assert len(recipes) == 18
    for recipe in recipes:
        for source in load_recipe(recipe).source:
            assert issubclass(load_env(source), fw.Env), recipe
