"""GEM's games and Reasoning Gym's data sets."""

import asyncio

import pytest

from freewheel.chat.formats.hermes import format_call
from freewheel.envs.adapters.reasoning_gym import HARMLESS

from support.runs import write_recipe
from support.task_sources import play_sampled, play_turns, with_sources


def test_a_gem_game_pays_for_each_turn_and_its_episodes_do_not_share_random_state(tmp_path):
    import gem

    game = gem.make("game:GuessTheNumber-v0-hard")
    game.reset(seed=48 + 3)
    wrong = game.game_number % 20 + 1
    turns = [f"\\boxed{{{guess}}}" for guess in (wrong, wrong, game.game_number)]
    expected = [game.step(turn)[1] for turn in turns]

    async def work(task_source):
        episodes = await asyncio.gather(*(play_turns(task_source, turns, task) for task in [3, 4, 5] * 6))
        cut = await play_sampled(task_source, ["I think " * 20])
        dodged = await play_turns(task_source, [format_call("price", {"item": "tea"})])
        return episodes[::3], cut, dodged

    episodes, cut, dodged = with_sources(
        write_recipe(tmp_path, source={"env": "gem:game:GuessTheNumber-v0-hard"}),
        work,
        "rollout.max_episode_tokens=2000",
    )
    assert expected == [0, 0, 1]
    for episode in episodes:
        assert (episode.turn_rewards, episode.ending) == (expected, "finished")
        assert episode.messages[0]["content"] == episodes[0].messages[0]["content"]
    assert cut.ending == "max_tokens" and cut.reward == dodged.reward < 0


def test_reasoning_gym_scores_the_last_answer_with_its_own_verifier(tmp_path):
    from reasoning_gym import create_dataset

    entry = create_dataset("leg_counting", seed=0, size=100, max_animals=3)[48]
    right = f"<answer>{entry['answer']}</answer>"

    async def work(task_source):
        return [
            await play_turns(task_source, [turn])
            for turn in (f"<answer>-1</answer> no, {right}", "<answer>x</answer>", entry["answer"])
        ]

    source = {"env": "reasoning-gym:leg_counting", "options": {"max_animals": 3}}
    episodes = with_sources(write_recipe(tmp_path, source=source), work)
    assert [episode.reward for episode in episodes] == [1, 0, 0]
    assert episodes[0].messages[1]["content"] == entry["question"]


@pytest.mark.parametrize("name", HARMLESS)
def test_an_answer_never_runs_as_code_and_right_ones_still_score(name, tmp_path):
    from reasoning_gym import create_dataset

    answers = [entry["answer"] for entry in create_dataset(name, seed=0, size=56)][48:]
    code = f"__import__('os').mkdir({str(tmp_path / 'ran')!r})"

    async def work(task_source):
        await play_turns(task_source, [f"<answer>{code}</answer>"])
        return [
            await play_turns(task_source, [f"<answer>{answer}</answer>"], task)
            for task, answer in enumerate(answers)
        ]

    episodes = with_sources(write_recipe(tmp_path, source={"env": f"reasoning-gym:{name}"}), work)
    # Some of its own answers leave the integral unsolved, which would pass for every task.
    assert [episode.reward for episode in episodes] == ["Integral" not in answer for answer in answers]
    assert not (tmp_path / "ran").exists()
