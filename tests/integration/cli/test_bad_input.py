"""Bad input gets one message and exit status 2, before any trainer or engine is started."""

import subprocess
import sys

import pytest

from freewheel.cli import main

from support.runs import freewheel, write_recipe

HEAD = "import freewheel as fw\nclass Shop(fw.Env):\n"
RESET = "    def reset(self, task): return task['question']\n"
REWARD = "    def reward(self, episode): return 0\n"
VALID = HEAD + RESET + REWARD


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    def refuse(*overrides, code=VALID, tasks='{"question": "Hi"}\n', before="open_workers"):
        (tmp_path / "shop.py").write_text(code)
        (tmp_path / "train.jsonl").write_text(tasks)
        recipe = write_recipe(tmp_path, source={"env": "shop.py:Shop", "tasks": "train.jsonl"})
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(
            f"freewheel.commands.train.prepare.{before}", lambda *_, **__: pytest.fail(f"it got to {before}")
        )
        monkeypatch.setattr(sys, "argv", ["freewheel", "train", str(recipe), *overrides])
        with pytest.raises(SystemExit) as exit:
            main()
        assert exit.value.code == 2
        assert not (tmp_path / "run").exists()
        (message,) = capsys.readouterr().err.splitlines()
        return message

    return refuse


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("trainer.bach_size=8", "Did you mean 'batch_size'?"),
        ("trainer.batch_size=6", "must be a multiple"),
        ("source.toy.tasks=none.jsonl", "none.jsonl does not exist"),
        ("source.toy.env=none.py:Shop", "none.py does not exist"),
        ("source.toy.env=shop.py:Shpo", "Did you mean 'Shop'?"),
        ("source.toy.env=valut", "Did you mean 'vault'?"),
        ("source.toy.env=no_such_module:Shop", "No module named 'no_such_module'"),
        ("model.name=./none", "does not exist"),
        ("model.name=.", "has no config.json"),
        ("model.name=not a model", "can't be fetched"),
        ("warm_start.source=toy", "Shop has no demonstrations"),
        ("warm_start.data=train.jsonl", "train.jsonl, line 1: the row needs a list named 'messages'"),
        ("run.dir=shop.py/run", "can't be made"),
    ],
)
def test_a_wrong_recipe(refusal, override, words):
    assert words in refusal(override)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("class Shop(:\n", "SyntaxError"),
        ("import missing_thing\n", "shop.py, line 1"),
        ("class Shop: pass\n", "class Shop(fw.Env)"),
        (HEAD + RESET, "has no reward method"),
        (HEAD + REWARD + "    def reset(self): pass\n", "def reset(self, task)"),
        (HEAD + REWARD + "    def reset(self, task): return task['q']\n", "KeyError: 'q'"),
        (VALID + "    def __init__(self, size): pass\n", "def __init__(self)"),
        (VALID + "    @fw.tool\n    def close(self) -> str: ...\n", '@fw.tool(name="close")'),
        (VALID + "    @fw.tool\n    def respond(self) -> str: ...\n", '@fw.tool(name="respond")'),
        (VALID + "    @fw.tool\n    def price(self, item): ...\n", "'item' has no type hint"),
        (VALID + "    @classmethod\n    def setup(cls, options): 1 / 0\n", "ZeroDivisionError"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_broken_environment(refusal, code, words):
    assert words in refusal(code=code, before="check_before_training")  # some faults take a worker to show


def test_a_bad_task_file(refusal):
    assert "train.jsonl, line 2" in refusal(tasks='{"question": "Hi"}\n{"question": \n')
    assert "holds no task" in refusal(tasks="\n")


def test_a_used_run_folder_is_never_overwritten(refusal, tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "metrics.jsonl").write_text("precious")
    assert "already in use" in refusal("run.dir=old")
    assert [path.read_text() for path in (tmp_path / "old").iterdir()] == ["precious"]


def test_the_other_commands(tmp_path):
    assert "Did you mean 'vault-ppo'?" in freewheel("train", "vault-pp", status=2).stderr
    assert "not a run folder" in freewheel("episodes", tmp_path, status=2).stderr
    assert "does not exist" in freewheel("export", tmp_path / "none", tmp_path / "out", status=2).stderr
    assert "no evaluation" in freewheel("eval", write_recipe(tmp_path), status=2).stderr
    assert "won't be overwritten" in freewheel("init", tmp_path, status=2).stderr


def test_the_package_and_its_command_do_not_import_torch():
    code = "import sys, freewheel.cli, freewheel.engines.router; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
