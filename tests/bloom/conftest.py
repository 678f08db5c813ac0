from contextlib import ExitStack, closing

import pytest
from bloom_fleet import Remote, Table
from harness import caller, node  # noqa: F401


@pytest.fixture
def table(tmp_path):
    """Holds the keys 0 to 99."""
    table = Table(tmp_path / "origin.db").create(range(100))
    yield table
    table.released.set()


@pytest.fixture
def remote(table):
    with ExitStack() as stack:
        yield lambda url: stack.enter_context(closing(Remote(url, table)))
