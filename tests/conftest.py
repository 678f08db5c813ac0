import pytest
from fleets import join, lasting_server, pair  # noqa: F401
from harness import caller, node, origin  # noqa: F401
from hypothesis import HealthCheck, settings
from postgres import PostgresServer
from proxies import Proxy

from tiered._rig import RedisServer

settings.register_profile(
    "quick",
    max_examples=50,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture
def server():
    """A fresh, empty Redis."""
    with RedisServer() as server:
        yield server


@pytest.fixture
def proxy(server):
    """A faulty network in front of `server`."""
    with Proxy(server) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def postgres():
    """One PostgreSQL for the session. `postgres.create_database()` gives a test its own."""
    with PostgresServer() as server:
        yield server
