"""Requests that meet one another's renders."""

import anyio
import probe
import pytest
from http_site import PUBLIC, URL, Site, call, on_both_loops, scope_of, until
from starlette.background import BackgroundTask
from starlette.responses import Response, StreamingResponse

from tiered import testing
from tiered.contrib.asgi import HttpCache

pytestmark = [pytest.mark.anyio, on_both_loops]


async def test_one_render_answers_all(site):
    assert {each.text for each in await site.stampede([{}] * 30)} == {"1"}


async def test_one_render_answers_the_fleet(pair):
    here, there = map(Site, pair())
    here.gate, texts = anyio.Event(), []

    async def ask(site):
        texts.append(await site.text())

    async with anyio.create_task_group() as group:
        group.start_soon(ask, here)
        await until(lambda: here.renders)
        group.start_soon(ask, there)
        await until(lambda: probe.waits_for_another_node(there.pages))
        here.gate.set()
    assert (texts, there.renders) == (["1", "1"], 0)


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"cache-control": "private, max-age=60"},
        PUBLIC | {"set-cookie": "id=1"},
        PUBLIC | {"vary": "x-user"},
        {"cache-control": "max-age=60"},
    ],
    ids=str,
)
async def test_nobody_gets_a_response_that_was_made_for_another(site, headers):
    async def view(request, number):
        return Response(request.headers["x-user"], headers=headers)

    site.view = view
    callers = [{"x_user": name, "cookie": f"id={name}"} for name in "abcdef"]
    assert [each.text for each in await site.stampede(callers)] == list("abcdef")


async def test_each_variant_is_rendered_once(site):
    site.headers = PUBLIC | {"vary": "x-language"}
    responses = await site.stampede([{"x_language": name} for name in "abc" * 5])
    assert [each.text for each in responses] == [each.text for each in responses[:3]] * 5
    assert site.renders == len({each.text for each in responses}) == 3


@pytest.mark.parametrize("status", [304, 503, None])
async def test_after_an_error_or_a_304_one_waiter_renders_for_the_rest(site, status):
    async def view(request, number):
        if number == 1 and status is None:
            raise ValueError("the first caller's")
        return Response(str(number), *((status, {}) if number == 1 else (200, PUBLIC)))

    site.view = view
    first, *others = await site.stampede([{}] * 10)
    assert first.status_code == status if status else isinstance(first, ValueError)
    assert {each.text for each in others} == {"2"}


async def test_waiters_do_not_queue_for_ever_behind_failing_renders(site):
    async def view(request, number):
        if number > 4:
            await until(lambda: site.renders == 10)
        await anyio.wait_all_tasks_blocked()
        raise ValueError(number)

    site.view, site.app = view, HttpCache(site.bare.router, namespace=site.pages)  # No 500 is sent.
    assert len({str(error) for error in await site.stampede([{}] * 10)}) == 10


async def test_a_render_is_waited_for_no_longer_than_max_load_time(cache):
    site = Site(cache.namespace("n", max_load_time=0.2))
    site.gate = anyio.Event()
    async with anyio.create_task_group() as group:
        group.start_soon(site.get)
        await until(lambda: site.renders)
        text = await site.text()
        site.gate.set()
    assert text == "2"


async def test_a_waiter_takes_over_from_a_cancelled_render(site):
    site.gate, sent = anyio.Event(), []
    with anyio.fail_after(10):
        async with anyio.create_task_group() as waiters, anyio.create_task_group() as leader:
            leader.start_soon(call, site.app)
            await until(lambda: site.renders)
            for _ in range(3):
                waiters.start_soon(call, site.app, None, sent)
            await site.waiters(3)
            leader.cancel_scope.cancel()
    assert [each["body"] for each in sent if "body" in each] == [b"2"] * 3


async def test_a_cancelled_waiter_disturbs_nobody(site):
    site.gate = anyio.Event()
    async with anyio.create_task_group() as leader:
        leader.start_soon(call, site.app)
        await until(lambda: site.renders)
        async with anyio.create_task_group() as waiter:
            waiter.start_soon(call, site.app)
            await site.waiters(1)
            waiter.cancel_scope.cancel()
        site.gate.set()
    assert await site.text() == "1"


@pytest.mark.parametrize("kind", ["background", "stream", "events", "large"])
async def test_nobody_waits_for_what_follows_the_verdict(site, kind):
    async def chunks():
        if kind == "stream":
            yield "first"
        await anyio.sleep_forever()

    async def view(request, number):
        if number > 1 or kind == "background":
            task = BackgroundTask(anyio.sleep_forever) if number == 1 else None
            return Response(str(number), headers=PUBLIC, background=task)
        media_type = "text/event-stream" if kind == "events" else None
        headers = PUBLIC | ({"content-length": "9999999"} if kind == "large" else {})
        return StreamingResponse(chunks(), headers=headers, media_type=media_type)

    site.view = view
    with anyio.fail_after(10):
        async with anyio.create_task_group() as group:
            group.start_soon(call, site.app)
            await until(lambda: site.renders)
            assert await site.text() == ("1" if kind == "background" else "2")
            group.cancel_scope.cancel()


async def test_an_unstorable_url_skips_the_cache_until_it_is_storable(site, cache):
    site.headers = {}
    await site.get()
    with probe.redis_forbidden(cache):
        assert await site.text() == "2"
    site.headers = PUBLIC
    assert [await site.text() for _ in range(3)] == ["3", "4", "4"]


async def test_a_render_that_a_write_overtook_is_not_stored(site):
    site.gate = anyio.Event()
    async with anyio.create_task_group() as group:
        group.start_soon(site.get)
        await until(lambda: site.renders)
        await site.request("PUT")
        site.gate.set()
    assert await site.text() == "3"


async def test_a_write_invalidates_before_its_response_and_after_its_last_work(site):
    seen = []

    async def commit_late():
        seen.append(await site.text())

    async def view(request, number):
        task = BackgroundTask(commit_late) if request.method == "PUT" else None
        return Response(str(number), headers=PUBLIC, background=task)

    site.view = view
    await site.get()
    await site.request("PUT")
    assert (seen, await site.text()) == (["3"], "4")


@pytest.mark.parametrize(("limit", "status"), [("max_loads", 503), ("outage_max_loads", 200)])
async def test_only_a_limit_that_was_asked_for_refuses_a_request(cache, limit, status):
    site = Site(cache.namespace("n", queue_timeout=0, **{limit: 1}))
    site.gate = anyio.Event()
    with testing.outage(cache):
        async with anyio.create_task_group() as group:
            group.start_soon(site.get)
            await until(lambda: site.renders)
            response = await site.get(URL + "/other")
            site.gate.set()
    assert (response.status_code, site.pages.stats().overloaded) == (status, 1)


async def test_the_middleware_can_be_inside_itself(site):
    twice = HttpCache(site.app, namespace=site.pages)
    assert [(await call(twice, scope_of()))[1]["body"] for _ in range(2)] == [b"1", b"1"]


async def test_loads_inside_renders_keep_their_own_limits(site, cache):
    rows, gate = cache.namespace("rows", max_loads=1), anyio.Event()

    async def view(request, number):
        await rows.aget_or_load(number, lambda key: gate.wait())
        return Response()

    site.view = view
    async with anyio.create_task_group() as group:
        for path in "abc":
            group.start_soon(site.get, path)
        await until(lambda: probe.queued_loads(rows) == 2)
        gate.set()
