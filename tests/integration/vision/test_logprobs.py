"""With images, the engine and the trainer compute what plain transformers does, one sequence at a time."""

from itertools import takewhile

import pytest
import torch

from freewheel.config.sections.vision import VisionSettings
from freewheel.config.sections.workers import EngineSettings, TrainerSettings
from freewheel.engines.embedded.engine import EmbeddedEngine
from freewheel.engines.protocol import Request
from freewheel.errors import InputError
from freewheel.model.policy import Policy
from freewheel.trainer.trainer import Trainer
from freewheel.vision.intake import read_image

from support.models import CPU, make_record, plain_model, random_tokens, step_with_gradients, trace_of
from support.pictures import picture
from support.vision import KINDS, image_tokens, plain_image_logprobs, plain_processor, save_vision_model

IMAGES = [read_image(picture(seed, *size)) for seed, size in enumerate([(40, 24), (40, 24), (16, 48)])]
"""The first two differ only in their pixels."""


@pytest.fixture(scope="module", params=[*KINDS, pytest.param("qwen3_5_moe", marks=pytest.mark.long)])
def folder(request, tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("model"), request.param)


@pytest.fixture(scope="module")
def plain(folder):
    return plain_model(folder)


@pytest.fixture(scope="module")
def traces(folder):
    """Two groups whose prompts differ only in an image, with images in results, and one trace with none."""
    first, second, third = (image_tokens(folder, image) for image in IMAGES)
    system = random_tokens(9, 0)
    question = random_tokens(5, 1)
    turns = [random_tokens(4, seed) for seed in range(2, 6)]
    result = [7, *third, *third, 8]
    traces = [
        trace_of(system + first + question, turns[0], result, turns[1]),
        trace_of(system + first + question, turns[0], result, turns[2]),
        trace_of(system + first + question, turns[0], [7, *second, 8], turns[1]),
        trace_of(system + first + question, turns[3], result, turns[1]),
        trace_of(system + second + question, turns[0], result, turns[1]),
        trace_of(system + question, turns[0]),
    ]
    for trace in traces[:-1]:
        trace.images = IMAGES
    return traces


def generate(engine, prompts, max_tokens):
    done = {}
    for number, prompt in enumerate(prompts):
        request = Request(prompt, max_tokens, 1.0, frozenset(), images=IMAGES)
        engine.submit(number, request, lambda completion, number=number: done.update({number: completion}))
    while engine.busy:
        engine.step()
    return [done[number] for number in range(len(prompts))]


def assert_plain(plain, folder, prompts, completions, tolerance=1e-3):
    for prompt, completion in zip(prompts, completions, strict=True):
        # A random model samples the image token too, for which transformers would want pixels.
        image_token = plain_processor(folder).image_token_ids[0]
        sampled = list(takewhile(image_token.__ne__, completion.tokens))
        assert sampled
        with torch.no_grad():
            expected = plain_image_logprobs(plain, folder, [*prompt, *sampled], IMAGES)
        found = torch.tensor(completion.logprobs[: len(sampled)])
        torch.testing.assert_close(found, expected[len(prompt) - 1 :], atol=tolerance, rtol=0)


def test_the_engine_tells_images_apart_and_encodes_each_once(folder, plain, traces):
    policy = Policy(folder, CPU, torch.float32)
    # So small a budget would end passes inside images.
    engine = EmbeddedEngine(policy, EngineSettings(prefill_tokens=11), 4096, 0, torch.float32)
    prompts = [trace.tokens.tolist() for trace in traces]
    completions = generate(engine, prompts, 6)
    assert_plain(plain, folder, prompts, completions)
    assert sum(completion.prefilled for completion in completions) < sum(map(len, prompts))
    engine.drop_cache()
    assert_plain(plain, folder, prompts[:1], generate(engine, prompts[:1], 6))
    assert policy.vision.encoded == len(IMAGES)


def test_the_engine_recomputes_the_evicted_end_of_an_image(folder, plain, traces):
    policy = Policy(folder, CPU, torch.float32, vision=VisionSettings(cache_gb=0))
    image = image_tokens(folder, IMAGES[0])
    prompt = [5, *image, 6]
    capacity = 3000 if policy.state_shapes else 64  # states need more room
    for evicted in (2, len(image) // 2):
        engine = EmbeddedEngine(policy, EngineSettings(), capacity, 0, torch.float32)
        generate(engine, [prompt], 1)
        assert engine._tree.make_room(engine._tree.free + evicted, [])
        completions = generate(engine, [prompt], 3)
        assert policy.state_shapes or 0 < completions[0].prefilled < len(image)
        assert_plain(plain, folder, [prompt], completions)


def test_a_draft_never_holds_an_image(folder, plain):
    policy = Policy(folder, CPU, torch.float32)
    engine = EmbeddedEngine(policy, EngineSettings(), 4096, 0, torch.float32)
    prompt = [3, 4, 5, 6, *image_tokens(folder, IMAGES[0]), 3, 4, 5, 6]
    assert_plain(plain, folder, [prompt], generate(engine, [prompt], 4))


@pytest.mark.parametrize(
    ("budget", "train_tower"),
    [
        (48, False),
        pytest.param(4096, False, marks=pytest.mark.long),
        pytest.param(48, True, marks=pytest.mark.long),
    ],
)
def test_packed_gradients_are_those_of_one_sequence_at_a_time(folder, plain, traces, budget, train_tower):
    plain.zero_grad()
    logprobs = []
    for trace in traces:
        acted = torch.tensor(trace.action_mask[1:].tolist(), dtype=torch.bool)
        logprobs.append(plain_image_logprobs(plain, folder, trace.tokens, IMAGES)[acted])
    (-torch.cat(logprobs).mean()).backward()
    policy = Policy(folder, CPU, torch.float32, vision=VisionSettings(train_tower=train_tower))
    trainer = Trainer(policy, TrainerSettings(micro_batch_tokens=budget), None, torch.float32, None)
    assert trainer.score(traces[0], 1.0) == pytest.approx(logprobs[0].tolist(), abs=1e-3)
    batch = [[trace] for trace in traces]
    result, gradients = step_with_gradients(trainer, make_record(batch, [0.0] * 6, budget=budget), batch)
    assert result.packed_tokens < sum(map(len, traces)) * 0.8
    assert any("vis" in name for name in gradients) == train_tower
    assert train_tower or policy.vision.encoded == len(IMAGES)
    for name, parameter in plain.named_parameters():
        if parameter.grad is not None and (train_tower or name in policy.trainable):
            error = (gradients[name] - parameter.grad).norm()
            assert error <= 1e-3 * parameter.grad.norm() + 1e-6, name


def test_the_plain_path_refuses_images(folder, traces):
    policy = Policy(folder, CPU, torch.float32)
    policy.use_plain_path("a test says so")
    with pytest.raises(InputError, match="can't be given images: it takes the plain path"):
        generate(EmbeddedEngine(policy, EngineSettings(), 4096, 0, torch.float32), [traces[0].tokens], 1)
    with pytest.raises(InputError, match="can't be given images"):
        Trainer(policy, TrainerSettings(), None, torch.float32).score(traces[0], 1.0)
