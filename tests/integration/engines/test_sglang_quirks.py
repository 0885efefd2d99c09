"""What a real SGLang does that a client could trip over. The stand-in must do the same."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.models import SHAPE, save_model
from support.real_servers import CONTEXT, DENSE, spoil_weights, started_by_hand

pytestmark = pytest.mark.sglang


@pytest.fixture(scope="module", params=["stand-in", "sglang"])
def server(request, tmp_path_factory):
    model = save_model(tmp_path_factory.mktemp("quirks") / "model", "qwen3", **DENSE)
    with started_by_hand(request.param, model, SGLANG_ADMIN_API_KEY="sesame") as client:
        client.headers["Authorization"] = "Bearer sesame"
        yield client


def generate(server, rid, prompt=(5, 6), options=None, **parameters):
    parameters = {"max_new_tokens": 2, "temperature": 1.0, "ignore_eos": True} | parameters
    body = {"rid": rid, "input_ids": prompt, "sampling_params": parameters, "return_logprob": True}
    return server.post("/generate", json=body | (options or {}))


def outcome(response):
    meta = response.raise_for_status().json()["meta_info"]
    return meta["finish_reason"]["type"], [token for _, token, _ in meta["output_token_logprobs"]]


def test_all_but_sampling_and_asking_takes_the_admin_key(server):
    routes = [
        "/abort_request",
        "/flush_cache",
        "/pause_generation",
        "/update_weight_version",
        "/weights_checker",
    ]
    stranger = {"Authorization": "Bearer other"}
    assert {server.post(route, json={}, headers=stranger).status_code for route in routes} == {401}
    assert server.get("/server_info", headers=stranger).json()["admin_api_key"]


def test_it_stops_at_the_models_end_of_text_whatever_the_stop_tokens(server):
    finish, tokens = outcome(
        generate(server, "end", max_new_tokens=4000, temperature=100.0, ignore_eos=False, stop_token_ids=[])
    )
    assert (finish, tokens[-1]) == ("stop", SHAPE["eos_token_id"])


def test_ignoring_the_end_of_text_ignores_the_stop_tokens_too(server):
    finish, tokens = outcome(generate(server, "all", stop_token_ids=list(range(SHAPE["vocab_size"]))))
    assert (finish, len(tokens)) == ("length", 2)


def test_a_request_that_comes_during_a_pause_outlasts_an_abort_of_all(server):
    server.post("/pause_generation", json={"mode": "abort"}).raise_for_status()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(generate, server, "held")
        time.sleep(0.5)
        server.post("/abort_request", json={"abort_all": True}).raise_for_status()
        server.post("/continue_generation", json={}).raise_for_status()
    assert outcome(waiting.result())[0] == "length"


def test_an_abort_that_overtakes_its_request_still_ends_it(server):
    server.post("/abort_request", json={"rid": "late"}).raise_for_status()
    assert outcome(generate(server, "late")) == ("abort", [])


def test_it_keeps_its_cache_while_a_request_runs_and_an_abort_returns_the_tokens_so_far(server):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(generate, server, "long", max_new_tokens=4000)
        time.sleep(0.2)
        outcome(generate(server, "short"))
        assert server.post("/flush_cache", params={"timeout": 0}).status_code == 400
        server.post("/abort_request", json={"rid": "long"}).raise_for_status()
    finish, tokens = outcome(running.result())
    assert finish == "abort" and tokens


@pytest.mark.parametrize(
    ("prompt_tokens", "budget", "status"),
    [(CONTEXT - 6, 6, 200), (CONTEXT - 5, 1, 400), (10, CONTEXT - 9, 400)],
)
def test_it_refuses_a_prompt_near_its_context_length_and_a_budget_past_it(
    server, prompt_tokens, budget, status
):
    assert generate(server, "size", [5] * prompt_tokens, max_new_tokens=budget).status_code == status


@pytest.mark.parametrize(("top_k", "status"), [(-1, 400), (4096, 200), (4097, 400)])
def test_it_lists_supports_only_under_a_top_k_that_is_small_enough(server, top_k, status):
    reply = generate(server, "support", options={"return_sampling_mask": True}, top_k=top_k)
    assert reply.status_code == status


def test_a_weight_update_is_opened_and_closed_exactly_once(server):
    routes = ["/end_weight_update", "/begin_weight_update", "/begin_weight_update", "/end_weight_update"]
    assert [server.post(route, json={}).status_code for route in routes] == [400, 200, 400, 200]


def test_a_log_probability_that_is_no_number_is_null(server, tmp_path, request):
    """It comes last, since it ruins the weights."""
    if request.node.callspec.id == "stand-in":
        pytest.skip("the embedded engine raises at such logits")
    broken = save_model(tmp_path / "broken", "qwen3", **DENSE)
    spoil_weights(broken)
    server.post("/update_weights_from_disk", json={"model_path": str(broken)}).raise_for_status()
    reply = generate(server, "nan", temperature=0.0, max_new_tokens=1).raise_for_status().json()
    assert reply["meta_info"]["output_token_logprobs"][0][0] is None
