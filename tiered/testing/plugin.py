"""The pytest plugin. It does nothing unless a test or the project's settings ask."""

from collections.abc import Iterator

import pytest

from tiered._api.cache import Cache
from tiered._engine.lifetime import live_nodes
from tiered.testing import controls


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("tiered_reset", "reset every tiered cache before each test", "bool", False)
    parser.addini("tiered_memory", "run every tiered cache on memory://, reset", "bool", False)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Ahead of all fixtures: one of a wider scope would write to the real Redis."""
    if item.config.getini("tiered_memory"):
        for node in live_nodes():
            controls.move_to_memory(node)


@pytest.fixture(autouse=True)
def _tiered_settings(request: pytest.FixtureRequest) -> None:
    if request.config.getini("tiered_reset") or request.config.getini("tiered_memory"):
        request.getfixturevalue("tiered_reset")


@pytest.fixture
def tiered_reset(request: pytest.FixtureRequest) -> None:
    """Reset every open cache of this process before the test."""
    for node in live_nodes():
        if request.config.getini("tiered_memory"):
            controls.move_to_memory(node)
        controls.reset_node(node)


@pytest.fixture
def tiered_cache() -> Iterator[Cache]:
    """A cache of the test's own, on memory://."""
    with Cache("memory://") as cache:
        yield cache


@pytest.fixture
def tiered_redis_url() -> Iterator[str]:
    """The URL of a throwaway Redis on loopback. Needs redis-server or valkey-server on PATH."""
    from tiered._rig import RedisServer

    with RedisServer() as server:
        yield server.url
