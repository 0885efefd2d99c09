"""Rewritten conversations, rendered in part, against whole renderings."""

import random

import pytest
from tokenizers import AddedToken

from freewheel.chat.renderer import Renderer
from freewheel.chat.rewrites import PieceEncoder, RewriteRenderer

from support.chats import SCHEMAS, make_renderer, make_tokenizer, template_source, user


def exchange(number, rng, calls):
    turn = {"role": "assistant", "content": f"Turn {number}"}
    if rng.random() < 0.6:
        turn["reasoning_content"] = f"Thought {number}"
    if not calls:
        return [turn, user(f"Reply {number} <|im_end|>")]
    function = {"name": "pin", "arguments": f'{{"label": "{number}"}}'}
    turn["tool_calls"] = [{"id": f"call_{number}", "type": "function", "function": function}]
    return [turn, {"role": "tool", "tool_call_id": f"call_{number}", "content": f"Result {number}"}]


def versions(seed, count):
    """Each adds an exchange. Most also change a recent message, and a few drop exchanges from anywhere."""
    rng = random.Random(seed)
    messages = [{"role": "system", "content": "Be brief."}, user("Begin")]
    for number in range(count):
        messages = messages + exchange(number, rng, calls=rng.random() < 0.75)
        if rng.random() < 0.6:
            index = max(1, len(messages) - rng.randint(1, 7))
            messages[index] = messages[index] | {"content": f"Changed {number}"}
        if rng.random() < 0.1:
            start = rng.randrange(2, len(messages), 2)
            del messages[start : start + 2]
        yield messages


class CountingRenderer:
    """Counts the messages that the template is given."""

    def __init__(self, renderer):
        self.renderer = renderer
        self.messages = 0

    def prompt(self, messages, *arguments):
        self.messages += len(messages)
        return self.renderer.prompt(messages, *arguments)


def check(renderer, conversations):
    """Returns the share of the messages that were rendered."""
    counting = CountingRenderer(renderer)
    rewrites = RewriteRenderer(counting, PieceEncoder(renderer))
    total = 0
    for messages in conversations:
        assert list(rewrites.render(messages, SCHEMAS)) == renderer.prompt(messages, SCHEMAS)
        total += len(messages)
    return counting.messages / total


@pytest.mark.parametrize("template", ["qwen3", "smollm2"])
def test_a_rewrite_gives_the_whole_renderings_tokens_from_a_few_messages(template):
    assert check(make_renderer(template), versions(0, 50)) < 0.8


@pytest.mark.parametrize("extra", ["loop.index", "loop.revindex", "loop.index > 30", "messages | length"])
def test_a_template_that_numbers_its_messages_is_rendered_whole(extra):
    source = (
        "{% for m in messages %}<|im_start|>{{ m.role }} {{ EXTRA }}\n{{ m.content }}<|im_end|>{% endfor %}"
    )
    renderer = Renderer(make_tokenizer(), source.replace("EXTRA", extra), {}, [])
    check(renderer, versions(1, 25))


def test_a_text_is_not_cut_before_a_marker_that_takes_the_space_before_it():
    tokenizer = make_tokenizer()
    assert Renderer(tokenizer, template_source("qwen2_5"), {}, []).turn_markers == ["<|im_end|>"]
    tokenizer.add_special_tokens([AddedToken("<|im_end|>", lstrip=True, special=True)])
    renderer = Renderer(tokenizer, template_source("qwen2_5"), {}, [])
    text = "a <|im_end|>b <|im_end|>"
    assert renderer.turn_markers == []
    assert PieceEncoder(renderer).encode(text) == renderer.vocabulary.encode(text)
