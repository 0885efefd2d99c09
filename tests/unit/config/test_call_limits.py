"""A built-in environment's own limit on a call has to come before the runtime's."""

import pytest

from freewheel.config.loading import load_recipe
from freewheel.config.stored import dump_recipe
from freewheel.errors import InputError


@pytest.mark.parametrize("recipe", ["python", "data"])
@pytest.mark.parametrize("override", ["source.0.options.seconds=30", "tools.timeout=5"])
def test_a_limit_that_could_never_apply_is_refused(recipe, override):
    with pytest.raises(InputError, match=r"options\.seconds .* must be under"):
        load_recipe(recipe, [override])
    assert load_recipe(recipe, [override, "source.0.tool_timeout=40"]).source[0].tool_timeout == 40


def test_a_stored_run_with_such_a_limit_still_opens(tmp_path):
    recipe = load_recipe("python")
    recipe.source[0].options["seconds"] = 60
    (tmp_path / "recipe.toml").write_text(dump_recipe(recipe))
    (tmp_path / "episodes.db").touch()
    assert load_recipe(tmp_path).source[0].options["seconds"] == 60
