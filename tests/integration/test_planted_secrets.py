"""A run with a secret in every setting that takes any text, in its variables, and in all that quotes them."""

import json
import os
import re
import sys
from pathlib import Path

from freewheel.commands.export.run import export_policy
from freewheel.dashboard.report import save_report
from freewheel.dashboard.routes import run_query
from freewheel.dashboard.run_reader import watch

from support.runs import RunFiles, freewheel, write_recipe
from support.servers import serving, verdict

MARK = "pl4nted"
ENVIRONMENT = """
import os, random
import freewheel as fw

class Careless(fw.Env):
    def reset(self, task):
        print("connecting with", self.options["headers"])
        return f"{self.options['api_key']} {os.environ['SERVICE_TOKEN']}"

    def reward(self, episode):
        if episode.task["id"] == "bad":
            raise RuntimeError(f"refused: {self.options}")
        return random.random()
"""
AGENT = """
import json, os, random, sys, urllib.request as http
seen = [value for value in os.environ.values() if "4nted" in value]
body = json.dumps({"messages": [{"role": "user", "content": " ".join(seen + sys.argv[1:])}]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
http.urlopen(http.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers))
print(random.random())
"""


def secret(place):
    return f"{MARK}-{place}"


def write_project(folder, judge_url, hook_url):
    (folder / "careless.py").write_text(ENVIRONMENT)
    (folder / "agent.py").write_text(AGENT)
    (folder / "tasks.jsonl").write_text('{"id": "good"}\n{"id": "bad"}\n{"id": "fine"}\n')
    options = {
        "api_key": "$FROM_A_VARIABLE",
        "url": f"https://example.invalid/v1?key={secret('query')}",
        "mirrors": [f"postgres://me:{secret('password')}@db.invalid/shop"],
        "headers": {"Authorization": f"Bearer {secret('header')}"},
        "aws_secret_access_key": secret("aws"),
        "note": secret("note"),
    }
    judge = {"url": f"{judge_url}/{secret('judge')}", "model": secret("model"), "rubric": secret("rubric")}
    source = {"name": "toy", "env": "careless.py:Careless", "tasks": "tasks.jsonl", "split": secret("split")}
    source |= {"options": options, "reward": {"audit_judge": judge | {"api_key_env": "JUDGE"}}}
    command = [sys.executable, "-S", "agent.py", "--api-key", secret("argument")]
    agent = {
        "name": "agent",
        "agent": command,
        "variables": ["PASSED"],
        "tasks": "tasks.jsonl",
        "max_tasks": 1,
    }
    server = {"program": secret("program"), "flags": ["--api-key", secret("flag")]}
    return write_recipe(
        folder,
        source=source,
        run={"steps": 2},
        model={"template_options": {"unused": secret("template")}},
        eval=[agent],
        engine=server,
        evaluator=server,
        check={"enabled": False},
        tools={"workers": 1},
        health={"webhook": f"{hook_url}/{secret('hook')}", "audit_share": 1.0},
        trackers={"tensorboard": True, "wandb": {"mode": "offline"}},
    )


def test_no_output_but_the_owners_own_files_holds_a_secret(tmp_path):
    project = tmp_path / "project"
    outputs = tmp_path / "outputs"
    project.mkdir()
    outputs.mkdir()
    variables = {
        name: secret(name) for name in ("FROM_A_VARIABLE", "SERVICE_TOKEN", "JUDGE", "PASSED", "OTHER")
    }
    variables |= {f"WANDB_{name}_DIR": str(outputs / "wandb") for name in ("CONFIG", "CACHE", "DATA")}
    run = RunFiles(project / "run")
    with serving(lambda _: verdict(5)) as judge, serving(lambda _: (200, {}, {})) as hook:
        recipe = write_project(project, judge.url, hook.url)
        options = {"env": os.environ | variables, "umask": 0o022}
        commands = [freewheel("train", recipe, **options)]
        rotation = f"source.0.options.aws_secret_access_key={secret('new')}"
        commands.append(freewheel("resume", run.path, "run.steps=3", rotation, **options))
    # From here on, none of the variables is set.
    commands.append(freewheel("episodes", run.path, "--jsonl"))
    runs = watch([run.path])
    save_report(runs, outputs / "report.html")
    export_policy(run.path, outputs / "model", None)

    assert judge.requests[0]["headers"]["Authorization"] == f"Bearer {secret('JUDGE')}"
    assert "refused: {'api_key': '(hidden)'" in run.events("episode_failed")[0]
    assert "connecting with {'Authorization': 'Bearer (hidden)'}" in commands[0].stderr
    assert "aws_secret_access_key has changed" in commands[1].stdout
    assert not any("health/conditions_changed" in row for row in run.steps)
    assert [request["body"]["kind"] for request in hook.requests].count("finished") == 2
    assert [*run.path.glob("trackers/tensorboard/*")] and [*run.path.glob("trackers/wandb/*/*.wandb")]

    trace = run_query(runs, "tokens", {"id": run.episodes(state="trained")[0]["id"]})["traces"][0]
    assert "(hidden) (hidden)" in "".join(trace["pieces"])
    report = (outputs / "report.html").read_text()
    assert MARK not in report.replace('","', "")  # as it would be, token by token
    assert MARK not in json.dumps([request["body"] for request in hook.requests])
    assert MARK not in "".join(command.stdout + command.stderr for command in commands)
    cache = Path(os.environ["FREEWHEEL_CACHE"])
    files = [file for folder in (run.path, outputs, cache) for file in folder.rglob("*") if file.is_file()]
    holders = {file: re.findall(rf"{MARK}-\w+".encode(), file.read_bytes()) for file in files}
    modes = {file.name: file.stat().st_mode & 0o777 for file, found in holders.items() if found}
    assert modes == {"recipe.toml": 0o600, "episodes.db": 0o600}
    assert secret("FROM_A_VARIABLE").encode() not in holders[run.path / "recipe.toml"]
    stored = holders[run.path / "episodes.db"]
    assert secret("PASSED").encode() in stored and secret("OTHER").encode() not in stored
