"""A proposer and a solver, by script and in a whole run."""

import pytest
from pytest import approx

from freewheel.chat.formats.hermes import format_call
from freewheel.envs.builtin.search.archipelago import archipelago

from support.runs import RunFiles, freewheel
from support.task_sources import play_sampled, with_sources


def propose(example, **changes):
    """The turns that find an example's evidence and propose it."""
    ids = {row["title"]: row["id"] for row in archipelago()[0]}
    proposal = {
        "question": example["question"],
        "answer": example["answer"],
        "evidence": [ids[title] for title in example["hops"]],
    }
    return [
        *(format_call("search", {"query": title}) for title in example["hops"][1:]),
        format_call("propose", proposal | changes),
    ]


@pytest.mark.parametrize(("solved", "challenge", "offers"), [(0, 0, 0), (1, 0.75, 1), (2, 1, 1), (4, 0, 1)])
def test_a_proposer_is_paid_for_a_question_that_is_answered_only_sometimes(solved, challenge, offers):
    async def work(proposer, solver):
        example = proposer.tasks[0]["example"]
        return await play_sampled(
            proposer, [*propose(example), *[example["answer"]] * solved, *["No idea"] * 4], solver
        )

    episode = with_sources(
        "search-self-play", work, "rollout.max_turn_tokens=500", "rollout.max_episode_tokens=4000"
    )
    assert episode.reward_parts == approx({"supported": 1, "challenge": challenge})
    assert [(proposed.source, dict(proposed.task)) for proposed in episode.proposed_tasks] == [
        ("solve", episode.info["proposal"])
    ] * offers


@pytest.mark.parametrize(
    ("changes", "flaw"),
    [
        ({"answer": "Atlantis"}, "does not hold the answer"),
        ({"evidence": ["p0", "p1"]}, "that you have seen"),
        ({"question": "Which island am I thinking of?"}, "leads to it"),
        ({"answer": ""}, "from 1 to 6 words"),
        ({"answer": "port"}, "gives its answer away"),
    ],
)
def test_a_question_that_its_evidence_does_not_support_earns_nothing_and_is_not_attempted(changes, flaw):
    async def work(proposer, solver):
        return await play_sampled(proposer, propose(proposer.tasks[0]["example"], **changes), solver)

    episode = with_sources(
        "search-self-play", work, "rollout.max_turn_tokens=500", "rollout.max_episode_tokens=4000"
    )
    assert (episode.reward, episode.proposed_tasks) == (0, []) and flaw in episode.tool_calls[-1].result


def test_a_question_must_start_from_the_tasks_own_passage():
    async def work(proposer, solver):
        other = proposer.tasks[-1]["example"]
        turns = [format_call("search", {"query": other["hops"][0]}), *propose(other)]
        return await play_sampled(proposer, turns, solver)

    episode = with_sources(
        "search-self-play", work, "rollout.max_turn_tokens=500", "rollout.max_episode_tokens=4000"
    )
    assert episode.reward == 0 and "the passage that you were given" in episode.tool_calls[-1].result


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_the_self_play_recipe_trains_both_roles(tmp_path):
    freewheel("train", "search-self-play", f"run.dir={tmp_path}")
    run = RunFiles(tmp_path)
    run.assert_each_step_was_done_once()
    episodes = {episode["id"]: episode for episode in run.episodes()}
    backward = []
    for record in run.records():
        for update in record.updates:
            for micro_batch in update:
                backward += [episodes[record.episodes[index]] for index, _ in micro_batch]
    assert any(episode["reward_parts"].get("challenge") for episode in backward)
    assert any(episode["source"] == "solve" and "hops" not in episode["task"] for episode in backward)
