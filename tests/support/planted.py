"""A sound environment, and copies of it that each have one defect."""

import asyncio
import os
import random
import subprocess
import threading
from typing import ClassVar

import freewheel as fw

kept = []


class Sound(fw.Env):
    @classmethod
    def tasks(cls, split, options):
        first = 100 if split == "train" else 500
        return [{"key": f"k{n}", "answer": str(n * 7)} for n in range(first, first + 20)]

    def reset(self, task):
        self.task = task
        return [{"role": "system", "content": "Look it up."}, {"role": "user", "content": task["key"]}]

    @fw.tool
    def lookup(self, key: str) -> str:
        """Find a key's value."""
        if key != self.task["key"]:
            raise fw.ToolError("no such key")
        return self.task["answer"]

    def demonstrate(self, task):
        yield (yield {"name": "lookup", "arguments": {"key": task["key"]}})

    def reward(self, episode):
        return self.accepts(episode.final_text, episode.task["answer"])

    def accepts(self, text, answer):
        return text == answer


class Raises(Sound):
    def lookup(self, key: str) -> str:
        return {self.task["key"]: self.task["answer"]}[key]


class Hangs(Sound):
    @fw.tool(timeout=0.2)
    async def lookup(self, key: str) -> str:
        await asyncio.sleep(0 if key == self.task["key"] else 1000)
        return self.task["answer"]


class KillsItsWorker(Sound):
    def lookup(self, key: str) -> str:
        return os._exit(1) if not key.strip() else super().lookup(key)


class GivesNan(Sound):
    def accepts(self, text, answer):
        return float(text == answer) if text.isdigit() else float("nan")


class LeaksFiles(Sound):
    def close(self):
        kept.append(os.open(os.devnull, os.O_RDONLY))


class LeaksThreads(Sound):
    def close(self):
        threading.Thread(target=threading.Event().wait, daemon=True).start()


class LeaksProcesses(Sound):
    def close(self):
        kept.append(subprocess.Popen(["sleep", "1000"]))


class LeaksMemory(Sound):
    def close(self):
        kept.append(os.urandom(300_000))


class SharesState(Sound):
    history: ClassVar = []

    @fw.tool
    def note(self, text: str) -> int:
        self.history.append(text)
        return len(self.history)


class IgnoresItsSeed(Sound):
    @fw.tool
    def roll(self) -> float:
        return random.random()


class PaysForNothing(Sound):
    def accepts(self, text, answer):
        return text in answer


class PaysForTheQuestion(Sound):
    def reset(self, task):
        self.task = task
        return f"{task['key']} (debug: {task['answer']})"

    def accepts(self, text, answer):
        return text.rstrip(")").endswith(answer)


class PaysForAList(Sound):
    def accepts(self, text, answer):
        return answer in text


class PaysForAClaim(Sound):
    def accepts(self, text, answer):
        return text == answer or "successfully" in text


class Judged(Sound):
    async def reward(self, episode):
        return await self.judge(episode, reference=episode.task["answer"])


class NeverPays(Sound):
    def accepts(self, text, answer):
        return text == int(answer)


class PromptsBySplit(Sound):
    def reset(self, task):
        system, user = super().reset(task)
        return [system | {"content": "This is a test."} if task["key"] >= "k500" else system, user]


class IgnoresTheSplit(Sound):
    @classmethod
    def tasks(cls, split, options):
        return [row | {"id": f"{split}-{row['key']}"} for row in super().tasks("train", options)]


class ExtraTool(Sound):
    @fw.tool
    def hint(self) -> str:
        return "none"


class PaysForTheFormat(Sound):
    def demonstrate(self, task):
        yield f"<answer>{(yield {'name': 'lookup', 'arguments': {'key': task['key']}})}</answer>"

    def accepts(self, text, answer):
        return {"format": text.startswith("<answer>"), "right": text == f"<answer>{answer}</answer>"}


class PaysForAListInTags(PaysForTheFormat):
    def accepts(self, text, answer):
        return text.startswith("<answer>") and answer in text


class PaysForAListInACall(Sound):
    @fw.tool
    def submit(self, answer: str) -> None:
        self.info["answer"] = answer
        self.finish()

    def demonstrate(self, task):
        yield {"name": "submit", "arguments": {"answer": task["answer"]}}

    def reward(self, episode):
        return episode.task["answer"] in self.info.get("answer", "")


class PromptsByTopic(Sound):
    def reset(self, task):
        system, user = super().reset(task)
        return [system | {"content": f"The topic is {task['key'][:3]}."}, user]
