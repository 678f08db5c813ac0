"""One Django project on two servers, gunicorn with three workers and uvicorn, over one Redis."""

import itertools
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest
from support import eventually

from tiered._rig import RedisServer

HERE = Path(__file__).parent
WORKERS = 3
SERVERS = [
    f"gunicorn --preload --workers {WORKERS} --threads 2 --bind fd://{{}} django_site:wsgi",
    "uvicorn --lifespan off --no-access-log --fd {} django_site:asgi",
]


@contextmanager
def serving(command, url, folder):
    path = os.pathsep.join(map(str, (HERE, HERE.parent, HERE.parents[1])))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = subprocess.Popen(
            [sys.executable, "-m", *command.format(listener.fileno()).split()],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": path, "URL": url, "HOME": str(folder)},
            pass_fds=[listener.fileno()],
        )
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        yield address
    finally:
        process.terminate()
        process.wait(20)


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    """Requests go to the two servers in turn, each on a new connection."""
    folder = tmp_path_factory.mktemp("site")
    with ExitStack() as stack:
        redis, addresses, nodes = stack.enter_context(RedisServer()), [], set()
        transport = stack.enter_context(httpx.HTTPTransport())

        def get(address, path, cookie=""):
            headers = {"Connection": "close", "Cookie": cookie, "Host": "site"}
            headers["X-Forwarded-For"] = "127.0.0.1"
            request = httpx.Request("GET", address + path, headers=headers)
            response = transport.handle_request(request)
            response.read()
            assert response.status_code < 500
            return response

        for command in SERVERS:
            addresses.append(stack.enter_context(serving(command, redis.url, folder)))
            get(addresses[-1], "/hot")
        turns = itertools.cycle(addresses)

        def ask(path, cookie=""):
            return get(next(turns), path, cookie)

        def all_are_deaf():
            nodes.update(pool.map(lambda _: ask("/worker").text, range(12)))
            return len({node.split()[0] for node in nodes}) == WORKERS + 1

        with ThreadPoolExecutor(12) as pool:
            eventually(all_are_deaf, 60)
        assert len(nodes) == WORKERS + 1  # All threads and tasks of a process have one node.
        yield ask


def test_pages_and_fragments_are_rendered_once(ask):
    for path in "/page", "/fragment":
        assert len({ask(path).text for _ in range(12)}) == 1


def test_a_session_begins_and_ends_on_all_workers_at_once(ask):
    for user in "ann", "bob":
        cookie = ask(f"/session?user={user}").headers["Set-Cookie"].split(";")[0]
        assert {ask("/session", cookie).text for _ in range(12)} == {user}
        ask("/session?end", cookie)
        assert {ask("/session", cookie).text for _ in range(12)} == {"nobody"}


def test_throttling_counts_the_requests_of_all_workers(ask):
    assert [ask("/throttled").status_code for _ in range(10)] == [200] * 5 + [429] * 5


def test_concurrent_requests_each_get_a_number(ask):
    with ThreadPoolExecutor(8) as pool:
        counts = pool.map(lambda _: int(ask("/count").text), range(200))
    assert sorted(counts) == list(range(1, 201))


def test_a_write_outlives_its_requests_rollback_beside_an_invalidator(ask):
    ask("/sell?price=12")
    assert all(ask("/shop").json() == ["12", 12] for _ in range(8))
    ask("/sell?price=1&undo")
    assert all(ask("/shop").json() == ["1", 12] for _ in range(8))


@pytest.mark.parametrize("path", ["/hot", "/hot_async"])
def test_a_request_asks_redis_once_and_sees_the_last_write(ask, path):
    for price in "345":
        ask(f"/sell?price={price}&undo")
        assert [ask(path).json() for _ in range(4)] == [[price, 1]] * 4
