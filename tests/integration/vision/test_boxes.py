"""The built-in visual task, and its control with shuffled pictures."""

import runpy

from freewheel.chat.formats.hermes import format_call
from freewheel.envs.builtin.boxes import COLORS, Boxes
from freewheel.image import images_in, text_of
from freewheel.rollout.scripted import demonstration, saying
from freewheel.vision.intake import open_picture

from support.builtin_envs import play_scripts
from support.paths import ROOT

TASKS = Boxes.tasks("val", {})[:6]


def texts_shown(episode):
    return [text_of(message["content"]) for message in episode.messages if message["role"] != "assistant"]


def test_only_the_pictures_tell_one_task_from_another():
    episodes = play_scripts(Boxes, [demonstration] * 6, TASKS)
    assert [episode.reward for episode in episodes] == [1] * 6
    assert all(texts_shown(episode) == texts_shown(episodes[0]) for episode in episodes)
    assert len({image for episode in episodes for image in images_in(episode.messages)}) == 12
    for episode in episodes:
        circle, _ = map(open_picture, images_in(episode.messages))
        assert {color for _, color in circle.getcolors()} == {(255, 255, 255), COLORS[episode.task["color"]]}
    trained = {task["seed"] for task in Boxes.tasks("train", {})}
    assert not trained & {task["seed"] for task in Boxes.tasks("val", {})}


def test_the_wrong_box_earns_nothing_and_a_second_stays_shut():
    task = TASKS[0]
    wrong = next(color for color in COLORS if color != task["color"])
    calls = [format_call("open_box", {"color": color}) for color in ("pink", wrong, task["color"])]
    (episode,) = play_scripts(Boxes, [saying([*calls, str(task["numbers"][wrong])])], [task])
    assert [call.error for call in episode.tool_calls] == [True, False, True]
    assert (episode.reward, len(images_in(episode.messages))) == (0, 2)


def test_the_control_shows_the_pictures_of_other_tasks():
    shuffled = runpy.run_path(str(ROOT / "benchmarks" / "shuffled_boxes.py"))["ShuffledBoxes"]
    true, control = (play_scripts(env, [demonstration] * 6, TASKS) for env in (Boxes, shuffled))
    for episode, other in zip(true, control, strict=True):
        assert texts_shown(episode) == texts_shown(other)
        assert not set(images_in(episode.messages)) & set(images_in(other.messages))
