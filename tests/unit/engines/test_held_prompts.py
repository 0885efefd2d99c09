"""Requests that are sent without the tokens that their worker holds."""

import asyncio
import random

from freewheel.engines import remote
from freewheel.engines.embedded.prefix_tree import PrefixTree
from freewheel.engines.held_prompts import HeldPrompts
from freewheel.engines.protocol import Completion, Conversation, Request
from freewheel.engines.remote import WorkerEngine


class Worker:
    """Answers each request with the prompt that it has restored."""

    def __init__(self):
        self.held = HeldPrompts()
        self.tokens_received = 0

    async def call(self, method, request_id, request, continuation):
        self.tokens_received += len(request.prompt)
        return Completion(list(self.held.restore(request, continuation).prompt))

    def tell(self, method, conversations):
        for conversation in conversations:
            self.held.forget(conversation)


def edited(prompt, rng):
    kept = rng.choice([len(prompt), len(prompt), len(prompt) - 20, rng.randint(0, len(prompt))])
    return prompt[: max(0, kept)] + rng.choices(range(3), k=rng.randint(1, 60))


async def restored(engine, prompt, conversation):
    return (await engine.generate(Request(prompt, 1, 1.0, frozenset(), conversation=conversation))).tokens


def test_a_conversation_sends_each_token_once():
    async def main():
        engine = WorkerEngine(Worker())
        conversation = Conversation()
        for length in range(10, 1001, 10):
            assert await restored(engine, range(length), conversation) == list(range(length))
        return engine.worker.tokens_received

    assert asyncio.run(main()) == 1000


def test_any_prompt_arrives_whole_on_any_engine_and_none_is_held_after_its_conversation(monkeypatch):
    monkeypatch.setattr(remote, "FORGET_SECONDS", 0)
    rng = random.Random(0)
    workers = [Worker(), Worker()]

    async def main():
        engines = [WorkerEngine(worker) for worker in [*workers, workers[0]]]
        prompts = {Conversation(): [] for _ in range(4)}
        for _ in range(500):
            conversation = rng.choice(list(prompts))
            prompts[conversation] = edited(prompts[conversation], rng)
            (engine,) = rng.choices(engines, [8, 1, 1])
            assert await restored(engine, prompts[conversation], conversation) == prompts[conversation]
        assert sum(len(worker.held) for worker in workers) >= 4
        for conversation in prompts:
            conversation.close()
        await asyncio.sleep(0.001)  # a later timer than the report's

    asyncio.run(main())
    assert [len(worker.held) for worker in workers] == [0, 0]


def test_an_old_path_gives_only_slots_that_a_lookup_gives_after_evictions_and_syncs():
    rng = random.Random(1)
    tree = PrefixTree(900)
    conversations = [{"tokens": [], "path": tree.valid_part([], [])} for _ in range(4)]
    reused = 0
    for _ in range(1500):
        if rng.random() < 0.03:
            tree.clear()
        conversation = rng.choice(conversations)
        tokens = edited(conversation["tokens"], rng)[:600]
        path = tree.valid_part(conversation["path"], tokens)
        reused += len(path)
        looked_up = path[:0]
        tree.follow(looked_up, tokens)
        tree.follow(path, tokens)
        assert path == looked_up
        assert tree.make_room(len(tokens) - len(path), [path])
        tree.grow(path, tokens[len(path) :])
        conversation.update(tokens=tokens, path=path[:])
        tree.release(path)
    assert reused > 10_000
