"""A cached warm start is used only for the format of tool calls and of images that it was taught."""

from freewheel.config.loading import load_recipe
from freewheel.startup.starting_model import ModelInfo, StartingModel

from support.chats import make_renderer


def test_the_same_files_and_settings_read_in_another_format_miss_the_cache(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    start = StartingModel(load_recipe("vault-ppo"), [])
    renderer = make_renderer()
    start._published = ModelInfo(tmp_path, renderer, 1024)
    before = start._cache_key()
    assert start._cache_key() == before
    renderer.template.tool_format = "olmo"
    assert start._cache_key() != before


def test_other_image_settings_miss_the_cache(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    renderer = make_renderer()
    renderer.takes_images = True
    keys = []
    for override in ("vision.cache_gb=1", "vision.cache_gb=2", "vision.max_pixels=4096"):
        start = StartingModel(load_recipe("vault-ppo", [override]), [])
        start._published = ModelInfo(tmp_path, renderer, 1024)
        keys.append(start._cache_key())
    assert keys[0] == keys[1] != keys[2]
