"""FastAPI applications on several nodes: pages follow what they read."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import anyio
import httpx
import probe
import pytest
import uvicorn
from fastapi import BackgroundTasks, FastAPI, Response
from fastapi.responses import StreamingResponse
from http_site import PUBLIC, URL, Site, client_of, on_both_loops, until
from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column
from support import eventually

from tiered._keys.text import key_text
from tiered.contrib.asgi import Consistent, HttpCache
from tiered.contrib.sqlalchemy import Invalidator


class Base(DeclarativeBase):
    pass


class Product(Base):
    __tablename__ = "product"
    id: Mapped[int] = mapped_column(primary_key=True)
    price: Mapped[int]


def shop(cache, load, renders):
    app, prices = FastAPI(), cache.namespace("prices")
    app.add_middleware(HttpCache, namespace=cache.namespace("pages"))

    @app.get("/sync/{id}")
    def in_a_thread(id: int, response: Response):
        renders.append(id)
        response.headers.update(PUBLIC)
        return prices.get_or_load(id, load)

    @app.get("/async/{id}")
    async def on_the_loop(id: int, response: Response):
        renders.append(id)
        response.headers.update(PUBLIC)
        return await prices.aget_or_load(id, load)

    return client_of(app)


@pytest.mark.anyio
@on_both_loops
@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_a_page_goes_with_a_cached_value_that_it_read(pair, kind):
    table, renders = {1: 10, 2: 20}, []
    clients = [shop(cache, table.get, renders) for cache in pair.caches]

    async def read():
        return [(await each.get(f"/{kind}/{id}")).json() for each in clients for id in table]

    pair.caches[0].namespace("prices").get_or_load(1, table.get)  # A local hit counts too.
    assert (await read(), renders) == ([10, 20, 10, 20], [1, 2])
    table[1] = 9
    pair.caches[1].namespace("prices").invalidate(1)
    pair.sync()
    assert (await read(), renders) == ([9, 20, 9, 20], [1, 2, 1])


@pytest.mark.anyio
async def test_a_page_goes_with_a_tracked_row(cache, tmp_path):
    def load(id):
        with Session(engine) as session:
            return session.get(Product, id).price

    engine, renders = create_engine(f"sqlite:///{tmp_path}/shop.db"), []
    Base.metadata.create_all(engine)
    invalidator = Invalidator(cache, engine)
    invalidator.track(Product, cache.namespace("prices"), key="id")
    client = shop(cache, load, renders)
    try:
        for price in 10, 9:
            with Session(engine) as session, session.begin():
                session.merge(Product(id=1, price=price))
            assert [(await client.get("/sync/1")).json() for _ in range(2)] == [price, price]
        assert renders == [1, 1]
    finally:
        invalidator.close()
        engine.dispose()


@pytest.mark.anyio
async def test_an_input_that_changes_during_the_render_keeps_the_page_out(site, cache):
    prices, changed = cache.namespace("prices"), anyio.Event()

    async def view(request, number):
        price = await prices.aget(1)
        await changed.wait()
        return Response(str(price), headers=PUBLIC)

    site.view = view
    prices.set(1, 10)
    async with anyio.create_task_group() as group:
        group.start_soon(site.get)
        await until(lambda: site.renders)
        prices.set(1, 9)
        changed.set()
    assert await site.text() == "9"


@pytest.mark.anyio
async def test_nodes_share_variants_their_age_and_their_end(pair, node):
    here, there = map(Site, pair())
    here.headers = there.headers = PUBLIC | {"vary": "x-language"}
    assert [await here.text(x_language=each) for each in "ab"] == ["1", "2"]
    node.advance(30)
    hit = await there.get(x_language="b")
    assert (hit.text, there.renders, 30 <= int(hit.headers["age"]) < 40) == ("2", 0, True)
    await there.request("DELETE")
    pair.sync()
    assert [await here.text(x_language=each) for each in "ab"] == ["3", "4"]
    node.advance(61)
    assert await there.text(x_language="b") == "2"


@pytest.mark.anyio
async def test_redis_keeps_a_page_for_its_lifetime_and_no_header_of_the_request(server, node):
    site = Site(node(server.url).namespace("pages"))
    site.headers = PUBLIC | {"vary": "cookie"}
    for secret in "secret-a", "secret-b":
        await site.get(cookie=f"id={secret}")
    site.headers = {"cache-control": "private"}
    await site.get(URL + "/mine")
    with server.client() as redis:
        names = redis.keys("*shop.test*")
        assert [0 < redis.ttl(name) <= 60 for name in names] == [True, True]
        assert not any("secret" in repr((name, redis.dump(name))) for name in names)


@pytest.mark.anyio
@pytest.mark.parametrize("is_consistent", [True, False])
async def test_consistent_shows_a_request_the_writes_before_it(server, node, is_consistent):
    cache = node(server.url, coherence_window=60)
    site, elsewhere = Site(cache.namespace("pages")), node(server.url).namespace("pages")
    if is_consistent:
        site.app = Consistent(site.app, cache=cache)
    assert [await site.text(), await site.text()] == ["1", "1"]
    probe.deafen_unless_asked(cache)
    elsewhere.invalidate(URL)
    assert await site.text() == ("2" if is_consistent else "1")


def test_under_uvicorn(server, node):
    pages, events = node(server.url).namespace("pages"), []
    rendering, streaming, working = (threading.Event() for _ in range(3))

    @asynccontextmanager
    async def lifespan(app):
        events.append("up")
        yield

    app = FastAPI(lifespan=lifespan)
    app.add_middleware(HttpCache, namespace=pages)

    @app.get("/page")
    def page(tasks: BackgroundTasks):
        events.append("render")
        rendering.wait(20)
        tasks.add_task(working.wait, 20)
        return Response("tea", headers=PUBLIC | {"connection": "close"})

    @app.get("/stream")
    def stream():
        def lines():
            yield "first\n"
            yield f"{streaming.wait(20)}\n"

        return StreamingResponse(lines(), headers=PUBLIC)

    @app.put("/page")
    def edit():
        return None

    web = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="on"))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(9) as pool:
        base = f"http://127.0.0.1:{listener.getsockname()[1]}"
        running = pool.submit(web.run, [listener])
        try:
            with httpx.Client(base_url=base, trust_env=False, timeout=20) as client:
                responses = [pool.submit(client.get, "/page") for _ in range(8)]
                eventually(lambda: probe.waiting_callers(pages, key_text(base + "/page")) == 7)
                rendering.set()
                assert {each.result().text for each in responses} == {"tea"}
                hit = client.get("/page")
                assert len(hit.headers.get_list("date")) == 1
                again = client.get("/page", headers={"if-none-match": hit.headers["etag"]})
                assert (again.status_code, client.head("/page").status_code) == (304, 200)
                assert events == ["up", "render"]
                client.put("/page")
                assert "age" not in client.get("/page").headers
                with client.stream("GET", "/stream") as response:
                    lines = response.iter_lines()
                    assert next(lines) == "first"
                    streaming.set()
                    assert list(lines) == ["True"]
        finally:
            for event in rendering, streaming, working:
                event.set()
            web.should_exit = True
        running.result()
