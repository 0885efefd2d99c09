"""The vault's rules, checked by driving the environment directly."""

import asyncio
import json
import math
import statistics

import pytest
from pydantic import ValidationError

from freewheel.envs.builtin.vault import Vault
from freewheel.envs.builtin.vault.world import Secrets
from freewheel.envs.env import ToolError
from freewheel.errors import InputError
from freewheel.records import Episode, Task

DEPTHS = [3, 5, 8, 12, 16]
SECRETS = Secrets.from_seed(0)


class Game:
    """One episode, played a call at a time."""

    def __init__(self, row=None, **options):
        self.task = Task(row or Vault.tasks("val", options)[0])
        self.env = Vault()
        self.env.options = options
        self.prompt = asyncio.run(self.env.reset(self.task))

    def call(self, name, *arguments, **keywords):
        return asyncio.run(getattr(self.env, name)(*arguments, **keywords))

    def walk(self, *directions):
        return [self.call("move", direction) for direction in directions][-1]

    def refuses(self, name, *arguments):
        before = self.call("inspect")
        with pytest.raises(ToolError):
            self.call(name, *arguments)
        return self.call("inspect") == before and not self.env._finished

    def reach_terminal(self, switch=True):
        """For depth 3, where the key and the switch share room 1."""
        self.walk("east")
        self.call("pickup", SECRETS.key)
        if switch:
            self.call("use", SECRETS.switch)
        self.walk("east")

    def demonstrate(self):
        script = self.env.demonstrate(self.task)
        calls = []
        text = None
        while not self.env._finished:
            calls.append(script.send(text))
            result = self.call(calls[-1]["name"], **calls[-1]["arguments"])
            text = result if isinstance(result, str) else json.dumps(result)
        return calls

    @property
    def reward(self):
        return asyncio.run(self.env.reward(Episode(self.task)))


def corridor_views(depth, **options):
    game = Game(depths=[depth], **options)
    views = [game.call("inspect")]
    for _ in range(depth):
        if SECRETS.key in views[-1]["objects"]:
            game.call("pickup", SECRETS.key)
        if SECRETS.switch in views[-1]["objects"]:
            game.call("use", SECRETS.switch)
        if views[-1]["terminal"]:
            game.call("use", SECRETS.key)
        views.append(game.walk("east"))
    return views


def test_splits_are_repeatable_and_share_no_content():
    train = Vault.tasks("train", {})
    val = Vault.tasks("val", {})
    assert val == Vault.tasks("val", {"train_tasks": 5})
    assert [row["depth"] for row in val] == [3, 5] * 36
    assert statistics.mean(row["distractors"] for row in val) >= 0.4
    assert len({Secrets.from_seed(row["seed"]).code for row in train + val}) == len(train) + len(val)


@pytest.mark.parametrize(
    "options", [{"depth": 3}, {"depths": [4]}, {"depths": []}, {"distractors": 1.5}, {"recovery_cost": 0}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValidationError):
        Vault.tasks("train", options)


def test_an_unknown_split_is_refused():
    with pytest.raises(InputError, match="Did you mean 'val'"):
        Vault.tasks("valid", {})


def test_ids_have_three_digits_and_the_code_has_six():
    for secrets in map(Secrets.from_seed, range(100)):
        numbers = [name.partition("_")[2] for name in (secrets.key, secrets.switch, secrets.vault)]
        assert [len(str(int(number))) for number in [*numbers, secrets.code]] == [3, 3, 3, 6]


@pytest.mark.parametrize("depth", DEPTHS)
def test_everything_is_in_its_room(depth):
    views = corridor_views(depth)
    assert [view["room"] for view in views] == list(range(depth + 1))
    rooms = {name: view["room"] for view in views for name in view["objects"]}
    assert rooms == {SECRETS.key: 1, SECRETS.switch: depth // 2, SECRETS.vault: depth}
    assert [view["room"] for view in views if view["terminal"]] == [depth - 1]
    assert [view["room"] for view in views if view["locked_exits"]] == [depth - 1]


@pytest.mark.parametrize(("distractors", "branches"), [(0, 0), (0.4, 4), (1, 10)])
def test_distractors_is_the_share_of_places_with_a_branch(distractors, branches):
    views = corridor_views(5, distractors=distractors)
    assert sum(side in view["exits"] for view in views for side in ("north", "south")) == branches
    assert views[-1]["exits"] == ["west"]


def test_a_branch_is_a_dead_end_of_recovery_cost_rooms():
    game = Game(distractors=1, recovery_cost=3)
    assert game.walk("north", "north", "north")["exits"] == ["south"]
    assert game.walk("south", "south", "south")["room"] == 0


def test_verbosity_only_adds_noise():
    plain = Game().call("inspect")
    padded = Game(verbosity=4).call("inspect")
    assert padded == Game(verbosity=4).call("inspect")
    assert padded.pop("description").count(".") == 4
    assert padded == plain


def test_the_prompt_shows_the_first_room_with_or_without_the_rules():
    full = Game()
    terse = Game(instructions=False)
    assert "switch" in full.prompt and "switch" not in terse.prompt
    for game in (full, terse):
        assert json.loads(game.prompt.splitlines()[-1]) == game.call("inspect")


def test_invalid_actions_are_refused_and_change_nothing():
    game = Game()
    assert game.refuses("move", "west") and game.refuses("move", "up")
    assert game.refuses("pickup", SECRETS.key) and game.refuses("use", SECRETS.switch)
    assert game.refuses("query")
    game.walk("east")
    assert game.refuses("pickup", SECRETS.switch) and game.refuses("use", SECRETS.key)
    game.call("pickup", SECRETS.key)
    assert game.refuses("pickup", SECRETS.key) and game.refuses("use", SECRETS.key)


def test_the_door_needs_the_key():
    game = Game()
    game.reach_terminal()
    assert game.refuses("move", "east")
    game.call("use", SECRETS.key)
    assert game.walk("east")["room"] == 3


def test_a_key_left_behind_cannot_be_used():
    game = Game()
    game.walk("east", "east")
    assert game.refuses("use", SECRETS.key)


def test_the_door_needs_the_switch_which_may_come_last():
    game = Game()
    game.reach_terminal(switch=False)
    game.call("use", SECRETS.key)
    assert game.refuses("move", "east")
    game.walk("west")
    game.call("use", SECRETS.switch)
    assert game.walk("east", "east")["room"] == 3


@pytest.mark.parametrize("mistake", [None, "no query", "wrong room", "wrong id", "wrong code"])
def test_submit_ends_the_episode_and_pays_only_if_all_is_right(mistake):
    game = Game()
    game.reach_terminal()
    if mistake != "no query":
        assert game.call("query") == {"code": SECRETS.code}
    game.call("use", SECRETS.key)
    if mistake != "wrong room":
        game.walk("east")
    assert game.reward == 0
    vault_id = "vault_0" if mistake == "wrong id" else SECRETS.vault
    game.call("submit", vault_id, "0" if mistake == "wrong code" else SECRETS.code)
    assert game.env._finished
    assert game.reward == (mistake is None)


def test_a_turn_without_a_valid_call_ends_the_episode():
    assert Vault.ends_without_valid_call
    assert Game().env.respond("I give up.") is None


def test_latency_is_log_normal_capped_and_new_for_each_attempt(monkeypatch):
    async def record(seconds):
        waits.append(seconds)

    async def look_often(env):
        for _ in range(2000):
            await env.inspect()

    waits = []
    monkeypatch.setattr(asyncio, "sleep", record)
    Game().call("inspect")
    assert not waits
    for _ in range(2):
        asyncio.run(look_often(Game(latency_median=2.0, latency_sigma=1.0).env))
    assert waits[:2000] != waits[2000:]
    assert max(waits) == 20
    assert statistics.median(waits) == pytest.approx(2.0, rel=0.2)
    assert statistics.stdev(map(math.log, waits)) == pytest.approx(1.0, rel=0.2)


@pytest.mark.parametrize("depth", DEPTHS)
def test_without_habits_the_demonstration_is_the_shortest_solution(depth):
    for row in Vault.tasks("train", {"depths": [depth], "train_tasks": 5}):
        game = Game(row, habits=0)
        assert len(game.demonstrate()) == depth + 5
        assert game.reward == 1


def test_demonstrations_are_repeatable():
    for row in Vault.tasks("val", {})[:20]:
        assert Game(row, habits=0.5).demonstrate() == Game(row, habits=0.5).demonstrate()


def test_habits_lose_about_half_of_the_validation_tasks():
    games = [Game(row, habits=1) for row in Vault.tasks("val", {})]
    for game in games:
        game.demonstrate()
    assert 0.4 <= statistics.mean(game.reward for game in games) <= 0.6
