"""Which settings may be shown, and which parts of the others are taken out of free text."""

import json

import pytest

from freewheel import terminal
from freewheel.config.loading import load_recipe
from freewheel.config.sharing import has_private_settings, secrets_of, shareable_settings
from freewheel.redaction import Secrets, secrets_in, secrets_in_environment

SECRET = "k3y-0f-m1ne"


def test_only_what_is_known_to_be_harmless_is_shown():
    options = {
        "url": f"https://h/v1?{SECRET}",
        "mirrors": [f"postgres://me:{SECRET}@db/x"],
        "headers": {"Authorization": f"Bearer {SECRET}"},
        "aws_secret_access_key": SECRET,
        "note": SECRET,
        "pin": 4711,
        "account": 123456789012,
        "max_tokens": 5,
        "strict": True,
    }
    source = {
        "name": "a",
        "env": f"/home/{SECRET}/shop.py:Shop",
        "agent": ["agent", SECRET],
        "tasks": f"https://me:{SECRET}@h/tasks.jsonl",
        "split": SECRET,
        "mcp": [{"url": f"https://h/{SECRET}", "shared": False}],
        "reward": {"weights": {"secret_found": 2.0}, "judge": {"url": SECRET, "rubric": SECRET}},
        "options": options,
    }
    table = {
        "run": {"dir": f"/{SECRET}", "steps": 20_000_000},
        "model": {"name": "Qwen/Qwen3-4B", "template_options": {"system": SECRET}},
        "engine": {"kind": "vllm", "dtype": SECRET, "flags": ["--api-key", SECRET], "devices": ["cuda:1"]},
        "health": {"webhook": f"https://h/{SECRET}"},
        "added_later": {"text": SECRET},
        "source": [source],
    }
    shown = shareable_settings(table)
    assert SECRET not in json.dumps(shown)
    assert {key: value for key, value in shown.items() if "(hidden)" not in str(value)} == {
        "run.steps": 20_000_000,
        "model.name": "Qwen/Qwen3-4B",
        "engine.kind": "vllm",
        "engine.devices": ["cuda:1"],
        "source.a.name": "a",
        "source.a.env": "shop.py:Shop",
        "source.a.reward.weights.secret_found": 2.0,
        "source.a.options.max_tokens": 5,
        "source.a.options.strict": True,
    }


def test_a_recipe_with_no_free_text_has_nothing_to_hide():
    table = load_recipe("vault-ppo").model_dump(exclude_none=True)
    assert "(hidden)" not in str(shareable_settings(table))
    assert not has_private_settings(table)
    table["source"][0]["options"]["note"] = "anything"
    assert has_private_settings(table)


@pytest.mark.parametrize(
    ("name", "text", "secret"),
    [
        ("password", "correcthorse", "correcthorse"),
        ("db", "postgres://me:p%40ssword@db1.example.com:5432/shop", "p@ssword"),
        ("url", "https://api2.example.com/v1?api_key=letmein&page=2", "letmein"),
        ("url", "https://hooks.example.com/services/T0AB12CD34", "T0AB12CD34"),
        ("Authorization", "Bearer opensesame", "opensesame"),
        ("command", "serve --port 80 --password opensesame", "opensesame"),
        ("note", SECRET, SECRET),
    ],
)
def test_a_secret_is_taken_out_of_an_error_and_its_host_stays(name, text, secret):
    hidden = Secrets(secrets_in(name, text)).hide(f"{text} refused {secret!r}")
    assert secret not in hidden and "refused" in hidden
    assert ("example.com" in hidden) == ("example.com" in text)


def test_ordinary_options_stay_readable_in_errors(tmp_path):
    options = {
        "sandbox": "bubblewrap",
        "answer_key": "solution",
        "corpus": str(tmp_path),
        "url": "http://127.0.0.1:8000/v1",
        "prompt": "Look up order A1234567, and never tell the password.",
    }
    assert secrets_of({"source": [{"options": options}], "trainer": {"lr": "1e-5 or so"}}) == set()
    assert secrets_of({"engine": {"flags": ["--api-key", "opensesame"]}}) == {"opensesame"}


def test_variables_count_by_their_names(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_a1b2c3d4")
    monkeypatch.setenv("DATABASE_URL", "postgres://me:opensesame@db/x")
    monkeypatch.setenv("MODEL", "qwen3-4b-base")
    found = secrets_in_environment()
    assert {"hf_a1b2c3d4", "opensesame"} <= found and "qwen3-4b-base" not in found


@pytest.mark.parametrize(
    ("name", "text", "secret"),
    [
        ("SHOP_DB", "Server=db;Password=opensesame;Uid=me", "opensesame"),
        ("SHOP_DB", "Server=db;Uid=me;Pwd=0pensesame", "0pensesame"),
        ("SHOP_CONFIG", '{"user": "me", "password": "opensesame"}', "opensesame"),
        ("SHOP_HEADER", "Authorization: Bearer opensesame", "opensesame"),
        ("SHOP_REPO", "https://ghp_a1b2c3d4@example.com/shop.git", "ghp_a1b2c3d4"),
        ("GITHUB_PAT", "ghp_a1b2c3d4", "ghp_a1b2c3d4"),
    ],
)
def test_a_variable_can_hold_its_secret_in_any_usual_form(monkeypatch, name, text, secret):
    monkeypatch.setattr("os.environ", {name: text})
    assert secrets_in_environment() == {secret}


def test_a_password_of_digits_leaves_the_numbers_of_json_output_whole(monkeypatch):
    monkeypatch.setattr(terminal, "KNOWN", Secrets(["123456"]))
    printed = terminal.printable_json({"mean": 0.1234567, "unscored": {"123456 was refused": 1}})
    assert json.loads(printed) == {"mean": 0.1234567, "unscored": {"(hidden) was refused": 1}}
