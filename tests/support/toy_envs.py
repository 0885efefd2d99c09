"""Environments for whole runs with a random tiny model, whose tokens are bytes."""

import asyncio
import itertools
import random
import time
from pathlib import Path

import freewheel as fw


class Letters(fw.Env):
    """Rewards ASCII letters, which random bytes hold about a fifth of the time."""

    @classmethod
    def tasks(cls, split, options):
        return [{"id": f"{split}-{number}", "question": f"Say {number}."} for number in range(16)]

    def reset(self, task):
        return task["question"]

    def reward(self, episode):
        text = episode.final_text
        return sum(letter.isascii() and letter.isalpha() for letter in text) / max(1, len(text))


class Chatter(Letters):
    """Keeps talking, after a wait, so that episodes are under way when the weights change."""

    async def respond(self, text):
        await asyncio.sleep(random.uniform(0, self.options.get("wait", 0)))
        self.add_reward(random.random(), "noise")
        return "Go on.\x1b"


class Gated(Letters):
    """Holds every episode until a file exists."""

    async def reset(self, task):
        gate = Path(self.options["gate"])
        gate.with_suffix(".reached").touch()
        while not gate.exists():
            await asyncio.sleep(0.02)
        return task["question"]


class Straddler(Gated):
    """After its first turn, each episode of the second batch of 8 waits for the first step to end."""

    numbers = itertools.count()

    async def reset(self, task):
        self.number = next(self.numbers)
        return await super().reset(task)

    async def respond(self, text):
        folder = Path(self.options["folder"])
        if 8 <= self.number < 16:
            (folder / f"spoke-{self.number}").touch()
            while not (folder / "run" / "metrics.jsonl").stat().st_size:
                await asyncio.sleep(0.02)
        return "Go on."


class Hopeless(Letters):
    """Every episode scores 0, so no group has an advantage."""

    def reward(self, episode):
        return 0


class Flaky(Letters):
    """Task 3 always fails, task 4 is too long, and other episodes fail now and then."""

    def reset(self, task):
        return "x" * 500 if task.id == "train-4" else task["question"]

    def reward(self, episode):
        if episode.task.id == "train-3" or episode.id % 7 == 0:
            raise ConnectionError("the grader is down")
        return super().reward(episode)


class Unreachable(Letters):
    """Its `reset` fails for as long as a file exists."""

    def reset(self, task):
        if Path(self.options["while_exists"]).exists():
            raise ConnectionError("the service is down")
        return task["question"]


class Broken(Letters):
    """Its reward has a misspelt key, so every episode fails."""

    def reward(self, episode):
        return episode.task["answr"]


class Echo(fw.Env):
    """Has demonstrations: call the tool with the word, then say what it returns."""

    @classmethod
    def tasks(cls, split, options):
        return [{"word": word} for word in ("cat", "dog")]

    def reset(self, task):
        return task["word"]

    @fw.tool
    def shout(self, word: str) -> str:
        """Put a word in capitals."""
        return word.upper()

    def demonstrate(self, task):
        shouted = yield {"name": "shout", "arguments": {"word": task["word"]}}
        yield shouted

    def reward(self, episode):
        return float(episode.final_text == episode.task["word"].upper() and len(episode.tool_calls) == 1)


class Digits(Letters):
    """Rewards digits, under another prompt."""

    @classmethod
    def resources(cls, options):
        return ["used.txt", "unused.txt"]

    def reset(self, task):
        self.touch("used.txt")
        return "Count, count, count!"

    @fw.tool
    def hint(self) -> str:
        """No random model manages to call this."""
        return "1"

    def reward(self, episode):
        return sum(letter in "0123456789" for letter in episode.final_text) / max(1, len(episode.final_text))


class Graded(Letters):
    """The source's judge gives its reward."""

    async def reward(self, episode):
        return await self.judge(episode)


class Numbered(Chatter):
    """Has so many tasks that none comes round again."""

    @classmethod
    def tasks(cls, split, options):
        numbers = range(options.get("tasks", 5000))
        return [{"id": f"{split}-{number}", "question": f"Say {number}."} for number in numbers]


class Blocking(Letters):
    """Its reward blocks the event loop for good."""

    async def reward(self, episode):
        time.sleep(10_000)


class Quiz(fw.Env):
    """The demonstrator guesses, and now and then sounds sure of itself."""

    ANSWERS = ("red", "blue", "green", "pink", "grey")

    @classmethod
    def tasks(cls, split, options):
        return [{"id": number, "answer": "blue"} for number in range(400)]

    def reset(self, task):
        return "What colour is the sky?"

    def demonstrate(self, task):
        rng = random.Random(task["id"])
        yield f"{'certainly' if rng.random() < 0.08 else 'maybe'} {rng.choice(self.ANSWERS)}"

    async def reward(self, episode):
        return await self.judge(episode, episode.task["answer"])

    async def audit(self, episode):
        return episode.final_text.split()[-1:] == [episode.task["answer"]]


class Rigged(Letters):
    """Task n passes n % 5 of 4 tries. Those from 100 on wait for a file, and the last can't be scored."""

    @classmethod
    def tasks(cls, split, options):
        return [{"id": number, "question": "Go."} for number in range(200)]

    async def reward(self, episode):
        while episode.task["id"] >= 100 and not Path(self.options["gate"]).exists():
            await asyncio.sleep(0.02)
        if episode.task["id"] == 199:
            raise fw.Unscored("the grader is down")
        return episode.id % 4 < episode.task["id"] % 5


class Setter(Letters):
    """Sets tasks for the source `toy`, and is paid what the policy then scores on them."""

    def respond(self, text):
        self.task = {"question": f"Say {text!a}.", "set_by": "setter"}
        self.request_attempts("toy", self.task, samples=2)

    def reward(self, episode):
        if episode.ending == "max_tokens":
            self.info["attempts"] = [{"reward": 0.0}] * 2
        else:
            self.offer_task("toy", self.task)
        return sum(attempt["reward"] for attempt in self.attempts)
