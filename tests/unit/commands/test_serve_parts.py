"""What `serve` remembers of conversations, and where it puts the model."""

import tracemalloc
from array import array
from dataclasses import replace

import pytest

from freewheel.chat.trace_builder import Turn
from freewheel.commands.export.serving_settings import SourceFormat
from freewheel.commands.serve.call_ids import new_suffix, next_call_number, without_suffixes
from freewheel.commands.serve.engine import EngineOptions, place_engine
from freewheel.commands.serve.recent_turns import MAX_ALIKE, RecentTurns
from freewheel.commands.serve.target import find_target
from freewheel.errors import InputError
from freewheel.workers.placement import Hardware

ANSWER = {"role": "assistant", "content": "Yes"}


def turn_of(length):
    return Turn.with_context(array("i", range(length)), None)


@pytest.mark.parametrize("length", [1, 2000])
def test_the_turns_in_use_stay_and_the_rest_fit_in_the_bound(length):
    bound = 2**18
    turn = turn_of(length)
    tracemalloc.start()
    recent = RecentTurns(bound)
    recent.add(b"in use", turn, ANSWER)
    for number in range(2000):
        turn = recent.find(b"in use", ANSWER).followed_by([number])
        recent.add(b"%d" % number, turn, ANSWER)
    del turn
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < bound
    assert recent.find(b"0", ANSWER) is None
    assert recent.find(b"1999", ANSWER).tokens().tolist() == [*range(length), 1999]


def test_one_request_that_is_sent_over_and_over_pushes_no_other_out():
    recent = RecentTurns(2**20)
    recent.add(b"other", turn_of(1), ANSWER)
    for _ in range(4 * MAX_ALIKE):
        recent.add(b"same", turn_of(1), ANSWER)
    assert recent.find(b"other", ANSWER)


def test_the_template_gets_the_ids_of_training_and_their_numbers_go_on():
    id = f"call_4{new_suffix()}"
    calling = ANSWER | {"tool_calls": [{"id": id}, {"id": "theirs"}, {}]}
    assert without_suffixes(calling)["tool_calls"] == [{"id": "call_4"}, {"id": "theirs"}, {}]
    assert without_suffixes({"tool_call_id": id}) == {"tool_call_id": "call_4"}
    assert next_call_number([calling]) == 5
    assert next_call_number([calling, {"tool_call_id": "call_5"}]) == 6
    assert next_call_number([ANSWER | {"tool_calls": [{"id": "theirs"}]}]) == 1


@pytest.mark.parametrize(
    ("options", "hardware", "trained", "expected"),
    [
        (EngineOptions(), Hardware(32, 2), "bfloat16", ("cuda:0", "bfloat16", 8)),
        (EngineOptions("cuda:1"), Hardware(32, 2), "float32", ("cuda:1", "float32", 8)),
        (EngineOptions("cpu"), Hardware(32, 2), "bfloat16", ("cpu", "float32", 32)),
        (EngineOptions(), Hardware(4, 0, cpu_bf16=True), "bfloat16", ("cpu", "bfloat16", 4)),
        (EngineOptions(dtype="bfloat16"), Hardware(4, 0), "float32", ("cpu", "bfloat16", 4)),
    ],
)
def test_the_model_computes_as_in_training_where_that_is_fast(options, hardware, trained, expected):
    place = place_engine(options, hardware, trained, is_wide=True)
    assert (place.device, place.dtype, place.threads) == expected


def test_a_device_that_is_missing_is_refused():
    with pytest.raises(InputError, match="Choose from: cuda:0, cpu"):
        place_engine(EngineOptions("cuda:1"), Hardware(4, 1), "float32", is_wide=True)


@pytest.fixture
def published(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["LlamaForCausalLM"]}')
    (tmp_path / "model.safetensors").touch()
    return tmp_path


def test_a_model_that_is_published_as_greedy_is_served_so(published):
    (published / "generation_config.json").write_text('{"temperature": 0.0, "top_k": 0}')
    assert find_target(published, None).settings.sampling.temperature == 0


def test_the_fingerprint_by_which_eval_resumes_changes_with_whatever_changes_a_reply(published):
    target = find_target(published, None)
    source = SourceFormat()
    fingerprints = [
        target.fingerprint(source, 100, None),
        target.fingerprint(source, 200, None),
        target.fingerprint(source, 100, "float32"),
        target.fingerprint(SourceFormat(tool_schemas=False), 100, None),
        replace(target, template_options={"enable_thinking": False}).fingerprint(source, 100, None),
    ]
    assert replace(target, name="other").fingerprint(source, 100, None) == fingerprints[0]
    (published / "model.safetensors").write_text("other weights")
    assert len({*fingerprints, target.fingerprint(source, 100, None)}) == 6


def test_a_folder_of_eval_is_not_taken_for_a_run(tmp_path):
    (tmp_path / "episodes.db").touch()
    (tmp_path / "evaluation.json").touch()
    with pytest.raises(InputError, match="holds an evaluation"):
        find_target(tmp_path, None)
