"""Starting `freewheel dashboard`, and driving its page in Chromium."""

import re
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import contextmanager

import httpx2
import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright

from freewheel.dashboard.run_reader import watch
from freewheel.dashboard.server import application

from support.runs import COMMAND
from support.waiting import eventually

CHROMIUM = shutil.which("chromium-headless-shell") or shutil.which("chromium")
TIMEOUT_MS = 120_000
expect.set_options(timeout=TIMEOUT_MS)


class Dashboard:
    """A running `freewheel dashboard`, and a client for its queries."""

    def __init__(self, first_line):
        self.first_line = first_line
        self.address = re.findall(r"http://\S+", first_line)[0]
        self.client = httpx2.Client(base_url=self.address, trust_env=False, timeout=TIMEOUT_MS / 1000)

    def query(self, name, status=200, **parameters):
        response = self.client.get(f"api/{name}", params=parameters)
        assert response.status_code == status, response.text
        return response.json()


@contextmanager
def dashboard(*runs):
    command = [*COMMAND, "dashboard", *map(str, runs), "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            served = Dashboard(process.stdout.readline())
            with served.client:
                yield served
            process.send_signal(signal.SIGTERM)
            assert process.communicate()[1] == ""
        finally:
            process.kill()


@contextmanager
def dashboard_in_thread(*runs, port=0):
    """Yields its address. It is much quicker to start than the command."""
    config = uvicorn.Config(application(watch(runs)), log_level="error", lifespan="off", ws="none")
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", port)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def chromium():
    if CHROMIUM is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield Tab(playwright.chromium.launch(executable_path=CHROMIUM).new_page())


class Tab:
    """`problems` gathers all that a page must not do: errors, dialogs and requests to elsewhere."""

    def __init__(self, page):
        self.page = page
        self.problems = []
        self.address = ""
        self.find = page.locator
        self.expected_errors = []
        """Addresses at which the server is meant to answer with an error, which a browser always logs."""
        page.set_default_timeout(TIMEOUT_MS)
        page.set_viewport_size({"width": 1280, "height": 900})
        page.on("console", self._check_message)
        page.on("pageerror", lambda error: self.problems.append(error.stack))
        page.on("dialog", self._dismiss_dialog)
        page.on("request", self._check_request)

    def open(self, address, view):
        self.address = address
        self.page.goto(f"{address}#/{view}")
        return self.wait_until_drawn()

    def wait_until_drawn(self):
        """Wait until the view that the address names is drawn, and return its text."""
        eventually(lambda: self.page.evaluate("document.body.dataset.shown === location.hash"))
        assert self.find("main img:not(.picture), main script").count() == 0
        return self.find("#view").inner_text()

    def click(self, selector, **options):
        self.find(selector).first.click(**options)
        return self.wait_until_drawn()

    def enter(self, name, value):
        control = self.find(f'[name="{name}"]')
        if control.evaluate("element => element.tagName") == "SELECT":
            control.select_option(value)
        else:
            control.fill(value)
            control.press("Enter")
        return self.wait_until_drawn()

    def listed_ids(self):
        return [
            int(key.removeprefix("e"))
            for key in self.find(".entry").evaluate_all(
                "elements => elements.map(element => element.dataset.key)"
            )
        ]

    def plot(self, title):
        return self.find(f'.chart[data-title="{title}"] .u-over')

    def point(self, element, across, down=0.5):
        """Move the mouse to a place given as shares of an element's size."""
        element.scroll_into_view_if_needed()
        box = element.bounding_box()
        self.page.mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"], steps=2)

    def press(self):
        self.page.mouse.down()
        self.page.mouse.up()
        return self.wait_until_drawn()

    def drag(self, element, start, end):
        self.point(element, start, 0.1)
        self.page.mouse.down()
        self.point(element, end, 0.1)
        self.page.mouse.up()
        return self.wait_until_drawn()

    def _check_message(self, message):
        is_server_gone = (
            "net::ERR_CONNECTION" in message.text
        )  # a page polls on after its test's server stops
        if message.location["url"] not in self.expected_errors and not is_server_gone:
            self.problems.append(message.text)

    def _dismiss_dialog(self, dialog):
        self.problems.append("a script ran")
        dialog.dismiss()

    def _check_request(self, request):
        if not request.url.startswith(("http://127.0.0.1:", self.address, "data:")):
            self.problems.append(f"it asked for {request.url}")
