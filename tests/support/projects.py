"""A project folder with a stored run, for the tests that move or copy it."""

from freewheel.config.loading import load_recipe
from freewheel.config.stored import dump_recipe

RECIPE = """
run = { dir = "runs/one" }
model = { name = "./model" }
lora = { rank = 2 }
algorithm = { name = "grpo", advantage = "plugin.py:advantage" }
[[source]]
name = "own"
env = "code/shop.py:Shop"
tasks = "train.jsonl"
[[source]]
name = "command"
agent = ["sh", "agent.sh", "--fast"]
tasks = "../shared.jsonl"
"""
FILES = ("model/config.json", "plugin.py", "code/shop.py", "train.jsonl", "agent.sh", "../shared.jsonl")


def write_project(tmp_path):
    folder = tmp_path / "home" / "shop"
    for name in (*FILES, "runs/one/episodes.db"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")
    (folder / "recipe.toml").write_text(RECIPE)
    (folder / "runs/one/recipe.toml").write_text(dump_recipe(load_recipe(folder)))
    return folder
