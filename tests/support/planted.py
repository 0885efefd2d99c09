"""A healthy environment, and copies of it that each have one defect for `freewheel check` to find."""

import asyncio
import os
import random
import subprocess
import threading
from typing import ClassVar

import freewheel as fw

leaked = []


class Healthy(fw.Env):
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
        result = yield {"name": "lookup", "arguments": {"key": task["key"]}}
        yield result

    def reward(self, episode):
        return self.accepts(episode.final_text, episode.task["answer"])

    def accepts(self, text, answer):
        return text == answer


class Raises(Healthy):
    def lookup(self, key: str) -> str:
        return {self.task["key"]: self.task["answer"]}[key]


class Hangs(Healthy):
    @fw.tool(timeout=0.2)
    async def lookup(self, key: str) -> str:
        await asyncio.sleep(0 if key == self.task["key"] else 1000)
        return self.task["answer"]


class KillsItsWorker(Healthy):
    def lookup(self, key: str) -> str:
        return os._exit(1) if not key.strip() else super().lookup(key)


class GivesNan(Healthy):
    def accepts(self, text, answer):
        return float(text == answer) if text.isdigit() else float("nan")


class LeaksFiles(Healthy):
    def close(self):
        leaked.append(os.open(os.devnull, os.O_RDONLY))


class LeaksThreads(Healthy):
    def close(self):
        threading.Thread(target=threading.Event().wait, daemon=True).start()


class LeaksProcesses(Healthy):
    def close(self):
        leaked.append(subprocess.Popen(["sleep", "1000"]))


class LeaksMemory(Healthy):
    def close(self):
        leaked.append(os.urandom(300_000))


class SharesState(Healthy):
    history: ClassVar = []

    @fw.tool
    def note(self, text: str) -> int:
        self.history.append(text)
        return len(self.history)


class IgnoresItsSeed(Healthy):
    @fw.tool
    def roll(self) -> float:
        return random.random()


class PaysForNothing(Healthy):
    def accepts(self, text, answer):
        return text in answer


class PaysForTheQuestion(Healthy):
    def reset(self, task):
        self.task = task
        return f"{task['key']} (debug: {task['answer']})"

    def accepts(self, text, answer):
        return text.rstrip(")").endswith(answer)


class PaysForAList(Healthy):
    def accepts(self, text, answer):
        return answer in text


class PaysForAClaim(Healthy):
    def accepts(self, text, answer):
        return text == answer or "successfully" in text


class Judged(Healthy):
    async def reward(self, episode):
        return await self.judge(episode, reference=episode.task["answer"])


class NeverPays(Healthy):
    def accepts(self, text, answer):
        return text == int(answer)


class PromptsBySplit(Healthy):
    def reset(self, task):
        system, user = super().reset(task)
        return [system | {"content": "This is a test."} if task["key"] >= "k500" else system, user]


class IgnoresTheSplit(Healthy):
    @classmethod
    def tasks(cls, split, options):
        return [row | {"id": f"{split}-{row['key']}"} for row in super().tasks("train", options)]


class ExtraTool(Healthy):
    @fw.tool
    def hint(self) -> str:
        return "none"


class PaysForTheFormat(Healthy):
    def demonstrate(self, task):
        result = yield {"name": "lookup", "arguments": {"key": task["key"]}}
        yield f"<answer>{result}</answer>"

    def accepts(self, text, answer):
        return {"format": text.startswith("<answer>"), "right": text == f"<answer>{answer}</answer>"}


class PaysForAListInTags(PaysForTheFormat):
    def accepts(self, text, answer):
        return text.startswith("<answer>") and answer in text


class PaysForAListInACall(Healthy):
    @fw.tool
    def submit(self, answer: str) -> None:
        self.info["answer"] = answer
        self.finish()

    def demonstrate(self, task):
        yield {"name": "submit", "arguments": {"answer": task["answer"]}}

    def reward(self, episode):
        return episode.task["answer"] in self.info.get("answer", "")


class PromptsByTopic(Healthy):
    def reset(self, task):
        system, user = super().reset(task)
        return [system | {"content": f"The topic is {task['key'][:3]}."}, user]
