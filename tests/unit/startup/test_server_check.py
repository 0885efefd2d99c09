import pytest

from freewheel.config.sections.workers import EngineSettings
from freewheel.engines.servers.api import ServerVersions
from freewheel.startup.server_check import broadcast_obstacle, untested_versions


@pytest.mark.parametrize(
    ("theirs", "weights", "named"),
    [
        ("2.13.1+cu130", "auto", None),
        ("2.15", "auto", "The trainer has torch 2.13 and SGLang has torch 2.15"),
        (None, "auto", "an unknown torch"),
        ("2.15", "broadcast", None),
    ],
)
def test_a_broadcast_is_chosen_only_between_equal_releases_of_torch(theirs, weights, named):
    found = {ServerVersions("1.0.1", theirs), ServerVersions("1.0.0", "2.13.0")}
    obstacle = broadcast_obstacle(EngineSettings(kind="sglang", weights=weights), found, "2.13.0+cpu")
    assert named in obstacle if named else obstacle is None


def test_only_an_untested_release_is_named():
    found = {ServerVersions(version, "2.13.0") for version in ("0.32.1", "0.33.0rc1")}
    (message,) = untested_versions(EngineSettings(kind="vllm"), found)
    assert "vLLM 0.33.0rc1, but Freewheel is written for 0.32" in message
