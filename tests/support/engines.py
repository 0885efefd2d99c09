"""Simulated engines, for tests that run on a virtual clock."""

import asyncio

from freewheel.engines.protocol import Completion, Request


class CountingEngine:
    """Each second it samples the length of the context, so a lost or repeated token shows."""

    def __init__(self, load_seconds=0.0):
        self.version = 0
        self.epoch = 0
        """Raise it to abort the running requests."""
        self.requests = []
        self.load_seconds = load_seconds

    async def generate(self, request):
        self.requests.append(request)
        epoch = self.epoch
        completion = Completion()
        while len(completion.tokens) < request.max_tokens:
            await asyncio.sleep(1)
            if self.epoch != epoch:
                return completion
            completion.tokens.append(len(request.prompt) + len(completion.tokens))
            completion.logprobs.append(-1.0)
            completion.versions.append(self.version)
        completion.finish = "length"
        return completion

    async def load(self, snapshot):
        self.epoch += 1
        await asyncio.sleep(self.load_seconds)
        self.version = snapshot.version


def request(length, budget):
    return Request(list(range(length)), budget, 1.0, frozenset())
