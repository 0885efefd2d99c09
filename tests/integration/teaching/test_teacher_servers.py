"""Teachers on servers, the vocabulary check, and the scoring of a buffer through an outage."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from pytest import approx

from freewheel.assistants.retries import TryAgain
from freewheel.config.sections.second_models import SecondModelSettings
from freewheel.errors import InputError, RunError
from freewheel.model.tiny_tokenizer import save_tiny_tokenizer
from freewheel.schedule.rollout_batch import RolloutBatch
from freewheel.schedule.scheduler import Batch
from freewheel.teaching.scoring import TeacherScoring
from freewheel.teaching.server import ServerTeacher
from freewheel.teaching.vocabulary import StudentVocabulary

from support.chats import make_tokenizer
from support.models import action_logprobs, branching_traces, plain_model, trace_of
from support.runs import RunFiles
from support.stored_runs import StoredRun
from support.teachers import teacher_server


@asynccontextmanager
async def connected(server, student, model="big"):
    teacher = ServerTeacher("big", SecondModelSettings(url=server.url, model=model))
    try:
        await teacher.connect(StudentVocabulary(student))
        yield teacher
    finally:
        await teacher.http.close()


async def score(server, student, traces, **options):
    async with connected(server, student, **options) as teacher:
        return await teacher.score(traces)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_servers_scores_are_those_of_the_actions(model, kind):
    traces = [trace for (trace,) in branching_traces()] + [trace_of([5], [258, 6], [7, 8])]
    with teacher_server(model, kind) as server:
        scores = asyncio.run(score(server, model, traces))
    plain = plain_model(model)
    for trace, own in zip(traces, scores, strict=True):
        assert own.logprobs == approx(action_logprobs(plain, trace).tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "distort", "error", "message"),
    [
        ("sglang", lambda logprob: None, TryAgain, "not numbers"),
        ("vllm", lambda logprob: logprob + 20, RunError, "without --logprobs-mode"),
    ],
)
def test_scores_that_are_no_log_probabilities_are_never_trained_on(model, kind, distort, error, message):
    with teacher_server(model, kind) as server, pytest.raises(error, match=message):
        server.distort = distort
        asyncio.run(score(server, model, [trace_of([5], [6, 7])]))


def test_a_server_that_cannot_teach_is_refused(model):
    with teacher_server(model, "vllm") as server:
        with pytest.raises(InputError, match=r"has no 'bog'. Did you mean 'big'"):
            asyncio.run(score(server, model, [], model="bog"))
        server.tokenizer = make_tokenizer()
        with pytest.raises(InputError, match=r"models.big: the teacher has another vocabulary"):
            asyncio.run(score(server, model, []))
        server.kind = "other"
        with pytest.raises(InputError, match="only vLLM and SGLang"):
            asyncio.run(score(server, model, []))
    with pytest.raises(InputError, match="Start its vLLM or SGLang server first"):
        asyncio.run(score(server, model, []))


def test_a_folder_must_have_every_token_of_the_student(model, tmp_path):
    student = StudentVocabulary(model)
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"vocab_size": 300}))
    save_tiny_tokenizer(tmp_path, ["more merges " * 9], 270)
    student.check_folder("algorithm.teacher", tmp_path)
    with pytest.raises(InputError, match=r"Token 259 is '.+' to the student, and nothing to the teacher"):
        StudentVocabulary(tmp_path).check_folder("algorithm.teacher", model)
    config.write_text(json.dumps({"vocab_size": 258}))
    with pytest.raises(InputError, match="vocab_size of 258 against the student's 259"):
        student.check_folder("algorithm.teacher", tmp_path)
    make_tokenizer().save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(InputError, match=r"algorithm.teacher: the teacher has another vocabulary. Token 0"):
        student.check_folder("algorithm.teacher", tmp_path)


class Buffer:
    """Two stored groups of two, and the scoring of them."""

    def __init__(self, path):
        self.run = StoredRun(path)
        self.ledger = self.run.store.ledger
        self.episodes = [*self.run.group(0.0, 0.0), *self.run.group(0.0, 0.0)]
        for episode, traces in zip(self.episodes, branching_traces(), strict=False):
            episode.traces = traces
        self.ledger.start(self.episodes)
        self.ledger.end([(episode, "waiting") for episode in self.episodes], 0)
        self.batch = RolloutBatch(Batch([], 0, 0.0), self.episodes)

    def scoring(self, teacher, patience=60.0):
        teachers = {"vault": teacher} if teacher else {}
        return TeacherScoring(teachers, {}, None, self.ledger, self.run.journal, patience)

    @property
    def stored_scores(self):
        return [len(episode.traces[0].teacher_logprobs) for episode in self.ledger.episodes(range(4))]


def test_a_batch_waits_out_an_outage_and_each_episode_is_scored_and_stored_once(model, tmp_path):
    buffer = Buffer(tmp_path / "run")
    events = RunFiles(tmp_path / "run").events

    async def main(server):
        async with connected(server, model) as teacher:
            scoring = buffer.scoring(teacher)
            scoring.start(buffer.episodes[:2])
            while not all(buffer.stored_scores[:2]):  # with no batch asked for
                await asyncio.sleep(0.01)
            server.status = 503
            waiting = asyncio.create_task(scoring.with_scores(buffer.batch))
            while not events("teacher_paused"):
                await asyncio.sleep(0.01)
            assert scoring.is_holding_batch and not waiting.done()
            server.status = None
            await waiting

    with teacher_server(model, "vllm") as server:
        asyncio.run(main(server))
    assert buffer.stored_scores == [episode.action_tokens for episode in buffer.episodes]
    assert len(server.scored) == 4
    assert len(events("teacher_paused")) == len(events("teacher_resumed")) == 1

    asyncio.run(buffer.scoring(None).with_scores(buffer.batch))  # a resume that has no teacher
    assert buffer.stored_scores == [0] * 4


@pytest.mark.parametrize(("status", "message"), [(503, "raise tools.patience"), (400, "refused an episode")])
def test_a_teacher_that_stays_down_or_refuses_ends_the_run(model, tmp_path, status, message):
    buffer = Buffer(tmp_path / "run")

    async def main(server):
        async with connected(server, model) as teacher:
            server.status = status
            await buffer.scoring(teacher, patience=0.05).with_scores(buffer.batch)

    with teacher_server(model, "sglang") as server, pytest.raises(RunError, match=message):
        asyncio.run(main(server))
    assert buffer.stored_scores == [0] * 4
