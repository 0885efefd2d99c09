"""Models by their hub names, from a small hub on loopback."""

import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

from freewheel.config.loading import load_recipe
from freewheel.errors import InputError
from freewheel.model.folder import base_of, find_model
from freewheel.startup.pinned_model import pin_revision

from support.models import plain_model, save_model
from support.runs import RunFiles, freewheel, write_recipe

FIRST = "1" * 40
SECOND = "2" * 40


class Handler(BaseHTTPRequestHandler):
    """Every repository has the same commits."""

    def do_GET(self):
        hub = self.server
        parts = urlsplit(self.path).path.strip("/").split("/")
        is_listing = parts[0] == "api"
        revision = parts[5 if is_listing else 3] if len(parts) > 4 else ""
        commit = hub.main if revision == "main" else revision
        if commit not in hub.commits or (is_listing and not hub.lists):
            return self.send_error(404)
        files = {file.name: file.read_bytes() for file in hub.commits[commit].iterdir()}
        if is_listing:
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            body = json.dumps(entries if parts[4] == "tree" else {"id": "acme/chat", "sha": commit}).encode()
        else:
            body = files[parts[4]]
        self.send_response(200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
        return None

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def commits(tmp_path_factory):
    return {
        commit: save_model(tmp_path_factory.mktemp("commit"), "qwen3", seed)
        for seed, commit in enumerate([FIRST, SECOND])
    }


@pytest.fixture
def hub(commits, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commits = commits
        server.main = FIRST
        server.lists = True
        server.cache = tmp_path / "hub"
        url = f"http://127.0.0.1:{server.server_port}"
        server.environment = os.environ | {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(server.cache)}
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.cache))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_listing_that_fails_shows_the_hubs_own_error(hub):
    hub.lists = False
    with pytest.raises(InputError, match=r"acme/chat.*404 Not Found.*/api/models/acme/chat/tree") as caught:
        find_model("acme/chat")
    assert "spelling" not in str(caught.value)


def test_an_unknown_revision_shows_the_hubs_own_error(hub):
    with pytest.raises(InputError, match=r"at revision 'v2'.*404 Not Found"):
        find_model("acme/chat", "v2")


def test_a_revision_is_of_one_model_on_the_hub(hub, tmp_path):
    path = write_recipe(tmp_path, model={"name": "acme/chat", "revision": SECOND})
    assert pin_revision(load_recipe(path)).model.revision == SECOND
    assert pin_revision(load_recipe(path, ["model.revision=main"])).model.revision == FIRST
    assert load_recipe(path, ["model.name=acme/other"]).model.revision == ""
    with pytest.raises(InputError, match="revision is for a model on the hub"):
        load_recipe(path, ["model.name=tiny", "model.revision=v2"])


def test_adapters_find_their_commit_again_on_a_machine_without_it(hub, tmp_path):
    hub.main = SECOND
    gone = f"/elsewhere/hub/models--acme--chat/snapshots/{FIRST}"
    for naming in (
        {"base_model_name_or_path": gone},
        {"base_model_name_or_path": "acme/chat", "revision": FIRST},
    ):
        (tmp_path / "adapter_config.json").write_text(json.dumps(naming))
        weights = base_of(tmp_path) / "model.safetensors"
        assert weights.read_bytes() == (hub.commits[FIRST] / "model.safetensors").read_bytes()


@pytest.mark.long
def test_a_run_keeps_its_model_and_its_reference_when_the_branch_moves(hub, tmp_path):
    recipe = write_recipe(
        tmp_path,
        run={"steps": 1},
        model={"name": "acme/chat"},
        lora={"rank": 2},
        algorithm={"kl_weight": 0.1, "reference": "acme/reference"},
        trainer={"lr": 0.0},
        check={"enabled": False},
    )
    freewheel("train", recipe, env=hub.environment)
    run = RunFiles(tmp_path / "run")
    assert load_recipe(run.path).model.revision == FIRST
    hub.main = SECOND
    shutil.rmtree(hub.cache)
    freewheel("resume", run.path, "run.steps=2", env=hub.environment)
    assert {path.name for path in hub.cache.glob("*/snapshots/*")} == {FIRST}
    assert run.steps[-1]["train/reference_kl"] < 1e-6

    freewheel("export", run.path, tmp_path / "adapters", env=hub.environment)
    config = json.loads((tmp_path / "adapters/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("acme/chat", FIRST)
    assert f"vllm serve acme/chat --revision {FIRST}" in (tmp_path / "adapters/README.md").read_text()
    freewheel("export", run.path, tmp_path / "merged", "--merge", env=hub.environment, umask=0o027)
    assert {file.stat().st_mode & 0o777 for file in (tmp_path / "merged").iterdir()} == {0o640}
    published = load_file(hub.commits[FIRST] / "model.safetensors")
    torch.testing.assert_close(plain_model(tmp_path / "merged").state_dict(), published)
