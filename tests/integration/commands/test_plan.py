"""`freewheel plan` as a command, and its count of a real model's parameters."""

import json
import re

import pytest
from pytest import approx

from freewheel.commands.plan.memory import ModelSize
from freewheel.commands.plan.ranking import MEASURED_ERROR
from freewheel.model.folder import read_config

from support.models import plain_model, save_model
from support.paths import ROOT
from support.runs import freewheel, write_recipe

FLAGS = "--decode-seconds 0.01 --token-seconds 1e-4 --prefill-seconds 1e-5".split()
FLAGS += ["--train-seconds", "1e-4", "--turn-tokens", "50"]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {}), ("qwen3_moe", {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32})],
)
def test_parameters_are_counted_from_the_configuration(tmp_path, kind, settings):
    folder = save_model(tmp_path, kind, tie_word_embeddings=kind == "llama", **settings)
    assert ModelSize.of(read_config(folder)).parameters == approx(
        plain_model(folder).num_parameters(), rel=0.02
    )


def test_a_plan_tries_only_trainers_that_can_have_the_mesh(tmp_path):
    arguments = ("plan", write_recipe(tmp_path, trainer={"workers": 2, "context_parallel": 2}), *FLAGS)
    splits = json.loads(freewheel(*arguments, "--devices", 5, "--steps", 10, "--json").stdout)["splits"]
    assert {split["trainers"] for split in splits} == {2, 4}
    assert all(split["communicating"] > 0 for split in splits)
    (fastest,) = (split["steps_per_hour"] for split in splits if split["fastest"])
    assert fastest == max(split["steps_per_hour"] for split in splits)
    assert "a multiple of 2" in freewheel(*arguments, "--devices", 5, "--trainers", 3, status=2).stderr


def test_a_plan_from_flags_lists_each_split_and_says_that_it_is_simulated(tmp_path):
    arguments = ("plan", write_recipe(tmp_path), "--devices", 3, "--steps", 10)
    title, table, advice = freewheel(*arguments, *FLAGS).stdout.split("\n\n")
    assert title.startswith("Simulated, not measured")
    assert re.match(r"The fastest that fits: schedule.mode=.*\nToo close to it to rank.*\n  schedule", advice)
    assert [" ".join(line.split()[:3]) for line in table.splitlines()[1:]] == [
        f"{mode} {count} {3 - count}"
        for count in (1, 2, 3)
        for mode in ("sync", "async", "hybrid")
        if (mode, count) != ("async", 3)
    ]
    assert "None fits" in freewheel(*arguments, *FLAGS, "--device-gb", 1).stdout
    refusal = freewheel(*arguments, "algorithm.teacher=some/model", *FLAGS[:6], status=2).stderr
    assert "give --train-seconds, --teacher-seconds, --turn-tokens" in refusal
    assert (
        "--trainers must be from 1 to the 3"
        in freewheel(*arguments, *FLAGS, "--trainers", 4, status=2).stderr
    )
    assert "not a run folder" in freewheel(*arguments, "--run", tmp_path, status=2).stderr


def test_the_margin_is_the_worst_error_in_a_ratio_that_the_manual_reports():
    page = (ROOT / "docs" / "performance.md").read_text()
    section = page.partition("### The accuracy of `freewheel plan`")[2].partition("\n#")[0]
    rows = [re.findall(r"\d, ([+\N{MINUS SIGN}]\d+)%", line) for line in section.splitlines()]
    factors = [[1 + int(cell.replace("\N{MINUS SIGN}", "-")) / 100 for cell in row] for row in rows if row]
    assert max(max(row) / min(row) - 1 for row in factors) == approx(MEASURED_ERROR, abs=0.005)
