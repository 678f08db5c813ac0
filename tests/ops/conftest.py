import json
import os
from contextlib import ExitStack
from typing import NamedTuple

import probe
import pytest
from chromium import find_chromium
from playwright.sync_api import sync_playwright

from tiered import Cache
from tiered._tools.cli.main import main
from tiered._tools.operator.operator import Operator


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    for name in list(os.environ):
        if name.startswith("TIERED_") and name != "TIERED_REDIS_SERVER":
            monkeypatch.delenv(name)


@pytest.fixture
def quick_reports(monkeypatch):
    probe.tune(monkeypatch, report_interval=0.01)


@pytest.fixture
def make_node(request):
    """Makes nodes with quick heartbeats, by default on `server` and already in touch with it."""
    stack = ExitStack()

    def make(url=None, *, started=True, **settings):
        if url is None:
            url = request.getfixturevalue("server").url
        defaults = {"prefix": "shop", "redis_timeout": 5, "coherence_window": 0.2, "recovery": 0}
        cache = stack.enter_context(Cache(url, **defaults | settings))
        assert not started or cache.catch_up()
        return cache

    with stack:
        yield make


@pytest.fixture
def operator(server):
    with Operator(server.url, "shop") as operator:
        yield operator


@pytest.fixture
def command(capsys):
    def run(*arguments):
        try:
            status = main([str(each) for each in arguments])
        except SystemExit as exit:
            status = exit.code
        return Ran(status, *capsys.readouterr())

    return run


@pytest.fixture
def tiered(command, server, quick_reports):
    """The command, pointed at the nodes of `make_node`."""
    return lambda *arguments: command("--url", server.url, "--prefix", "shop", *arguments)


@pytest.fixture(params=[1280, 360], ids=["desktop", "phone"])
def page(request):
    """A browser's tab. A script error or a breach of the content policy fails the test."""
    # Not for the session: Playwright leaves its event loop running on this thread.
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=find_chromium(), args=["--disable-gpu"]
        )
        page, errors = browser.new_page(viewport={"width": request.param, "height": 740}), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Policy" in message.text and errors.append(message.text))
        yield page
        browser.close()
    assert errors == []
