import uuid

import pytest

from tiered import Cache


@pytest.fixture
def cache():
    with Cache(f"memory://{uuid.uuid4().hex}") as cache:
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
