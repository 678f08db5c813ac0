"""A process that lacks the function invalidates by a key of another shape."""

import pytest
from support import eventually


@pytest.fixture
def prices(node, server):
    """The namespace on a node with the function, and on one without."""
    reader = node(server.url)
    return reader, reader.namespace("prices"), node(server.url).namespace("prices")


def gained(id: int, currency: str): ...
def optional(id: int, currency: str = "EUR"): ...
def lost(id: int): ...
def more(id: int, *others: str): ...


@pytest.mark.parametrize(
    ("function", "key", "given"),
    [
        (gained, (7, "EUR"), 7),
        (gained, (7, "EUR"), ("shop", 7, "EUR")),
        (gained, (7, "EUR"), ((7, "EUR"),)),
        (optional, (7, "EUR"), 7),
        (lost, 7, (7, "EUR" * 100)),
        (more, (7,), 7),
    ],
)
def test_it_clears_the_namespace(prices, caplog, function, key, given):
    reader, ours, theirs = prices
    ours.cached(function)
    ours.set(key, 10)
    theirs.invalidate(given)
    assert reader.catch_up()
    assert ours.get_or_load(key, lambda _: None) is None
    eventually(lambda: "keys of another shape" in caplog.text)


def test_a_node_that_starts_later_finds_no_old_value(prices, node, server):
    reader, ours, theirs = prices
    ours.cached(gained)
    ours.set((7, "EUR"), 10)
    theirs.invalidate(7)
    eventually(lambda: ours.get((7, "EUR")) is None)
    reader.close()
    assert node(server.url).namespace("prices").get((7, "EUR")) is None


@pytest.mark.parametrize(
    "given", [(8, "a,b"), ((8, 9), "("), (8, ((), "x" * 300)), (8, (1,) * 200), (None, "")]
)
def test_a_key_that_fits_ends_no_other(prices, given):
    reader, ours, theirs = prices
    ours.cached(gained)
    ours.set((7, "EUR"), 10)
    theirs.invalidate(given)
    assert reader.catch_up()
    assert ours.get((7, "EUR")) == 10
