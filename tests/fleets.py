"""Fleets of a test's own, on each kind of shared tier."""

import uuid

import pytest

from tiered._rig import RedisServer


@pytest.fixture(scope="session")
def lasting_server():
    with RedisServer() as server:
        yield server


@pytest.fixture(params=["memory", "redis"])
def join(request, node):
    """`join()` adds a node to a fleet of this test's own, on each kind of shared tier."""
    prefix = uuid.uuid4().hex
    memory = request.param == "memory"
    url = "memory://contract" if memory else request.getfixturevalue("lasting_server").url
    return lambda **settings: node(url, **{"prefix": prefix, **settings})


@pytest.fixture
def pair(join):
    """`pair(**settings)` opens one namespace on two nodes, and gives a way to sync them."""

    class Pair:
        caches = (join(), join())

        def __call__(self, name="items", **settings):
            return [cache.namespace(name, **settings) for cache in self.caches]

        def sync(self):
            assert all(cache.catch_up() for cache in self.caches)

    return Pair()
