"""The search environment on a user's corpus and retriever."""

import pytest

from freewheel.chat.formats.hermes import format_call
from freewheel.envs.builtin.search.env import Search
from freewheel.rollout.scripted import saying

from support.builtin_envs import play_scripts, tool_results
from support.servers import serving


def test_a_users_corpus_is_searched_and_citations_must_hold_the_answer(tmp_path):
    (tmp_path / "docs.csv").write_text(
        "id;title;text\n007;Life;The number is 42.\nb;Cats;Cats purr. 420 do.\n"
    )
    options = {"corpus": str(tmp_path / "docs.csv"), "citations": True, "snippet": 10}
    assert tool_results(Search, "search", "query", ["purr", "zebra"], **options) == [
        "[b] Cats: Cats purr....",
        "Nothing was found.",
    ]
    read = [format_call("read", {"id": name}) for name in ("007", "b")]
    answers = ["42 [007]", "42 [b]", "41 [007]", "42 [007] [b] [c] [d]"]
    episodes = play_scripts(
        Search, [*(saying([*read, answer]) for answer in answers), saying(["42 [007]"])], **options
    )
    parts = [tuple(episode.reward_parts.values()) for episode in episodes]
    assert parts == [(1, 1), (1, 0), (0, 0), (1, 0), (1, 0)]
    assert episodes[0].touched == Search.resources(options) == ["007", "b"]


def test_a_users_retriever_is_retried_and_its_passages_can_be_read():
    answers = iter([(503, {}, {}), (200, {"results": [{"id": 5, "text": "It is 42 today."}]}, {})])
    turns = [format_call("search", {"query": "it"}), format_call("read", {"id": "5"}), "42 today"]
    with serving(lambda _: next(answers)) as server:
        (episode,) = play_scripts(Search, [saying(turns)], retriever=server.url, metric="f1", snippet=5)
    assert server.requests[0]["body"] == {"query": "it", "k": 3}
    assert [(tool_call.result, tool_call.retries) for tool_call in episode.tool_calls] == [
        ("[5] It is...", 1),
        ("[5] It is 42 today.", 0),
    ]
    assert episode.reward == pytest.approx(2 / 3)
