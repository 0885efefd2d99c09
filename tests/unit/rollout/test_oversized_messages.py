"""Megabytes of text from an environment are cut before they are tokenised or stored."""

import pytest

import freewheel as fw
from freewheel.chat.vocabulary import Vocabulary
from freewheel.rollout.runner import PromptTooLong

from support.chats import play


class Flood(fw.Env):
    """Responds with as much text as the turn asks for."""

    def reset(self, task):
        return "word " * task["prompt"]

    def respond(self, text):
        return {
            "one": "word " * 2_000_000,
            "many": [{"role": "user", "content": "word " * 200}] * 10_000,
            "long": "word " * 6000,
        }[text]

    def reward(self, episode):
        return 0.5


@pytest.fixture
def longest_text(monkeypatch):
    sizes = [0]
    encode = Vocabulary.encode

    def measured(self, text, *args, **kwargs):
        sizes.append(len(text))
        return encode(self, text, *args, **kwargs)

    monkeypatch.setattr(Vocabulary, "encode", measured)
    return lambda: max(sizes)


@pytest.mark.parametrize(("max_turns", "ending"), [(8, "max_tokens"), (1, "max_turns")])
@pytest.mark.parametrize("kind", ["one", "many"])
def test_megabytes_from_respond_are_neither_tokenised_nor_stored(longest_text, kind, max_turns, ending):
    episode = play(Flood, [kind], task={"prompt": 1}, max_turns=max_turns, max_episode_tokens=32768)
    assert (episode.ending, episode.reward) == (ending, 0.5)
    assert longest_text() < 2000 and len(str(episode.messages)) < 25_000
    assert episode.messages[-1]["content"].endswith("characters cut]")


def test_a_prompt_of_megabytes_is_skipped_without_being_tokenised(longest_text):
    with pytest.raises(PromptTooLong):
        play(Flood, [], task={"prompt": 2_000_000})
    assert longest_text() < 2000


def test_a_long_response_that_fits_is_left_whole():
    episode = play(Flood, ["long", "long"], task={"prompt": 1}, max_turns=2, max_episode_tokens=32768)
    assert episode.turns == 2 and episode.messages[2]["content"] == "word " * 6000
