"""Which of an environment's files count in a reward version."""

from freewheel.envs.loading import load_env_class
from freewheel.envs.source_files import find_sources
from freewheel.rollout.env_code import BUILT_IN_REVISIONS, EnvCode

SUBCLASS = """
from freewheel.envs.builtin.calculator import Calculator


class Mine(Calculator):
    pass
"""


def test_rewording_a_users_file_counts_and_rewording_a_built_ins_does_not(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(SUBCLASS)
    env = load_env_class(f"{file}:Mine")
    sources = find_sources(env)
    assert len(sources) > 1
    before = EnvCode.of(env, sources).hashes()
    counted = [
        name
        for name, text in sources.items()
        if EnvCode.of(env, sources | {name: text + b"#"}).hashes() != before
    ]
    assert counted == [str(file)]


def test_a_new_revision_of_a_built_in_is_a_change_also_for_a_run_of_the_first_release(monkeypatch):
    code = EnvCode.of(load_env_class("vault"), {})
    before = code.hashes()
    released = code.first_release_hashes()
    assert before != EnvCode.of(load_env_class("calculator"), {}).hashes()
    monkeypatch.setitem(BUILT_IN_REVISIONS, "Vault", 2)
    assert code.hashes() != before
    assert code.first_release_hashes() != released
