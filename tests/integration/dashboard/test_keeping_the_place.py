"""What the reader has scrolled to, typed, selected or bookmarked outlasts redraws, reloads and restarts."""

from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from support.browsing import dashboard_in_thread
from support.stored_runs import StoredRun

LONG_TEXT = "The door stays shut.\n" * 50
SELECTED = '.entry[aria-current="true"]'


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    run = StoredRun(tmp_path_factory.mktemp("long") / "run")
    run.step(run.group(*[1.0] * 200, text=LONG_TEXT))
    with dashboard_in_thread(run.end().path) as address:
        yield address


def entry(tab, number):
    return tab.find(f'.entry[data-key="{number}"]')


@pytest.mark.parametrize("width", [1280, 390])
def test_the_place_in_the_list_outlasts_a_reload_and_going_back(tab, address, width):
    def assert_in_place():
        tab.wait_until_drawn()
        assert entry(tab, 70).bounding_box()["y"] == pytest.approx(place, abs=1)

    tab.page.set_viewport_size({"width": width, "height": 800})
    tab.open(address, "episodes")
    for _ in range(2):
        tab.click("text=Show more")
    entry(tab, 70).scroll_into_view_if_needed()
    place = entry(tab, 70).bounding_box()["y"]
    assert "Episode 70\n" in tab.click('.entry[data-key="70"]')
    expect(tab.find(".pane h1")).to_be_in_viewport()
    tab.find(".pane .scroll").evaluate("element => element.scrollTo(0, 300)")
    tab.page.reload()
    assert "Episode 70\n" in tab.wait_until_drawn()
    if width > 900:
        assert_in_place()
    tab.click("#views >> text=Tools")
    tab.page.go_back()
    tab.wait_until_drawn()
    tab.page.go_back()
    assert_in_place()


def test_j_and_k_go_through_the_whole_list_and_drop_no_press(tab, address):
    tab.open(address, "episodes")
    tab.page.evaluate(
        """keys => [...keys].forEach(key =>
            document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true })))""",
        "j" * 120 + "kk",
    )
    expect(tab.find(".pane h1")).to_have_text("Episode 81")
    expect(tab.find(SELECTED)).to_be_in_viewport()
    for key in "jjjk":
        tab.page.keyboard.press(key)
    expect(tab.find(".pane h1")).to_have_text("Episode 79")
    assert tab.find(SELECTED).get_attribute("data-key") == "79"


def test_what_is_typed_in_a_filter_stays(tab, address):
    tab.open(address, "episodes")
    box = tab.find('[name="text"]')
    box.press_sequentially("door")
    box.press("Enter")
    tab.wait_until_drawn()
    tab.page.keyboard.type(" stays")
    assert box.input_value() == "door stays"
    assert "Episode 197\n" in tab.click('.entry[data-key="197"]', delay=200)
    assert box.input_value() == tab.find(".pane mark").first.inner_text() == "door stays"

    tab.find('[name="least"]').press_sequentially("0.5")
    tab.page.keyboard.press("Tab")
    tab.page.keyboard.type("1")
    tab.wait_until_drawn()
    tab.page.keyboard.type("2")
    assert tab.find('[name="most"]').input_value() == "12"
    tab.click("a.clear")
    assert [field.input_value() for field in tab.find("#controls input").all()] == [""] * 5

    run = urlsplit(tab.page.url).fragment.partition("?")[2]
    tab.expected_errors.append(f"{address}api/episodes?first=-1&{run}")
    assert tab.enter("first", "-1") == "A step must be a whole number, 0 or more, not “-1”."


def test_a_page_goes_on_through_a_selection_and_a_restart_with_the_runs_in_another_order(tmp_path, tab):
    def selected():
        return tab.page.evaluate("getSelection().toString()")

    first = StoredRun(tmp_path / "first")
    second = StoredRun(tmp_path / "second")
    first.step(first.group(1.0, text="Mine."))
    second.step(second.group(1.0, text="Another's."))
    first.journal.event("check", "Worth copying.")
    with dashboard_in_thread(first.path, second.path) as address:
        tab.open(address, "overview")
        tab.find("td >> text=Worth copying.").select_text()
        first.journal.event("check", "Newer.")
        expect(tab.find(".events")).to_contain_text("Newer.")
        assert selected() == "Worth copying."
        assert "Mine." in tab.click("#views >> text=Episodes")
        bookmark = tab.page.url
        tab.click("#views >> text=Tools")
    tab.page.go_back()
    expect(tab.find("#view")).to_contain_text("doesn't answer")
    expect(tab.find("#connection")).to_contain_text("doesn't answer")
    tab.find("#connection .notice").select_text()
    port = urlsplit(address).port
    with dashboard_in_thread(second.path, first.path, port=port):
        expect(tab.find(".pane")).to_contain_text("Mine.")
        expect(tab.find("#connection")).to_be_empty()
        tab.page.reload()
        assert "Mine." in tab.wait_until_drawn() and tab.page.url == bookmark
    with dashboard_in_thread(second.path, port=port):
        tab.page.reload()
        assert f"the run {first.id}, which this dashboard wasn't started with" in tab.wait_until_drawn()
    first.end()
    second.end()
