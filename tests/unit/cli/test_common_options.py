"""`--version`, `--json` and shell completion."""

import json
import tomllib

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from freewheel.cli.app import app

from support.paths import ROOT
from support.play_projects import write_desk

WITHOUT_FIGURES = {"init", "dashboard", "trace", "serve"}


def test_the_version_is_the_packages():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert CliRunner().invoke(app, ["--version"]).stdout == f"freewheel {version}\n"


def test_every_command_that_reports_figures_can_print_json():
    for name, command in get_command(app).commands.items():
        flags = {flag for parameter in command.params for flag in parameter.opts}
        assert name in WITHOUT_FIGURES or ("--jsonl" if name == "episodes" else "--json") in flags, name


def test_what_an_environment_prints_stays_out_of_the_json(tmp_path):
    recipe = write_desk(tmp_path)
    with recipe.with_name("desk.py").open("a") as file:
        file.write("print('being imported')\n")
    result = CliRunner().invoke(app, ["check", str(recipe), "tools.workers=0", "--seconds", "0.1", "--json"])
    assert "passed" in json.loads(result.stdout)
    assert "being imported" in result.stderr


@pytest.mark.parametrize(
    ("line", "offers"),
    [
        ("pla", ["play", "plan"]),
        ("play r.toml --hum", ["--human"]),
        ("play calc", ["calculator"]),
        ("train sea", []),
        ("train r.toml trainer.batch_s", ["trainer.batch_size="]),
        ("resume run source.shop.reward.wei", ["source.shop.reward.weights="]),
        ("eval run eval.0.max_tur", ["eval.0.max_turns=", "eval.0.max_turn_tokens="]),
        ("train r.toml nothing.", []),
    ],
)
def test_bash_is_offered_commands_options_recipes_and_keys(line, offers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "seashore.toml").touch()
    variables = {
        "_FREEWHEEL_COMPLETE": "complete_bash",
        "COMP_WORDS": f"freewheel {line}",
        "COMP_CWORD": str(len(line.split())),
    }
    result = CliRunner().invoke(app, prog_name="freewheel", env=variables)
    assert (result.exit_code, result.stdout.split()) == (0, offers)
