"""What counts as a secret in free text, and what stays readable."""

import itertools
import random
import string
import uuid

import pytest

from freewheel.config.loading import load_recipe
from freewheel.config.resuming import describe_changes
from freewheel.config.sharing import has_private_settings, secrets_of, shareable_settings
from freewheel.key_shapes import looks_generated
from freewheel.redaction import Secrets, without_credentials

NAMES = """
gpt-4o-mini python3.12 cl100k_base gsm8k-train train_v2.jsonl Qwen/Qwen3-30B-A3B-Instruct-2507 bfloat16
claude-3-5-sonnet-20241022 gpt-4o-2024-08-06 all-MiniLM-L6-v2 Mixtral-8x7B-v0.1 llama3.1:8b-instruct-q4_K_M
ubuntu22.04 linux-x86_64 us-east-1 text2sql AIME2024 MATH-500 FrozenLake-v1 CustomerSupportAgent SmolLM2-135M
""".split()


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    environment = {}
    monkeypatch.setattr("os.environ", environment)
    return environment


def secrets_of_options(**options):
    return secrets_of({"source": [{"options": options}]})


@pytest.mark.parametrize("name", NAMES)
def test_a_name_with_a_version_is_no_secret_but_is_still_not_shared(name, variables):
    variables["CHOICE"] = name
    assert secrets_of_options(choice=name) == set()
    if name != "CustomerSupportAgent":
        assert secrets_of_options(choice="$CHOICE") == set()
    assert name not in str(shareable_settings({"source": [{"name": "a", "options": {"choice": name}}]}))
    assert name in secrets_of_options(password=name)


def test_names_with_another_meaning_and_placeholders_are_no_secrets(variables):
    variables |= {"OPENAI_API_KEY": "ollama", "PWD": "/a/folder/that/has/gone"}
    options = {"secret_word": "banana", "key": "question", "eos_token": "<|im_end|>", "api_key": "not-needed"}
    assert secrets_of_options(**options) == set()
    assert without_credentials({"secret_word": "banana"}) != without_credentials({"secret_word": "cherry"})


def test_nearly_every_generated_key_is_recognised():
    rng = random.Random(0)
    alphabets = (string.hexdigits[:16], string.ascii_letters + string.digits + "-_", string.ascii_letters)
    keys = []
    for alphabet, size in itertools.product(alphabets, (20, 32)):
        keys += ["".join(rng.choices(alphabet, k=size)) for _ in range(500)]
    keys += [str(uuid.UUID(int=rng.getrandbits(128))) for _ in range(500)]
    assert sum(not looks_generated(key) for key in keys) <= len(keys) / 100


@pytest.mark.parametrize(
    ("name", "text", "secret"),
    [
        ("token", "correcthorse", "correcthorse"),
        ("shop_token", "letmein", "letmein"),
        ("key", "abcDEFghiJKL", "abcDEFghiJKL"),
        ("key", "opensesame", "opensesame"),
        ("secret_key", "banana", "banana"),
        ("secret_word", "7f3a9b2c", "7f3a9b2c"),
        ("url", "https://example.com/v1?key=opensesame", "opensesame"),
        ("url", "https://example.com/v1?page=2&key=letmein", "letmein"),
        ("command", "serve --token letmein", "letmein"),
        *[("note", key, key) for key in ("abcDEFghiJKL", "sk-live-abc1", "PLANTED-7", "canary-48213")],
    ],
)
def test_a_secret_option_is_hidden_in_an_error(name, text, secret):
    assert secret not in Secrets(secrets_of_options(**{name: text})).hide(f"{text} refused {secret!r}")


@pytest.mark.parametrize(
    ("name", "host"), [("SLACK_WEBHOOK_URL", "chat.example.com"), ("ALERTS", "hooks.example.com")]
)
def test_a_webhook_in_the_environment_is_hidden_but_for_its_host(variables, name, host):
    variables[name] = f"https://{host}/services/T01/B02/opensesame"
    assert (
        Secrets(secrets_of_options()).hide(f"404 for {variables[name]}") == f"404 for https://{host}(hidden)"
    )


def test_the_keys_of_a_table_can_be_secrets():
    options = {"users": {"7f3a9b2c": 1, "me@example.com": 2, "guest": 3}, "api_keys": {"opensesame": 4}}
    table = {"source": [{"name": "a", "options": options}]}
    assert shareable_settings(table) == {
        "source.a.name": "a",
        "source.a.options.users.(hidden)1": 1,
        "source.a.options.users.(hidden)2": 2,
        "source.a.options.users.guest": 3,
        "source.a.options.api_keys.(hidden)1": "(hidden)",
    }
    assert has_private_settings(table)
    assert secrets_of(table) == {"7f3a9b2c"}


def test_a_resume_names_no_secret_key_of_a_table():
    old = load_recipe("vault-ppo")
    new = load_recipe("vault-ppo", ["source.0.options.api_keys={opensesame=1}"])
    said = " ".join(describe_changes(old, new))
    assert "options.api_keys.(hidden)1 has changed." in said and "opensesame" not in said
