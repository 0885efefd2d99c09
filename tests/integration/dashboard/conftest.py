import pytest

from support.browsing import chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as tab:
        yield tab


@pytest.fixture
def tab(browser):
    yield browser
    browser.page.goto("about:blank")
    browser.page.set_viewport_size({"width": 1280, "height": 900})
    problems = browser.problems
    browser.problems = []
    assert problems == []
