"""Real runs with images, from an environment and from an agent, and all that can be done with them."""

import json
import sqlite3
import tomllib
from contextlib import closing
from itertools import compress

import openai
import pytest
import tomli_w
import torch
import transformers

from freewheel.image import FIRST_IMAGE_TOKEN, images_in
from freewheel.model.folder import WEIGHTS_FILE
from freewheel.model.stored import map_tensors
from freewheel.vision.intake import open_picture

from support.browsing import chromium, dashboard
from support.models import plain_model
from support.paths import SUPPORT
from support.picture_envs import part
from support.runs import RunFiles, freewheel, write_recipe
from support.served_models import serve_process
from support.vision import save_vision_model

pytestmark = pytest.mark.long
ENVS = SUPPORT / "picture_envs.py"
PROCESSOR = {"do_image_splitting": False, "max_image_size": {"longest_edge": 24}}
"""9 tokens for an image's pixels, where the model's own settings give 4 for each of several tiles."""


def train(folder, **sections):
    (folder / "tasks.jsonl").write_text("\n".join(json.dumps({"image": part(seed)}) for seed in range(3)))
    model = save_vision_model(folder / "model", "idefics3")
    # So that a random model ends its turns, and sees the pictures that follow.
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(4, 260, 3))}))
    recipe = write_recipe(
        folder,
        model={"name": str(model)},
        run={"steps": 2},
        check={"enabled": False},
        rollout={"max_turns": 3, "max_episode_tokens": 400},
        tools={"workers": 1},
        **sections,
    )
    sources = [
        {"name": "album", "env": f"{ENVS}:Album", "tool_schemas": False},
        {"name": "agent", "agent": f"{ENVS}:agent", "tasks": "tasks.jsonl"},
    ]
    recipe.write_text(tomli_w.dumps(tomllib.loads(recipe.read_text()) | {"source": sources}))
    freewheel("train", recipe)
    return RunFiles(folder / "run")


def changed_weights(before, after):
    old = map_tensors(before, WEIGHTS_FILE)
    new = plain_model(after).state_dict()
    assert old.keys() == new.keys()
    return {name for name in old if not torch.equal(old[name], new[name])}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = train(
        tmp_path_factory.mktemp("images"),
        vision={"processor": PROCESSOR},
        warm_start={"source": "album", "steps": 2, "batch_size": 2},
        eval=[{"source": "album"}],
    )
    freewheel("resume", run.path, "run.steps=3")
    return run


def test_a_run_trains_on_both_sources_and_stores_each_image_once(run):
    run.assert_each_step_was_done_once()
    assert run.worst_mismatch < 1e-6
    trained = [episode for episode in run.episodes() if episode["state"] == "trained"]
    with_later_images = [episode for episode in trained if len(images_in(episode["messages"])) >= 3]
    assert {episode["source"] for episode in with_later_images} == {"album", "agent"}
    with closing(sqlite3.connect(run.path / "episodes.db")) as database:
        (stored,) = database.execute("SELECT count(*) FROM images").fetchone()
        inline = database.execute("SELECT id FROM episodes WHERE details LIKE '%base64%'").fetchall()
    # Three tasks in each of three sets, and one later picture for each source.
    assert 4 < stored <= 11 and not inline
    assert "[image]" in freewheel("episodes", run.path).stdout
    refusal = freewheel("resume", run.path, "vision.max_pixels=2000", status=2)
    assert "can't change vision.max_pixels" in refusal.stderr


def test_transformers_gives_an_export_the_tokens_of_training(run, tmp_path):
    export = tmp_path / "export"
    freewheel("export", run.path, export, "--step=3")
    changed = changed_weights(run.path.parent / "model", export)
    assert changed and all("text_model" in name or "lm_head" in name for name in changed)
    assert "image-text-to-text" in (export / "README.md").read_text()
    processor = transformers.Idefics3Processor.from_pretrained(export)
    episode = next(episode for episode in run.episodes() if episode["source"] == "album")
    prompt = episode["messages"][:1]
    text = processor.apply_chat_template(prompt, add_generation_prompt=True)
    pictures = [open_picture(image) for image in images_in(prompt)]
    inputs = processor(text=text, images=pictures, add_special_tokens=False, return_tensors="pt")
    own_tokens = inputs["input_ids"][0].tolist()
    trace = next(iter(episode["traces"]))
    assert len(own_tokens) == list(trace["action_mask"]).index(1)
    assert own_tokens.count(processor.image_token_id) == 9
    for own, trained in zip(own_tokens, trace["tokens"], strict=False):
        assert own == trained or trained >= FIRST_IMAGE_TOKEN
    assert plain_model(export)(**inputs).logits.isfinite().all()


def test_a_served_run_reads_an_image_as_training_did(run, tmp_path):
    episode = next(episode for episode in run.episodes() if episode["source"] == "album")
    prompt_tokens = episode["traces"][0]["action_mask"].index(1)
    with (
        serve_process(run.path, tmp_path / "log") as server,
        openai.OpenAI(base_url=server.url, api_key="unused") as client,
    ):

        def ask(messages):
            return client.chat.completions.create(model="any", messages=messages, max_tokens=4)

        first = ask(episode["messages"][:1])
        assert first.usage.prompt_tokens == prompt_tokens
        other = {"role": "user", "content": [part("another"), {"type": "text", "text": "Look."}]}
        usage = ask([other]).usage
        assert usage.prompt_tokens == prompt_tokens
        assert usage.prompt_tokens_details.cached_tokens < 10  # only what comes before the image


def test_the_dashboard_shows_an_episode_s_and_a_group_s_images(run):
    episode = next(episode for episode in run.episodes() if episode["state"] == "trained")
    with dashboard(run.path) as server, chromium() as tab:
        view = f"episodes?episode={episode['id']}"
        tab.open(server.address, view)
        widths = tab.find("img.picture").evaluate_all(
            "images => Promise.all(images.map(image => image.decode().then(() => image.naturalWidth)))"
        )
        assert widths == [20] * len(images_in(episode["messages"]))
        assert "[image]" not in tab.open(server.address, f"{view}&tab=group")
        assert tab.find("img.picture").count() > 1
        assert "[image]" in tab.open(server.address, f"{view}&tab=tokens")
        assert tab.problems == []


def test_two_ranks_train_the_tower_and_the_engine_follows(tmp_path):
    run = train(tmp_path, vision={"train_tower": True}, trainer={"workers": 2, "devices": ["cpu", "cpu"]})
    assert run.worst_mismatch < 1e-6
    changed = changed_weights(tmp_path / "model", run.checkpoints.find(2))
    assert any("vision_model" in name for name in changed) and any("connector" in name for name in changed)


def test_the_starting_weights_teach_a_lora_student_with_the_images_that_it_saw(tmp_path):
    algorithm = {"name": "gigpo", "teacher": "start"}
    run = train(tmp_path, vision={"processor": PROCESSOR}, lora={"rank": 4}, algorithm=algorithm)
    first_batch = [episode for episode in run.episodes() if episode["trained_step"] == 1]
    traces = [trace for episode in first_batch for trace in episode["traces"].traces]
    assert traces and all(max(trace.tokens) >= FIRST_IMAGE_TOKEN for trace in traces)
    for trace in traces:  # the adapters start at zero, so at first the teacher is the sampler
        sampled = list(compress(trace.logprobs, trace.action_mask))
        assert trace.teacher_logprobs.tolist() == pytest.approx(sampled, abs=1e-3)
    first, second = (abs(row["train/teacher_kl"]) for row in run.steps)
    assert first < 1e-4 < second
