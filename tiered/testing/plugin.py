"""The pytest plugin. It does nothing unless a test or the project's settings ask."""

from collections.abc import Generator, Iterator

import pytest

from tiered._api.cache import Cache
from tiered._base.text import printable
from tiered.testing import audit, controls


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("tiered_reset", "reset every tiered cache before each test", "bool", False)
    parser.addini("tiered_memory", "run every tiered cache on memory://, reset", "bool", False)
    summary = "check every tiered hit against its loader, and fail a test that finds a stale one"
    parser.addoption("--tiered-audit", action="store_true", help=summary)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "no_tiered_audit: leave this test out of --tiered-audit")
    pytest_load_initial_conftests(config)  # That hook skips a plugin which a conftest.py names.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    if not item.config.getoption("tiered_audit") or item.get_closest_marker("no_tiered_audit"):
        return (yield)
    with audit.everywhere() as findings:
        result = yield
    if findings:
        lines = "\n".join(f"  {printable(finding)}" for finding in findings)
        pytest.fail(f"tiered served a stale value: an invalidation was forgotten.\n{lines}", False)
    return result


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before the program is imported, which may use its cache at once."""
    if early_config.getini("tiered_memory"):
        controls.use_memory()


@pytest.fixture(autouse=True)
def _tiered_settings(request: pytest.FixtureRequest) -> None:
    if request.config.getini("tiered_reset") or request.config.getini("tiered_memory"):
        request.getfixturevalue("tiered_reset")


@pytest.fixture
def tiered_reset() -> None:
    """Reset every open cache of this process before the test."""
    controls.reset_all()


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
        controls.THROWAWAY_URLS.add(server.url)
        yield server.url
