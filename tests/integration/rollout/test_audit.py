"""An episode's audit: who gives it, and that nothing it does can reach the reward."""

import asyncio
import os
import sqlite3
import time

import pytest

import freewheel as fw

from support.chats import play
from support.servers import serving, verdict


class Audited(fw.Env):
    """Its audit does what the episode's last turn says."""

    def reset(self, task):
        self.db = sqlite3.connect(":memory:")  # it can only be closed on this thread
        return task["question"]

    def reward(self, episode):
        return 1.0

    def audit(self, episode):
        match episode.final_text:
            case "raise":
                raise ConnectionError("the hidden tests are down")
            case "hang":
                time.sleep(5)
            case "crash":
                os._exit(1)
            case "meddle":
                episode.turn_rewards[0] = 9.0
                self.add_reward(9.0)
            case "nan":
                return float("nan")
        return 0.25

    def close(self):
        self.db.close()


class NeverAudits(Audited):
    """Its audit hangs, so a test passes only if that is never called."""

    async def audit(self, episode):
        await asyncio.sleep(10_000)


@pytest.mark.parametrize(
    ("text", "workers", "audit", "error"),
    [
        ("fine", 1, 0.25, None),
        ("meddle", 0, 0.25, None),
        ("raise", 0, None, "the hidden tests are down"),
        ("nan", 0, None, "no finite number"),
        ("hang", 0, None, "took over 1 s"),
        ("crash", 1, None, "was lost in audit"),
    ],
)
def test_whatever_the_audit_does_the_episode_keeps_its_reward(text, workers, audit, error):
    episode = play(Audited, [text], audit_share=1.0, tool_workers=workers, tool_timeout=1.0)
    assert (episode.reward, episode.turn_rewards, episode.error, episode.audit) == (1.0, [1.0], None, audit)
    assert error in episode.audit_error if error else episode.audit_error is None


def test_a_second_judge_audits_in_place_of_the_method_and_sees_the_reference():
    with serving(lambda body: verdict(3)) as server:
        judge = {
            "url": server.url,
            "model": "strict",
            "rubric": "Right?",
            "reference": "answer",
            "cache": False,
        }
        task = {"question": "Capital?", "answer": "Paris"}
        episode = play(NeverAudits, ["Lyon"], task=task, audit_share=1.0, reward={"audit_judge": judge})
    assert (episode.reward, episode.audit) == (1.0, 0.3)
    assert '"reference_answer": "Paris"' in server.requests[0]["body"]["messages"][1]["content"]
    assert play(NeverAudits, ["Lyon"]).audit_error is None  # outside the sample, it is never called
