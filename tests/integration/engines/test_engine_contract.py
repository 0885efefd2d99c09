"""What every engine must do, against plain transformers, with a real trainer to sync from."""

import asyncio
import itertools
import re
import time
from contextlib import closing
from http.client import HTTPConnection

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from pytest import approx

from freewheel.cache import cache_root
from freewheel.config.sections.model import LoraSettings
from freewheel.config.sections.workers import EngineSettings
from freewheel.engines.protocol import Completion, Conversation, Request
from freewheel.engines.remote import WorkerEngine
from freewheel.engines.router import Router
from freewheel.engines.servers import SERVER_APIS
from freewheel.engines.servers.api import release_of
from freewheel.errors import RunError
from freewheel.network import LOOPBACK
from freewheel.records import Snapshot
from freewheel.weight_sync.snapshot_pool import SnapshotPool
from freewheel.workers.api import ServerEngineApi
from freewheel.workers.specs import EngineSpec

from support.models import (
    SHAPE,
    branching_traces,
    make_record,
    make_trainer,
    plain_logprobs,
    plain_model,
    random_tokens,
    save_model,
    worst_gap,
)
from support.real_servers import DENSE, MIXTURE, kind_of, program_of

PROMPT = random_tokens(20, 0)
LONGEST = 4096
END_OF_TEXT = SHAPE["eos_token_id"]
STOP = 7
FIRST_LAYER_DENSE = {"num_hidden_layers": 3, "mlp_only_layers": [0], "tie_word_embeddings": True}
ENGINES = {
    "embedded memory": [],
    "embedded disk lora": [],
    "embedded broadcast experts": [],
    "stand-in broadcast experts": [],
    "stand-in disk lora": [pytest.mark.long],
    "stand-in disk": [pytest.mark.long],
    "sglang broadcast experts tensor-parallel": [pytest.mark.sglang],
    "sglang disk lora": [pytest.mark.sglang],
    "sglang disk": [pytest.mark.sglang],
    "vllm disk tensor-parallel": [pytest.mark.vllm],
    "vllm disk lora": [pytest.mark.vllm],
}


class Subject:
    """One engine under test, the trainer that it syncs from, and a plain model of the same weights."""

    def __init__(self, harness, folder, pool, name, transport, *features):
        self.harness = harness
        self.folder = folder
        self.pool = pool
        self.transport = transport
        self.name = name
        self.is_server = name != "embedded"
        self.has_experts = "experts" in features
        self.lora = LoraSettings(rank=8) if "lora" in features else None
        if self.has_experts:
            # SGLang's Qwen3 mixture can have neither a dense layer nor a tied head.
            shape = MIXTURE if name == "sglang" else MIXTURE | FIRST_LAYER_DENSE
            self.start = save_model(folder / "start", "qwen3_moe", **shape)
        else:
            self.start = save_model(folder / "start", "qwen3", **DENSE)
        self.ranks = 2 if "tensor-parallel" in features else 1
        settings = EngineSettings(
            kind=kind_of(name),
            program=program_of(name, folder) if self.is_server else "",
            tensor_parallel=self.ranks,
            bucket_mb=0.05,
            cache_gb=0.25,
            guess_tokens=0,
        )
        broadcasts = transport == "broadcast"
        spec = EngineSpec(
            settings,
            LONGEST,
            0,
            self.lora,
            broadcast=broadcasts,
            sleeps=self.is_server,
            routes=self.has_experts,
            supports=self.has_experts,
        )
        self.trainer = harness.start_trainer(
            self.start, 2, {"name": "grpo"}, lora=self.lora, broadcast=settings if broadcasts else None
        )
        self.worker = harness.start_engine(self.start, spec)
        self.engine = WorkerEngine(self.worker)
        self.versions = itertools.count(1)
        if broadcasts:
            harness.run(harness.connect_broadcast(self.trainer, self.worker, rank=1))
        self.train()
        harness.run(self.sync())

    def train(self):
        traces = branching_traces()
        self.harness.step(self.trainer, make_record(traces, [1.0, 0.0] * 4), traces)
        self.version = next(self.versions)
        self.saved = self.harness.checkpoint(self.trainer, self.folder / str(self.version))
        load = AutoPeftModelForCausalLM.from_pretrained if self.lora else plain_model
        self.model = load(self.saved)

    async def offer(self):
        return await self.harness.offer(self.trainer, self.worker, self.version, self.transport, self.pool)

    async def sync(self):
        await self.harness.sync(self.trainer, self.worker, self.version, self.transport, self.pool)

    def generate(self, prompt=PROMPT, max_tokens=8, temperature=0.0, stop=(), **options):
        return self.harness.run(
            self.engine.generate(Request(prompt, max_tokens, temperature, frozenset(stop), **options))
        )

    async def interrupt(self, change, **options):
        """What a long request gives if `change` comes in its middle."""
        request = Request(PROMPT, LONGEST - 20, 1.0, frozenset(), **options)
        running = asyncio.ensure_future(self.engine.generate(request))
        for seed in range(2):
            await self.engine.generate(Request(random_tokens(5, seed), 3, 1.0, frozenset()))
        await change()
        return await running


@pytest.fixture(scope="module", params=[pytest.param(name, marks=marks) for name, marks in ENGINES.items()])
def subject(request, module_harness, tmp_path_factory):
    folder = tmp_path_factory.mktemp("contract")
    with closing(SnapshotPool(folder / "weights")) as pool:
        subject = Subject(module_harness, folder, pool, *request.param.split())
        yield subject
        module_harness.stop(subject.worker, *subject.trainer.ranks)


@pytest.mark.parametrize("temperature", [0.0, 0.6, 1.3])
def test_log_probabilities_are_taken_after_the_temperature(subject, temperature):
    prompts = [PROMPT, PROMPT, PROMPT[:7], random_tokens(70, 1), [5]]

    async def at_once():
        return await asyncio.gather(
            *(subject.engine.generate(Request(prompt, 12, temperature, frozenset())) for prompt in prompts)
        )

    completions = subject.harness.run(at_once())
    assert worst_gap(subject.model, prompts, completions, temperature or 1.0) < 1e-3
    assert {(completion.finish, *completion.versions) for completion in completions} == {
        ("length", *[subject.version] * 12)
    }
    assert (completions[0].tokens == completions[1].tokens) == (temperature == 0)


def test_a_stop_token_ends_a_request_and_is_part_of_it(subject):
    tokens = subject.generate().tokens
    stopped = subject.generate(stop=[tokens[3]])
    assert (stopped.finish, stopped.tokens) == ("stop", tokens[: tokens.index(tokens[3]) + 1])
    assert subject.generate(max_tokens=1, stop=tokens[:1]).finish == "stop"


def test_the_models_own_end_of_text_ends_no_turn_that_does_not_name_it(subject):
    async def main():
        # With no stop token at all, SGLang would be told to ignore its own.
        request = Request(PROMPT, 64, 2.0, frozenset([STOP]))
        router = Router([subject.engine])
        return await asyncio.gather(*(router.generate(0, request) for _ in range(8)))

    completions = []
    while not any(END_OF_TEXT in completion.tokens for completion in completions):
        completions = subject.harness.run(main())
    for completion in completions:
        assert completion.tokens[-1] == STOP or len(completion.tokens) == 64


def test_a_request_may_fill_the_whole_context(subject):
    completion = subject.generate(random_tokens(LONGEST - 1, 4), 1)
    assert (completion.finish, len(completion.tokens)) == ("length", 1)


def test_a_conversation_is_sampled_from_each_whole_prompt_as_it_grows_and_is_rewritten(subject):
    conversation = Conversation()
    first = random_tokens(200, 3)
    prompts = [first, first + PROMPT, first[:150] + PROMPT + first[150:], first[:140], PROMPT]
    completions = [subject.generate(prompt, 3, 1.0, conversation=conversation) for prompt in prompts]
    assert worst_gap(subject.model, prompts, completions) < 1e-3


def test_it_scores_given_tokens(subject):
    expected = plain_logprobs(subject.model, PROMPT, 0.7)[-6:].tolist()
    assert subject.harness.run(subject.engine.score(PROMPT, 6, 0.7)) == approx(expected, abs=1e-3)


def test_a_sync_hands_back_what_there_is_and_leaves_nothing_of_the_old_weights(subject):
    prompt = random_tokens(300, 2)  # long enough for any prefix cache to keep some
    before = subject.generate(prompt)
    old_model = subject.model
    old_version = subject.version
    assert subject.generate(prompt).prefilled < 300
    subject.train()
    part = subject.harness.run(subject.interrupt(subject.sync))
    assert part.finish == "abort" and 0 < len(part.tokens) < LONGEST - 20
    assert set(part.versions) == {old_version} and worst_gap(old_model, [PROMPT], [part]) < 1e-3
    after = subject.generate(prompt)
    assert (after.versions, after.prefilled) == ([subject.version] * 8, 300)
    assert worst_gap(subject.model, [prompt], [after]) < 1e-3 < worst_gap(subject.model, [prompt], [before])


def test_a_skipped_step_changes_only_the_version(subject):
    before = subject.generate()
    revision = subject.version
    subject.version = next(subject.versions)
    subject.harness.run(
        subject.engine.load(Snapshot(subject.version, "", revision, transport=subject.transport))
    )
    after = subject.generate()
    assert (after.tokens, after.versions) == (before.tokens, [subject.version] * 8)


def test_the_router_carries_a_request_across_a_sync(subject):
    async def main(budget, snapshot):
        router = Router([subject.engine])
        generating = asyncio.ensure_future(router.generate(0, Request(PROMPT, budget, 1.0, frozenset())))
        await subject.engine.generate(Request([5], 2, 1.0, frozenset()))
        await router.load(snapshot)
        return await generating

    for budget in (60, 500, 4000):  # until the sync comes before the end
        models = {subject.version: subject.model}
        subject.train()
        models[subject.version] = subject.model
        snapshot, sending = subject.harness.run(subject.offer())
        whole = subject.harness.run(main(budget, snapshot))
        subject.harness.run(lambda sending=sending: sending)
        if whole.versions[-1] == subject.version:
            break
    assert (whole.finish, len(whole.tokens), set(whole.versions)) == ("length", budget, set(models))
    with torch.no_grad():
        logprobs_by_version = {
            version: plain_logprobs(model, PROMPT + whole.tokens)[19:] for version, model in models.items()
        }
    assert whole.logprobs == approx(
        [float(logprobs_by_version[version][position]) for position, version in enumerate(whole.versions)],
        abs=1e-3,
    )


def test_a_cancelled_request_harms_no_other(subject):
    async def main():
        cancelled = asyncio.ensure_future(
            subject.engine.generate(Request(PROMPT, LONGEST - 20, 1.0, frozenset()))
        )
        other = asyncio.ensure_future(subject.engine.generate(Request(PROMPT, 30, 1.0, frozenset())))
        await subject.engine.generate(Request([5], 2, 1.0, frozenset()))
        cancelled.cancel()
        return await other

    assert len(subject.harness.run(main()).tokens) == 30


def test_a_server_hands_its_requests_back_as_it_falls_asleep_and_a_sync_wakes_it(subject):
    if not subject.is_server:
        pytest.skip("an embedded engine is colocated without sleeping")
    part = subject.harness.run(subject.interrupt(lambda: subject.worker.call(ServerEngineApi.sleep)))
    assert part.finish == "abort"
    # SGLang would hold these until it woke, out of reach of any abort, and so block the sync that wakes it.
    assert subject.generate() == Completion()
    assert subject.harness.run(subject.engine.score(PROMPT, 2, 1.0)) == []
    subject.train()
    subject.harness.run(subject.sync())
    assert worst_gap(subject.model, [PROMPT], [subject.generate()]) < 1e-3


def test_a_server_is_of_the_tested_release_and_its_torch_and_ranks_are_known(subject):
    if not subject.is_server:
        pytest.skip("it is no server")

    async def ask():
        return await subject.worker.call(ServerEngineApi.versions)

    versions = subject.harness.run(ask())
    assert release_of(versions.server) in {api.tested_release for api in SERVER_APIS.values()}
    assert versions.torch.startswith("2.")
    assert subject.harness.call(subject.worker, ServerEngineApi.broadcast_ranks) == subject.ranks


def test_a_launched_server_keeps_an_idle_connection_for_longer_than_its_default(subject):
    if subject.name not in SERVER_APIS:
        pytest.skip("it is no real server")
    (log,) = cache_root().glob(f"logs/*-{subject.worker.pid}.log")
    port = int(re.search(r"--port (\d+)", log.read_text())[1])
    with closing(HTTPConnection(LOOPBACK, port)) as connection:
        for pause in (0, 6):
            time.sleep(pause)
            connection.request("GET", "/v1/models")
            assert connection.getresponse().read()


def test_the_trainer_can_replay_its_routes_and_its_supports(subject):
    if not subject.has_experts:
        pytest.skip("it was started without them")
    completion = subject.generate(temperature=1.0, top_k=5, top_p=0.9, routes_from=0)
    assert len(completion.routes) == (20 + 8 - 1) * 2 * 2
    assert all(1 <= len(support) <= 5 for support in completion.supports)
    trainer = make_trainer(subject.saved, {"name": "grpo"})
    assert trainer.score(completion.as_trace(PROMPT), 1.0) == approx(completion.logprobs, abs=1e-3)
    assert trainer.policy.routing.stats().disagreements == 0
    later = subject.generate([*PROMPT, *completion.tokens], 1, 1.0, top_k=5, routes_from=10)
    assert later.routes[:-4] == completion.routes[10 * 4 :]


def test_a_turn_that_a_sync_cuts_short_keeps_its_routes_and_its_supports(subject):
    if not subject.has_experts:
        pytest.skip("it was started without them")
    trainer = make_trainer(subject.saved, {"name": "grpo"})
    subject.train()
    part = subject.harness.run(subject.interrupt(subject.sync, top_k=5, routes_from=0))
    assert part.finish == "abort" and part.tokens
    assert trainer.score(part.as_trace(PROMPT), 1.0) == approx(part.logprobs, abs=1e-3)
    assert trainer.policy.routing.stats().disagreements == 0


def test_a_server_that_keeps_its_old_weights_is_found_out_by_the_second_sync(subject):
    """It comes last, since it leaves the server behind the trainer."""
    if not subject.is_server or subject.lora:
        pytest.skip("its checksums are not the server's")
    old_folder = str(subject.saved)
    with pytest.raises(RunError, match="none of its tensors changed"):
        for _ in range(2):
            subject.train()
            stale = Snapshot(
                subject.version,
                old_folder,
                subject.version,
                transport="disk",
                checksums=subject.harness.run(subject.trainer.checksums),
            )
            subject.harness.call(subject.worker, ServerEngineApi.load, stale)
