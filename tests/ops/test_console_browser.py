"""The console on its own port, in a real browser at a desktop's width and at a phone's."""

import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import probe
import pytest
from playwright.sync_api import expect

MARKUP = "<img src=x onerror=document.title='ran'>"
LONG = "a_very_long_name." * 7
# The cells whose text is cut off by the window or by their table's edge.
OUT_OF_VIEW = """() => [...document.querySelectorAll("td, tbody th")].filter((cell) =>
    cell.getBoundingClientRect().right > cell.closest(".scroll").getBoundingClientRect().right + 1
).length + Math.max(document.documentElement.scrollWidth - innerWidth, 0)"""
QUICK_COMMAND = f"""
import sys
sys.path.append({str(Path(probe.__file__).parent)!r})
import probe, pytest
from tiered._tools.cli.main import main
probe.tune(pytest.MonkeyPatch(), report_interval=0.1)
main()
"""
QUICK_PAGE = "const wait = setTimeout; window.setTimeout = (call, ms) => wait(call, ms / 5)"

expect.set_options(timeout=30_000)
one_width = pytest.mark.parametrize("page", [1280], indirect=True)


@pytest.fixture(autouse=True)
def _quick_refreshes(page, monkeypatch):
    probe.tune(monkeypatch, report_interval=0.1)
    page.add_init_script(QUICK_PAGE)


@contextmanager
def console(*arguments):
    """Yields its link and its process."""
    words = [sys.executable, "-c", QUICK_COMMAND, "console", *map(str, arguments)]
    with subprocess.Popen(
        words, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        try:
            yield process.stdout.readline().strip(), process
        finally:
            process.send_signal(signal.SIGTERM)


def press(page, role, name):
    """By keyboard alone, on a page that has all its figures in view."""
    target = page.get_by_role(role, name=name, exact=True).first
    expect(target).to_be_visible()
    page.wait_for_load_state()  # Or it may be measured before it has its style sheet.
    assert page.evaluate(OUT_OF_VIEW) == 0
    assert target.evaluate("each => each.tabIndex") == 0  # So Tab reaches it.
    target.press("Enter")


def test_someone_on_call_with_a_keyboard(make_node, proxy, page):
    cache = make_node(node_name=MARKUP + LONG[:60])
    prices = cache.namespace(LONG)
    prices.set_many({MARKUP: MARKUP + "value", LONG: 1}, tags=[MARKUP])
    with console("--url", proxy.url, "--prefix", "shop", "--allow-writes") as (link, process):
        page.goto(link)
        expect(page.get_by_role("rowheader", name=MARKUP)).to_be_visible()
        page.get_by_role("link", name=LONG).focus()
        cache.namespace("users").get_many(range(9))
        expect(page.get_by_role("link", name="users")).to_be_visible()
        expect(page.get_by_role("link", name=LONG)).to_be_focused()

        press(page, "link", LONG)
        press(page, "link", "Keys")
        press(page, "link", MARKUP)
        expect(page.get_by_text("agrees with Redis")).to_be_visible()
        press(page, "link", "Show the value")
        expect(page.locator("pre")).to_have_text(repr(MARKUP + "value"))
        assert page.locator("img").count() == 0
        came_from = page.url
        press(page, "button", "Invalidate…")
        expect(page.get_by_text("is held in Redis and on")).to_be_visible()
        assert prices.get(MARKUP)
        press(page, "button", "Confirm")
        expect(page.get_by_text("Done.")).to_be_visible()
        expect(page.get_by_text("the next read goes to the loader")).to_be_visible()
        assert (page.url, cache.catch_up(), prices.get(MARKUP)) == (came_from, True, None)
        assert any("127.0.0.1: done: Invalidated" in line for line in process.stderr)

        press(page, "link", "Log")
        page.get_by_label("Node").fill("half typed")
        prices.invalidate("later")
        expect(page.get_by_role("link", name="later")).to_be_visible()
        expect(page.get_by_label("Node")).to_have_value("half typed")
        assert page.evaluate(OUT_OF_VIEW) == 0
        proxy.refuse()
        expect(page.get_by_text("Redis is unreachable")).to_be_visible()
        proxy.heal()
        expect(page.get_by_role("link", name="later")).to_be_visible()
    expect(page.get_by_text("The console does not answer")).to_be_visible()


@one_width
def test_the_token_stays_on_its_port_and_a_wikis_link_opens(make_node, server, page):
    (prices := make_node().namespace("prices")).set(7, 1200)
    prices.get_many(range(100, 220), lambda keys: {})
    port, heard = server.reserve_port(), []

    class Wiki(BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(f"{self.path} {self.headers}")
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f'<html><a href="{home}key?namespace=prices&key=7">7</a>'.encode())

    fleet = ("--url", server.url, "--prefix", "shop", "--port", port)
    with console(*fleet) as (link, _), ThreadingHTTPServer(("127.0.0.1", 0), Wiki) as wiki:
        threading.Thread(target=wiki.serve_forever, args=(0.01,), daemon=True).start()
        home, _, token = link.partition("?token=")
        for address in home, f"{home}?token=wrong", f"{home}?token=é":
            refused = httpx.get(address, trust_env=False)
            assert (refused.status_code, "shop" in refused.text) == (403, False)
        assert httpx.get(link, headers={"Host": "shop.example"}, trust_env=False).status_code == 400
        page.goto(link)
        assert page.url == home
        page.goto(f"{home}?token=wrong")  # Does not replace the right one.
        for host in "127.0.0.1", "localhost":
            page.goto(f"http://{host}:{wiki.server_port}/")
            page.get_by_role("link").click()
            expect(page.get_by_text("agrees with Redis")).to_be_visible()
        wiki.shutdown()
        assert heard and token not in "".join(heard) and page.context.cookies() == []
        expect(page.get_by_text("start it with --allow-writes")).to_be_visible()
        page.goto(f"{home}keys?namespace=prices&state=absent")
        expect(page.get_by_text("120 absent in all")).to_be_visible()
        page.get_by_role("link", name="Fleet").click()
        expect(page.get_by_role("heading", name="Fleet")).to_be_visible()
    with console(*fleet):
        expect(page.get_by_text("The console was restarted")).to_be_visible()


@one_width
def test_the_demo_is_live_and_says_when_it_is_not(page):
    page.set_viewport_size({"width": 640, "height": 740})  # Where a table scrolls sideways.
    with console("--demo") as (link, _):
        page.goto(link)
        expect(page.get_by_text("5m on web-3")).to_be_visible()
        table = page.get_by_role("region", name="Namespaces")
        swiped, before = table.element_handle(), table.inner_text()
        swiped.evaluate("each => each.scrollLeft = 30")
        expect(table).not_to_have_text(before, use_inner_text=True)
        assert swiped.evaluate("each => [each.isConnected, each.scrollLeft]") == [True, 30]

        page.get_by_role("heading", name="Fleet").select_text()
        expect(page.locator("#age")).to_contain_text("Paused while text is selected")
        page.get_by_role("button", name="Pause").click()
        expect(page.locator("#age")).to_contain_text("s old")
        page.get_by_role("link", name="products").click()
        expect(page.get_by_text("Ready on 3 of 3 nodes")).to_be_visible()
        expect(page.locator("path.local")).to_be_visible()
