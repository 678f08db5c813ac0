import uuid

import pytest

from tiered import Cache


@pytest.fixture
def cache():
    """A node whose trust outlasts a stall of the machine, so that local hits stay local."""
    with Cache(f"memory://{uuid.uuid4().hex}", coherence_window="1m") as cache:
        yield cache


@pytest.fixture
def ns(cache):
    return cache.namespace("things")


@pytest.fixture(params=["namespace", "cache"])
def cached(request, cache):
    """Each of the two decorators."""
    return cache.namespace("things").cached if request.param == "namespace" else cache.cached


@pytest.fixture
def calls():
    return []
