"""What is stored, for whom, and for how long."""

import time
from email.utils import formatdate

import pytest
from http_site import PUBLIC, URL, Site, call, scope_of
from hypothesis import given
from hypothesis import strategies as st
from starlette.responses import Response, StreamingResponse

import tiered
from tiered import testing
from tiered.contrib.asgi import HttpCache

pytestmark = pytest.mark.anyio

LONG_AGO = "Sun, 06 Nov 1994 08:49:37 GMT"


def control(value, **more):
    return {"cache-control": value, **more}


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"last-modified": LONG_AGO, "etag": '"a"'},
        {"expires": "Thu, 18 Aug 2050 02:01:18 AEST"},
        {"expires": "Thu, 18 Aug 2050 02:01:18 +0000"},
        {"expires": "Thu, 18 Aug 50 02:01:18 GMT"},
        {"expires": "Thu, 31 Feb 2050 02:01:18 GMT"},
        {"expires": "Thu, 18 Aug 2050 02:01:18 GMT, " + LONG_AGO},
        control("public"),
        control("max-age=0"),
        control("max-age=-5"),
        control("max-age=soon"),
        control("max-age=60, max-age=5"),
        control("max-age=60, s-maxage=0"),
        control("max-age=60, PRIVATE"),
        control("max-age=60; private"),
        control('public, max-age=60, private="x-user"'),
        control('max-age=60, note="open, private'),
        control('note="a, max-age=60"'),
        control("max-age=60, no-store"),
        control("max-age=60, no-cache"),
        control("max-age=60", age="60"),
        control("max-age=60", date=LONG_AGO),
        control("max-age=60", vary="accept, *"),
        PUBLIC | {"set-cookie": "id=1"},
        {"expires": "0"},
        {"expires": LONG_AGO},
        {"expires": "Sun, 06 Nov 99999999999999999999 08:49:37 GMT"},
    ],
    ids=str,
)
async def test_what_the_response_does_not_allow_is_not_stored(site, headers):
    site.headers = headers
    assert [await site.text() for _ in range(3)] == ["1", "2", "3"]
    assert site.pages.stats().local_entries == 0


async def test_a_second_cache_control_line_counts(site):
    async def view(request, number):
        response = Response(str(number), headers=PUBLIC)
        response.raw_headers.append((b"Cache-Control", b"private"))
        return response

    site.view = view
    assert [await site.text(), await site.text()] == ["1", "2"]


@pytest.mark.parametrize(
    ("status", "renders"), [(301, 1), (303, 1), (404, 1), (206, 2), (304, 2), (403, 2), (429, 2)]
)
async def test_only_some_statuses_are_stored(site, status, renders):
    site.status = status
    assert [(await site.get()).status_code for _ in range(2)] == [status] * 2
    assert site.renders == renders


@pytest.mark.parametrize("status", [400, 500])
async def test_an_error_is_stored_briefly_and_for_equal_requests_only(site, node, status):
    site.status = status
    assert [await site.text(accept=each) for each in ("bad", "bad", "good")] == ["1", "1", "2"]
    node.advance(11)
    assert await site.text(accept="bad") == "3"


@pytest.mark.parametrize(("status", "renders"), [(200, 1), (299, 2)])
async def test_must_understand_replaces_no_store(site, status, renders):
    site.status, site.headers = status, control("max-age=60, no-store, must-understand")
    assert [await site.text(), await site.text()] == ["1", str(renders)]


@pytest.mark.parametrize(
    ("headers", "lifetime"),
    [
        (control("max-age=60"), 60),
        (control('Max-Age="60", note="no-store"'), 60),
        (control("max-age=5, s-maxage=60"), 60),
        (control("max-age=60", expires=LONG_AGO), 60),
        (control("max-age=100", age="40, 3"), 60),
        (control("max-age=" + "9" * 5000), 300),
        ({"expires": "Thursday, 18-Aug-50 02:01:18 GMT"}, 300),
        ({"expires": "Thu Aug  8 02:01:18 2050"}, 300),
        (
            lambda: (
                control("public") | {"last-modified": formatdate(time.time() - 600, usegmt=True)}
            ),
            60,
        ),
        (lambda: {"expires": formatdate(time.time() + 60, usegmt=True)}, 60),
        (lambda: control("max-age=100", date=formatdate(time.time() - 40, usegmt=True)), 60),
    ],
)
async def test_a_page_lasts_as_it_says_and_for_the_ttl_at_most(site, node, headers, lifetime):
    site.headers = headers() if callable(headers) else headers
    await site.get()
    node.advance(lifetime - 10)
    assert await site.text() == "1"
    node.advance(11)
    assert await site.text() == "2"


async def test_a_hit_has_the_stored_headers_and_its_age(site, node):
    site.headers = PUBLIC | {"age": "5", "x-kept": "a", "connection": "X-Hop", "x-hop": "b"}
    await site.get()
    node.advance(20)
    hit = await site.get()
    assert 25 <= int(hit.headers["age"]) < 35
    assert set(hit.headers) == {"cache-control", "content-length", "x-kept", "etag", "age"}


@pytest.mark.parametrize(
    "headers",
    [
        {"authorization": "Bearer a"},
        {"range": "bytes=0-0", "if_range": '"a"'},
        {"if_match": '"a"'},
        {"if_unmodified_since": LONG_AGO},
        {"cache_control": "no-store"},
        {"cache_control": "no-cache"},
        {"pragma": "no-cache"},
        {"content": b"a body"},
    ],
    ids=str,
)
async def test_some_requests_neither_fill_nor_read(site, headers):
    texts = [await site.text(**each) for each in (headers, {}, headers, {})]
    assert texts == ["1", "2", "3", "2"]


async def test_an_unannounced_request_body_is_not_stored(site):
    async def echo(request, number):
        return Response(await request.body(), headers=PUBLIC)

    site.view = echo
    await call(site.app, body=b"mine")
    assert await site.text() == ""


async def test_what_was_rendered_for_a_client_that_had_left_is_not_stored(site):
    async def view(request, number):
        return Response("half" if await request.is_disconnected() else "whole", headers=PUBLIC)

    async def receive():
        return {"type": "http.disconnect"}

    async def send(message):
        pass

    site.view = view
    await site.app(scope_of(), receive, send)
    assert [await site.text(), await site.text(), site.renders] == ["whole", "whole", 2]


async def test_a_page_ages_while_its_body_is_sent(site, node):
    async def view(request, number):
        def chunks():
            node.advance(40)
            yield str(number)

        return StreamingResponse(chunks(), headers=PUBLIC | {"content-length": "1"})

    site.view = view
    await site.get()
    assert int((await site.get()).headers["age"]) >= 40


async def test_a_client_can_ask_for_a_younger_page_or_only_a_stored_one(site, node):
    assert (await site.get(cache_control="only-if-cached")).status_code == 504
    await site.get()
    node.advance(30)
    wishes = ["only-if-cached", "max-age=50", "min-fresh=10", "max-age=20", "min-fresh=40"]
    assert [await site.text(cache_control=each) for each in wishes] == ["1", "1", "1", "2", "3"]


@pytest.mark.parametrize("name", ["cookie", "x_api_key", "x_token", "x_forwarded_user"])
async def test_a_bare_max_age_is_not_for_requests_with_credentials(site, name):
    site.headers = control("max-age=60")
    callers = {name: "a"}, {}, {name: "b"}, {"sec_fetch_user": "?1"}
    assert [await site.text(**each) for each in callers] == ["1", "2", "3", "2"]


async def test_vary_must_name_each_of_them(site):
    site.headers = control("max-age=60", vary="Cookie")
    assert [await site.text(cookie="a", x_api_key=each) for each in "ab"] == ["1", "2"]


@pytest.mark.parametrize(
    ("headers", "texts"),
    [
        (PUBLIC, "111"),
        (control("s-maxage=60"), "111"),
        (control("max-age=60", vary="Cookie"), "121"),
    ],
)
async def test_a_response_can_say_that_it_is(site, headers, texts):
    site.headers = headers
    assert [await site.text(cookie=f"id={id}") for id in "aba"] == list(texts)


async def test_urls_are_kept_apart(site):
    urls = [URL, URL + "/", URL + "?a=1", URL + "?a=2", URL + "%3Fa=1", URL + "/a%2Fb"]
    urls += [URL + "/a/b", "https://shop.test/page", "http://shop.test:81/page"]
    urls += ["http://other.test/page", *(f"{URL}?{'q' * 9000}{end}" for end in "ab")]
    for _ in range(2):
        assert [int(await site.text(url)) for url in urls] == list(range(1, len(urls) + 1))


@pytest.mark.parametrize(
    "scope",
    [
        scope_of("/b") | {"headers": [(b"host", b"shop.test/a")]},
        scope_of("/a/b", root_path="/a"),
        scope_of("/rewritten", raw_path=b"/a/b"),
        scope_of("/a/b", [(b"x-forwarded-host", b"other.test")]),
        scope_of("/a/b", [(b"x-forwarded-proto", b"https")]),
        scope_of("/a/b", [(b"forwarded", b"for=a;host=other.test")]),
        scope_of("/a/b", [(b"origin", b"http://other.test")]),
    ],
)
async def test_so_are_requests_that_only_spell_the_same_url(site, scope):
    bodies = [
        (await call(site.app, dict(each)))[1]["body"] for each in [scope, scope_of("/a/b")] * 2
    ]
    assert bodies == [b"1", b"2", b"1", b"2"]


async def test_without_a_host_header_the_servers_address_counts(site):
    scopes = [scope_of(server=(name, 80)) | {"headers": []} for name in "aba"]
    assert [(await call(site.app, scope))[1]["body"] for scope in scopes] == [b"1", b"2", b"1"]


async def test_vary_gives_each_its_own_page_and_the_url_ends_them_all(site):
    site.headers = PUBLIC | {"vary": "X-Language, X-Theme"}
    callers = [{"x_language": "en"}, {"x_language": "de"}, {"x_theme": "de"}, {"x_theme": ""}, {}]
    for _ in range(2):
        assert [await site.text(**each) for each in callers] == list("12345")
    site.pages.invalidate(URL)
    assert [await site.text(**each) for each in callers] == ["6", "7", "8", "9", "10"]


async def test_a_pattern_ends_a_url_with_every_query(site):
    site.headers = PUBLIC | {"vary": "x-language"}
    requests = [(URL + "?a=1", "en"), (URL + "?a=1", "de"), ("/other", "en")]
    assert [await site.text(url, x_language=each) for url, each in requests] == list("123")
    site.pages.delete_pattern(URL + "*")
    assert [await site.text(url, x_language=each) for url, each in requests] == list("453")


async def test_letter_case_and_spaces_in_a_language_make_no_variant(site):
    site.headers = PUBLIC | {"vary": "accept-language"}
    assert [await site.text(accept_language=x) for x in ("en, de", "EN,de", "de,en")] == list("112")


async def test_a_variant_may_vary_by_more_than_the_first_page(site):
    async def view(request, number):
        vary = "x-language" if request.headers["x-language"] == "en" else "x-language, x-theme"
        return Response(str(number), headers=PUBLIC | {"vary": vary})

    site.view = view
    callers = [("en", "a"), ("en", "b"), ("de", "a"), ("de", "b")] * 2
    assert [await site.text(x_language=a, x_theme=b) for a, b in callers] == list("11231123")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"if_none_match": '"a,b"'}, 304),
        ({"if_none_match": '"c", W/"a,b"'}, 304),
        ({"if_none_match": "*"}, 304),
        ({"if_none_match": '"a"'}, 200),
        ({"if_none_match": '"c"', "if_modified_since": LONG_AGO}, 200),
        ({"if_modified_since": LONG_AGO}, 304),
        ({"if_modified_since": "Sunday, 06-Nov-94 08:49:37 GMT"}, 304),
        ({"if_modified_since": "Sun Nov  6 08:49:36 1994"}, 200),
        ({"if_modified_since": "yesterday"}, 200),
    ],
    ids=str,
)
async def test_conditional_requests(site, headers, status):
    site.headers = PUBLIC | {"etag": '"a,b"', "last-modified": LONG_AGO}
    site.headers |= {"access-control-allow-origin": "*"}
    await site.get()
    hit = await site.get(**headers)
    assert (hit.status_code, hit.text, site.renders) == (status, "1" if status == 200 else "", 1)
    assert (hit.headers["etag"], hit.headers["access-control-allow-origin"]) == ('"a,b"', "*")
    assert ("content-length" in hit.headers) == (status == 200)


async def test_a_page_without_an_etag_gets_one_from_its_body(site):
    tag = (await site.get()).headers["etag"]
    assert (await site.get(if_none_match=tag)).status_code == 304
    site.pages.clear()
    site.renders = 0
    again = await site.get(if_none_match=tag)  # The same body, rendered anew.
    assert (again.status_code, again.content, await site.text()) == (304, b"", "1")
    site.pages.clear()
    assert [await site.text(if_none_match=tag) for _ in range(2)] == ["2", "2"]


async def test_so_does_one_that_is_sent_in_parts(site):
    async def view(request, number):
        return StreamingResponse(iter(["a", "b"]), headers=PUBLIC | {"content-length": "2"})

    site.view = view
    tag = (await site.get()).headers["etag"]
    assert ((await site.get(if_none_match=tag)).status_code, site.renders) == (304, 1)


@pytest.mark.parametrize(
    ("asked", "part", "content_range"),
    [
        ("bytes=0-1", "01", "bytes 0-1/10"),
        ("bytes=7-", "789", "bytes 7-9/10"),
        ("bytes=8-99", "89", "bytes 8-9/10"),
        ("bytes=-2", "89", "bytes 8-9/10"),
        ("bytes=-99", "0123456789", "bytes 0-9/10"),
        *[
            (each, "whole", None)
            for each in ("bytes=10-", "bytes=3-2", "bytes=-0", "bytes=0-1,3-4")
        ],
    ],
)
async def test_a_stored_page_answers_one_range(site, asked, part, content_range):
    async def view(request, number):
        return Response("0123456789" if number == 2 else "whole", headers=PUBLIC)

    site.view = view
    assert [await site.text(range=asked), await site.text()] == ["whole", "0123456789"]
    got = await site.get(range=asked)
    assert (got.text, got.headers.get("content-range")) == (part, content_range)
    assert got.headers["content-length"] == str(len(part))


async def test_it_says_once_why_it_stores_nothing(site, caplog):
    caplog.set_level("INFO", "tiered")
    for site.headers in {}, {}, PUBLIC, PUBLIC:
        await site.get(f"/{len(site.headers)}?password=hunter2")
    await site.get("/a%1Bb", authorization="Bearer a")
    assert [(each.levelname, each.message[:53]) for each in caplog.records] == [
        ("WARNING", "HttpCache: /0 was not stored: it has no s-maxage, max"),
        ("INFO", "HttpCache: /a\\x1bb was not stored: the request has au"),
    ]


async def test_only_a_200_becomes_a_304(site):
    site.status = 404
    assert [(await site.get(if_none_match="*")).status_code for _ in range(2)] == [404, 404]


async def test_head_is_answered_from_a_get_and_never_stored(site):
    await site.request("HEAD")
    assert await site.text() == "2"
    start, body = await call(site.app, scope_of(method="HEAD"))
    assert ((b"content-length", b"1") in start["headers"], body["body"]) == (True, b"")
    assert site.renders == 2


@pytest.mark.parametrize(
    ("method", "status", "then"),
    [(method, 200, "3") for method in ("POST", "PUT", "PATCH", "DELETE", "PURGE")]
    + [("POST", 303, "3"), ("POST", 403, "1"), ("OPTIONS", 200, "1")],
)
async def test_unsafe_methods_invalidate_if_they_succeed(site, method, status, then):
    await site.get()
    site.status = status
    assert (await site.request(method)).text == "2"
    assert await site.text() == then


@pytest.mark.parametrize(
    ("headers", "then"),
    [
        ({"location": "../page#top"}, "4"),
        ({"content-location": "HTTP://Shop.test:80/page"}, "4"),
        ({"location": "http://other.test/page"}, "1"),
        ({"location": "http://[broken"}, "1"),
    ],
)
async def test_and_so_do_their_locations_on_the_same_origin(site, headers, then):
    await site.get()
    await site.get("http://other.test/page")
    site.headers = headers
    await site.request("POST", "/forms/edit")
    assert [await site.text(), await site.text("http://other.test/page")] == [then, "2"]


async def test_and_one_that_ends_with_no_response(site):
    async def view(request, number):
        raise ValueError("after the commit")

    site.app = HttpCache(site.bare.router, namespace=site.pages)  # As `add_middleware` has it.
    await site.get()
    site.view = view
    with pytest.raises(ValueError):
        await site.request("PUT")
    site.view = None
    assert await site.text() == "3"


@pytest.mark.parametrize("path", ["/page", "/api/page"])
async def test_a_url_has_its_root_path_whether_or_not_a_proxy_strips_it(site, path):
    async def body():
        return (await call(site.app, scope_of(path, root_path="/api")))[1]["body"]

    assert [await body(), await body()] == [b"1", b"1"]
    site.pages.invalidate("http://shop.test/api/page")
    assert await body() == b"2"


async def test_an_outage_serves_stored_pages_but_no_expired_one(cache, node):
    site = Site(cache.namespace("n", outage_refresh_rate=0))
    await site.get()
    with testing.outage(cache):
        node.advance(30)
        assert await site.text() == "1"
        node.advance(31)
        assert [await site.text(), await site.text()] == ["2", "2"]


@pytest.mark.parametrize(
    "settings",
    [{"refresh_ahead": 0.5}, {"rebuild": "background"}, {"codec": "json"}, {"follow_reads": False}],
)
async def test_settings_that_cannot_work_are_refused(cache, settings):
    with pytest.raises(tiered.ConfigError, match=f"{next(iter(settings))} of namespace 'n'"):
        Site(cache.namespace("n", **settings))


async def test_bad_arguments_are_refused(cache, pages):
    with pytest.raises(tiered.ConfigError, match="not a Cache"):
        HttpCache(None, namespace=cache)
    with pytest.raises(tiered.ConfigError, match="max_body"):
        HttpCache(None, namespace=pages, max_body="large")


@pytest.mark.parametrize(
    ("settings", "renders"),
    [
        ({"tiers": "local"}, 1),
        ({"tiers": "redis"}, 1),
        ({"ttl": None, "codec": tiered.SignedPickle("s" * 32)}, 1),
        ({"vary_by": lambda: "tenant"}, 1),
        ({"enabled": False}, 2),
    ],
)
async def test_other_settings_apply(cache, settings, renders):
    site = Site(cache.namespace("n", **settings))
    assert [await site.text(), await site.text()] == ["1", str(renders)]


_PIECES = [b"Sun,", b"06", b"Nov", b"1994", b"08:49", b":", b".", b"-", b"+", b"GMT", b" ", b","]
_PIECES += [b"max-age", b"=", b'"', b"\\", b"W/", b"\xb2", b"\xff", b"//[", b"9" * 5000]
_NAMES = [b"cache-control", b"date", b"expires", b"age", b"vary", b"etag", b"last-modified"]
_NAMES += [b"if-none-match", b"if-modified-since", b"host", b"forwarded", b"location", b"range"]
_HEADERS = st.lists(
    st.tuples(st.sampled_from(_NAMES), st.lists(st.sampled_from(_PIECES)).map(b"".join))
)


@given(asked=_HEADERS, answered=_HEADERS)
async def test_no_header_breaks_a_request(asked, answered):
    async def app(scope, receive, send):
        headers = [(b"cache-control", b"s-maxage=60"), *answered]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": b"tea"})

    async with tiered.Cache("memory://") as cache:
        cached = HttpCache(app, namespace=cache.namespace("pages"))
        for method in "GET", "GET", "PUT":
            start, body = await call(cached, scope_of(headers=asked, method=method))
            assert (start["status"], body["body"]) in [(200, b"tea"), (304, b"")]
