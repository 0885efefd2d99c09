"""`rescore` gives no score where the reward needs what only a live episode has."""

from contextlib import closing

import pytest

import freewheel as fw
from freewheel.commands.rescore import rescore
from freewheel.config.loading import load_recipe
from freewheel.envs.loading import load_env_class
from freewheel.envs.runtime.episode_state import state_read_by_reward
from freewheel.envs.source_files import find_sources
from freewheel.store.folder import RunFolder
from freewheel.store.run_store import RunStore

ENVIRONMENTS = '''
import freewheel as fw

class Stateless(fw.Env):
    def __init__(self):
        self.bonus, self.opened, self.seen = 1, False, []

    def reset(self, task):
        return "Go."

    @fw.tool
    def open(self) -> str:
        """Open it."""
        self.opened = self.info["opened"] = True
        self.seen.append("door")
        return "Open."

    def reward(self, episode):
        return self.bonus * self.info.get("opened", 0)

class Stateful(Stateless):
    def reward(self, episode):
        return self.opened + self.count()

    def count(self):
        return len(self.seen)
'''


@pytest.mark.parametrize(("name", "state"), [("Stateless", []), ("Stateful", ["opened", "seen"])])
def test_state_is_what_an_episode_changes_and_the_reward_reads(tmp_path, name, state):
    (tmp_path / "doors.py").write_text(ENVIRONMENTS)
    env = load_env_class(f"{tmp_path}/doors.py:{name}")
    assert state_read_by_reward(env, find_sources(env).values()) == state


def test_a_reward_that_reads_such_state_is_not_scored_from_its_defaults(tmp_path):
    (tmp_path / "doors.py").write_text(ENVIRONMENTS)
    (tmp_path / "recipe.toml").write_text(
        'model.name = "tiny"\ntools.workers = 0\n[[source]]\nname = "door"\nenv = "doors.py:Stateful"'
    )
    folder = RunFolder(tmp_path)
    with closing(RunStore(folder)) as run_store:
        episode = fw.Episode(fw.Task({}), 0, "door", reward=2.0, turn_rewards=[2.0])
        run_store.ledger.start([episode])
        run_store.ledger.end([(episode, "trained")], 0)
    with pytest.raises(fw.RunError, match=r"reads self\.opened, self\.seen"):
        rescore(folder, load_recipe(tmp_path), None)
