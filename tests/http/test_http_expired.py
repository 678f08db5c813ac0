"""An expired copy: revalidated, or served stale where its page allows that."""

import anyio
import pytest
from http_site import URL, Site, call, on_both_loops, until
from starlette.middleware.sessions import SessionMiddleware
from starlette.responses import Response

from tiered.contrib.asgi import HttpCache

pytestmark = pytest.mark.anyio

LONG_AGO = "Sun, 06 Nov 1994 08:49:37 GMT"
WHILE_REVALIDATING = {"cache-control": "s-maxage=10, stale-while-revalidate=50"}
IF_ERROR = {"cache-control": "s-maxage=10, stale-if-error=50"}


def validating(site, validators, control="max-age=10", body=lambda: "tea"):
    """Returns the statuses that the application gives."""
    statuses = []

    async def view(request, number):
        headers = {"cache-control": control, "x-render": str(number)}
        asked = request.headers.get("if-none-match", request.headers.get("if-modified-since"))
        statuses.append(304 if asked in validators.values() else 200)
        if statuses[-1] == 304:
            return Response(None, 304, headers)
        return Response(body(), headers=headers | validators | {"x-kept": "a"})

    site.view = view
    return statuses


@pytest.mark.parametrize("validators", [{"etag": '"a"'}, {"last-modified": LONG_AGO}], ids=str)
async def test_a_304_renews_the_page_and_updates_its_headers(site, node, validators):
    statuses = validating(site, validators)
    tag = (await site.get()).headers["etag"]
    for render in "2", "3":
        node.advance(11)
        for got in await site.get(if_none_match='"other"'), await site.get():
            assert (got.status_code, got.text, got.headers["etag"]) == (200, "tea", tag)
            assert (got.headers["x-render"], got.headers["x-kept"]) == (render, "a")
    node.advance(11)
    assert (await site.get(if_none_match=tag)).status_code == 304
    assert statuses == [200, 304, 304, 304]


async def test_a_renewed_page_still_goes_with_what_its_first_render_read(site, cache, node):
    prices = cache.namespace("prices")
    prices.set(1, "10", ttl=None)
    statuses = validating(site, {"etag": '"a"'}, body=lambda: prices.get(1))
    await site.get()
    node.advance(11)
    assert await site.text() == "10"
    prices.set(1, "9")
    assert (await site.text(), statuses) == ("9", [200, 304, 200])


async def test_no_cache_is_revalidated_at_each_request(site):
    validators = {"etag": '"a"'}
    statuses = validating(site, validators, "no-cache", lambda: validators["etag"])
    assert [await site.text() for _ in range(3)] == ['"a"'] * 3
    validators["etag"] = '"b"'
    assert await site.text() == '"b"'
    assert (await site.get(if_none_match='"b"')).status_code == 304
    assert statuses == [200, 304, 304, 200, 304]


@on_both_loops
async def test_while_one_request_renders_again_all_get_the_stale_page_at_once(site, node):
    gate, sent = anyio.Event(), []

    async def view(request, number):
        if number == 2:
            await gate.wait()
        assert not await request.is_disconnected()
        return Response(str(number), headers=WHILE_REVALIDATING)

    site.view = view
    await call(site.app)
    node.advance(20)
    async with anyio.create_task_group() as group:
        group.start_soon(call, site.app, None, sent)
        await until(lambda: site.renders == 2)
        assert sent[1]["body"] == (await call(site.app))[1]["body"] == b"1"
        gate.set()
    assert (len(sent), (await call(site.app))[1]["body"], site.renders) == (2, b"2", 2)


async def test_each_variant_has_its_own_stale_page(site, node):
    site.headers = WHILE_REVALIDATING | {"vary": "x-language"}
    assert [await site.text(x_language=each) for each in "ab"] == ["1", "2"]
    node.advance(20)
    assert [await site.text(x_language=each) for each in "bbaac"] == list("23145")


async def test_a_newer_page_of_another_node_goes_before_a_stale_one(pair, node):
    here, there = map(Site, pair())
    here.headers = there.headers = WHILE_REVALIDATING
    there.renders = 100
    await here.get()
    node.advance(20)
    assert [await there.text(), await here.text(), here.renders] == ["101", "101", 1]


async def test_a_session_that_the_new_render_reads_keeps_it_apart(site, node):
    async def view(request, number):
        if request.method == "POST":
            request.session["name"] = "ann"
        name = "all" if number == 1 else request.session.get("name", "nobody")
        return Response(name, headers=WHILE_REVALIDATING)

    site.view, site.app = view, SessionMiddleware(site.app, "secret")
    await site.get()
    cookie = (await site.request("POST", "/login")).headers["set-cookie"].partition(";")[0]
    node.advance(20)
    assert [await site.text(cookie=cookie), await site.text()] == ["all", "nobody"]


def failing(site, headers, how):
    async def view(request, number):
        if number == 1:
            return Response("good", headers=headers)
        if how == 503:
            return Response("bad", 503)
        raise ValueError("the database is down")

    site.view = view
    if how == "raises":  # Otherwise Starlette sends a 500 first.
        site.app = HttpCache(site.bare.router, namespace=site.pages)


@pytest.mark.parametrize("headers", [IF_ERROR, WHILE_REVALIDATING], ids=["error", "revalidating"])
@pytest.mark.parametrize("how", [503, "raises", "sends 500 and raises"])
async def test_a_stale_page_outlasts_errors_within_its_window(site, node, caplog, headers, how):
    failing(site, headers, how)
    await site.get()
    node.advance(55)
    assert [await site.text(), await site.text(), site.renders] == ["good", "good", 3]
    assert ("the database is down" in caplog.text) == (how != 503)
    node.advance(6)
    failing(site, headers, 503)
    assert await site.text() == "bad"


@on_both_loops
async def test_those_who_waited_for_a_failing_render_get_the_stale_page_too(site, node):
    site.headers = IF_ERROR
    await site.get()
    node.advance(20)
    site.renders, site.status, site.headers = 0, 503, {}
    assert ({each.status_code for each in await site.stampede([{}] * 9)}, site.renders) == (
        {200},
        1,
    )


@pytest.mark.parametrize("headers", [IF_ERROR, WHILE_REVALIDATING], ids=["error", "revalidating"])
@pytest.mark.parametrize("end", ["invalidate", "input", "must-revalidate", "reload", "stale_ttl"])
async def test_what_forbids_a_stale_page(cache, node, headers, end):
    site = Site(cache.namespace("n", stale_ttl=5 if end == "stale_ttl" else 100))
    prices = cache.namespace("prices")
    if end == "must-revalidate":
        headers = {"cache-control": f"{headers['cache-control']}, {end}"}

    async def view(request, number):
        await prices.aget(1)
        return Response("good", headers=headers) if number == 1 else Response("bad", 503)

    site.view = view
    await site.get()
    node.advance(20)
    if end == "invalidate":
        site.pages.invalidate(URL)
    elif end == "input":
        prices.invalidate(1)
    assert await site.text(cache_control="max-age=0" if end == "reload" else "") == "bad"
