"""Real servers that were started by hand without Freewheel's flags: as teachers, and as engines."""

import asyncio
from statistics import fmean

import pytest
from pytest import approx

from freewheel.config.sections.model import LoraSettings
from freewheel.config.sections.second_models import SecondModelSettings
from freewheel.config.sections.workers import EngineSettings
from freewheel.errors import InputError
from freewheel.teaching.server import ServerTeacher
from freewheel.teaching.vocabulary import StudentVocabulary
from freewheel.workers.placement import WorkerPlacement
from freewheel.workers.specs import EngineSpec

from support.models import action_logprobs, branching_traces, plain_model, random_tokens, save_model, trace_of
from support.real_servers import CONTEXT, DENSE, Server, started_by_hand
from support.runs import RunFiles, freewheel, write_recipe

FLAGS = {
    "vllm": ["--max-num-queued-reqs", "1000"],
    "sglang": ["--max-queued-requests", "1000"],
}
MISSING = {
    "vllm": [
        "--enable-scale-out",
        "--logprobs-mode",
        "--max-model-len",
        "--enable-lora",
        "no --max-num-queued-reqs",
    ],
    "sglang": ["--admin-api-key", "--context-length", "--enable-lora", "no --max-queued-requests"],
}


@pytest.fixture(
    scope="module", params=[pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in FLAGS]
)
def server(request, tmp_path_factory):
    """It calls its model `big`."""
    kind = request.param
    model = save_model(tmp_path_factory.mktemp("plain") / "model", "llama", seed=1, **DENSE)
    flags = ["--served-model-name", "big", *FLAGS[kind]]
    with started_by_hand(kind, model, *flags, VLLM_SERVER_DEV_MODE="1") as client:
        yield Server(kind, model, client)


def test_a_teacher_scores_the_actions_of_any_trace_that_fits(server, model):
    async def main():
        teacher = ServerTeacher("big", SecondModelSettings(url=f"{server.url}/v1", model="big"))
        try:
            await teacher.connect(StudentVocabulary(model))
            longest = trace_of(random_tokens(teacher.context - 9, 0), random_tokens(9, 1))
            traces = [trace for (trace,) in branching_traces()] + [trace_of([5], [258, 6], [7, 8]), longest]
            first_scores = await teacher.score(traces)
            return traces * 2, first_scores + await teacher.score(traces)  # the second time they are cached
        finally:
            await teacher.http.close()

    plain = plain_model(server.model)
    for trace, scores in zip(*asyncio.run(main()), strict=True):
        assert scores.logprobs == approx(action_logprobs(plain, trace).tolist(), abs=1e-3)


def test_a_student_comes_closer_to_its_teacher(server, model, tmp_path):
    recipe = write_recipe(
        tmp_path,
        run={"steps": 16},
        model={"name": str(model)},
        algorithm={"name": "distill", "teacher": "big"},
        models={"big": {"url": f"{server.url}/v1", "model": "big"}},
        tools={"workers": 0},
        check={"enabled": False},
    )
    freewheel("train", recipe)
    run = RunFiles(tmp_path / "run")
    run.assert_each_step_was_done_once()
    plain = plain_model(server.model)
    for episode in run.episodes(state="trained"):
        (trace,) = episode["traces"].traces
        assert trace.teacher_logprobs.tolist() == approx(action_logprobs(plain, trace).tolist(), abs=1e-3)
    divergences = [row["train/teacher_kl"] for row in run.steps]
    print("KL to the teacher:", [round(divergence, 2) for divergence in divergences])
    assert fmean(divergences[-4:]) < fmean(divergences[:4]) and not run.events("teacher_paused")


def test_as_an_engine_it_is_refused_with_the_flags_that_it_lacks(server, harness):
    spec = EngineSpec(EngineSettings(kind=server.kind, urls=[server.url]), 2 * CONTEXT, 0, LoraSettings())
    with pytest.raises(InputError) as refusal:
        harness.start_engine(server.model, spec, WorkerPlacement("cpu", "float32", 1, url=server.url))
    assert [flag for flag in MISSING[server.kind] if flag not in str(refusal.value)] == []
