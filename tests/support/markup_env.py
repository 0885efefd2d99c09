"""An environment that puts markup and terminal escapes into all that a run stores."""

import asyncio
from pathlib import Path

import freewheel as fw

MARKUP = "</script><img src=x onerror=alert()>\x1b[m"
SHOWN = MARKUP.replace("\x1b", "\\x1b")


class MarkupEverywhere(fw.Env):
    """Odd episodes earn more and can't be audited. Those from the third batch of 8 on wait for a file."""

    @classmethod
    def tasks(cls, split, options):
        return [{"id": f"{word}{MARKUP}", "word": word} for word in ("cat", "dog")]

    @classmethod
    def resources(cls, options):
        return ["read.txt", f"unread{MARKUP}"]

    def reset(self, task):
        return task["word"]

    @fw.tool
    def shout(self, word: str) -> str:
        """Put a word in capitals."""
        self.touch("read.txt")
        return f"{word.upper()}{MARKUP}"

    @fw.tool
    def whisper(self) -> str:
        """No demonstration calls this."""
        return "psst"

    def demonstrate(self, task):
        yield {"name": "shout", "arguments": {"word": task["word"]}}
        yield f"<think>Über easy.</think>Said{MARKUP}"

    async def reward(self, episode):
        while episode.id >= 16 and not Path(self.options["gate"]).exists():
            await asyncio.sleep(0.05)
        return {"judged": await self.judge(episode), "odd": episode.id % 2}

    def audit(self, episode):
        if episode.id % 2:
            raise RuntimeError(f"no auditor{MARKUP}")
        return episode.id % 4 / 2
