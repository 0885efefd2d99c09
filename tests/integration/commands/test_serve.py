"""`freewheel serve` as a process, with a real model and the official client."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import torch
from typer.testing import CliRunner

from freewheel.cli.app import app
from freewheel.commands.serve.target import find_target
from freewheel.errors import InputError
from freewheel.network import LOOPBACK, listen

from support.chats import user
from support.models import plain_model, save_model
from support.runs import freewheel, is_gone, write_recipe
from support.served_models import WITH_TOKENS, serve_process
from support.waiting import eventually

KEY = "key-of-the-test"
ENDLESS = {"temperature": 0, "max_tokens": 10**6}


@pytest.fixture
def endless_model(tmp_path):
    """The end of a turn always has the logit 0, so it is never the likeliest token."""
    folder = save_model(tmp_path / "model", "qwen3", max_position_embeddings=10**6, tie_word_embeddings=False)
    model = plain_model(folder)
    model.lm_head.weight.data[2] = 0
    model.save_pretrained(folder)
    return folder


def ask(client, text="Hello", **fields):
    return client.chat.completions.create(
        model="any", messages=[user(text)], extra_body=WITH_TOKENS, **fields
    )


def tokens_of(completion):
    return completion.choices[0].token_ids


def test_a_model_is_served_in_batches_until_ctrl_c(endless_model, tmp_path):
    log = tmp_path / "log"
    flags = ["--api-key-env", "SERVE_KEY", "--max-running", "4", "--context", "1000000"]
    with (
        serve_process(endless_model, log, *flags, env=os.environ | {"SERVE_KEY": KEY}) as server,
        openai.OpenAI(base_url=server.url, api_key=KEY, max_retries=0) as client,
    ):
        assert server.url.startswith("http://127.0.0.1:")
        assert [(card.id, card.max_model_len) for card in client.models.list()] == [("model", 10**6)]
        greedy = ask(client, temperature=0, max_tokens=12)
        prompt = torch.tensor([greedy.prompt_token_ids])
        expected = plain_model(endless_model).generate(prompt, max_new_tokens=12, do_sample=False)
        assert greedy.prompt_token_ids + tokens_of(greedy) == expected[0].tolist()
        shared = ask(client, "Hello you", max_tokens=1).usage.prompt_tokens_details.cached_tokens
        assert shared == 1 + len("user\nHello")

        def seeded(seed):
            return ask(client, seed=seed, max_tokens=24, top_p=0.9 if seed % 2 else 1)

        alone = [seeded(seed) for seed in range(4)]
        assert len({tuple(tokens_of(completion)) for completion in alone}) == 4
        # Four that never end take every place, so the rest run only if closing a stream frees its place.
        streams = [ask(client, stream=True, **ENDLESS) for _ in range(4)]
        for stream in streams:
            next(stream)
            assert next(stream).choices[0].token_ids
        for stream in streams[1:]:
            stream.close()
        with ThreadPoolExecutor(4) as pool:
            assert list(map(tokens_of, pool.map(seeded, range(4)))) == list(map(tokens_of, alone))
        chunks = [chunk.choices[0] for chunk in ask(client, seed=0, max_tokens=24, stream=True)]
        assert "".join(choice.delta.content or "" for choice in chunks) == alone[0].choices[0].message.content

        workers = psutil.Process(server.pid).children(recursive=True)
        server.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="stopping"):
            list(streams[0])
        assert server.wait() == 0
    eventually(lambda: all(map(is_gone, workers)))
    assert log.read_text().count("the client left") == 3
    assert not any(text in log.read_text() for text in ("Traceback", "Hello", KEY))


@pytest.mark.long
def test_when_the_engine_dies_clients_are_told_and_the_command_fails(endless_model, tmp_path):
    log = tmp_path / "log"
    with (
        serve_process(endless_model, log) as server,
        openai.OpenAI(base_url=server.url, api_key="unused", max_retries=0) as client,
    ):
        stream = ask(client, stream=True, **ENDLESS)
        (fork_server,) = psutil.Process(server.pid).children()
        (engine,) = fork_server.children()
        engine.kill()
        with pytest.raises(openai.APIError, match="stopping"):
            list(stream)
        assert server.wait() == 1
    assert "was killed or crashed" in log.read_text()
    assert "Traceback" not in log.read_text()


def test_bad_input_is_refused_before_any_model_is_loaded(model, tmp_path, monkeypatch):
    monkeypatch.setattr("freewheel.commands.serve.engine.StreamingEngine.start", None)
    monkeypatch.setenv("SPACED_KEY", "two words")
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare/config.json").write_text("{}")
    with listen(LOOPBACK) as taken:
        for arguments, message in [
            ([tmp_path / "missing"], "does not exist"),
            ([tmp_path], "is no run or model"),
            ([tmp_path / "bare"], "has no model.safetensors"),
            ([model, "--step", 1], "leave out --step"),
            ([model, "--port", taken.getsockname()[1]], "is in use"),
            ([model, "--host", "0.0.0.0"], "needs an API key"),
            ([model, "--api-key-env", "NO_SUCH_KEY"], "is not set"),
            ([model, "--api-key-env", "SPACED_KEY"], "no spaces"),
            ([model, "--port", 0, "--source", "shop"], "has no source 'shop'"),
            ([model, "--port", 0, "--context", 10**6], "at most 8192"),
            ([model, "--memory-share", 2], "at most 1"),
        ]:
            error = CliRunner().invoke(app, ["serve", *map(str, arguments)]).exception
            assert isinstance(error, InputError), arguments
            assert message in str(error)


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("lora", [False, True], ids=["run", "exported adapters"])
def test_an_evaluation_through_the_server_is_the_runs_own(tmp_path, lora):
    sections = {"lora": {"rank": 4}} if lora else {}
    recipe = write_recipe(
        tmp_path,
        "Echo",
        source={"tool_schemas": False},
        run={"steps": 2},
        warm_start={"source": "toy", "episodes": 2, "steps": 120, "batch_size": 2, "lr": 0.01, "seed": 0},
        rollout={"temperature": 1.5, "max_turn_tokens": 24, "max_turns": 3},
        algorithm={"filter_groups": False},
        eval=[{"name": "val"}],
        **sections,
    )
    run = tmp_path / "run"
    freewheel("train", recipe)
    assert find_target(run / "checkpoints/step_2", None) == find_target(run, 2)
    folder = run
    if lora:
        folder = tmp_path / "export"
        freewheel("export", run, folder, "--step", 2)
        assert find_target(folder, None).settings == find_target(run, 2).settings
    with serve_process(folder, tmp_path / "log", *([] if lora else ["--step", "2"])) as server:
        freewheel("eval", run, "--url", server.url, "--out", tmp_path / "served")
    comparison = json.loads(freewheel("compare", f"{run}@2", tmp_path / "served", "--json").stdout)["val"]
    assert comparison["won"] == comparison["lost"] == []
    prompts = comparison["prompts"]
    assert prompts["same_episodes"] == prompts["episodes"] == 2
    assert prompts["same_prompts"] == prompts["prompts"] > 2
