"""A copied run reads its own project's files, and doesn't take their new paths for a new reward."""

import shutil

import pytest

from support.runs import RunFiles, freewheel, write_recipe

ENV = """
from pathlib import Path

import freewheel as fw


class Reads(fw.Env):
    @classmethod
    def tasks(cls, split, options):
        return [{"id": number} for number in range(8)]

    def reset(self, task):
        return Path(self.options["prompt"]).read_text()

    def reward(self, episode):
        return episode.id % 2
"""


@pytest.mark.long
def test_a_copied_run_reads_the_copied_files_and_keeps_its_reward_version(tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "reads.py").write_text(ENV)
    (project / "prompt.txt").write_text("Go.")
    source = {"env": "reads.py:Reads", "options": {"prompt": str(project / "prompt.txt")}}
    recipe = write_recipe(project, source=source, check={"enabled": False}, tools={"workers": 0})
    freewheel("train", recipe, "run.steps=1")
    copy = shutil.copytree(project, tmp_path / "copy")
    (project / "prompt.txt").write_text("This is the original.")

    freewheel("resume", copy / "run", "run.steps=4")
    episodes = RunFiles(copy / "run").episodes(state="trained")
    assert {episode["messages"][0]["content"] for episode in episodes} == {"Go."}
    assert len({episode["reward_version"] for episode in episodes}) == 1
