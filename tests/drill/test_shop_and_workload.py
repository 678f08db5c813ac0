import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tiered._tools.drill.fleet.shop import DatabaseError, Shop
from tiered._tools.drill.fleet.workload import HOT_KEY, schedule
from tiered._tools.drill.history import digest
from tiered._tools.drill.plan import Plan


@pytest.fixture
def shops(tmp_path):
    """Two nodes' connections to one shop that takes 20 loads a second."""
    plan = Plan(keys=3, origin_capacity=20, origin_latency=0, value_size=50)
    with closing(Shop(tmp_path, plan)) as one, closing(Shop(tmp_path, plan)) as other:
        one.stock()
        yield one, other


def test_the_shop_records_every_version_of_a_row(shops):
    one, other = shops
    first = one.find(1)
    assert (other.update(1), other.update(7)) == (2, 1)
    recorded = {(row.key, row.version): row.digest for row in one.versions()}
    assert recorded[1, 1] == digest(first) != digest(one.find(1)) == recorded[1, 2]
    assert len(first["description"]) == 50
    assert (one.find(8), sorted(one.keys())) == (None, [0, 1, 2, 7])


def test_capacity_is_shared_by_all_nodes(shops):
    began = time.monotonic()
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda shop: shop.find(0), shops * 3))
    assert time.monotonic() - began >= 5 / 20


def test_a_query_that_would_wait_too_long_fails(tmp_path, monkeypatch):
    monkeypatch.setattr("tiered._tools.drill.fleet.shop.POOL_TIMEOUT", 0.01)
    with closing(Shop(tmp_path, Plan(keys=1, origin_capacity=0.001))) as shop:
        shop.stock()
        assert shop.find(0)
        with pytest.raises(DatabaseError, match="no free connection"):
            shop.find(0)


def test_the_shop_goes_down_for_all_nodes(shops):
    shops[0].down.touch()
    for call in (shops[1].find, shops[1].update):
        with pytest.raises(DatabaseError, match="down"):
            call(0)


def test_the_schedule_follows_the_plan_and_the_seed():
    plan = Plan(nodes=2, rate=2000, duration=10, keys=100, writes=0.1)
    requests = list(schedule(plan, 0, None))
    keys = Counter(request.key for request in requests)
    assert len(requests) == pytest.approx(10_000, rel=0.05)
    assert sum(request.write for request in requests) == pytest.approx(1000, rel=0.1)
    assert keys[0] / keys[3] == pytest.approx(4, rel=0.2)
    small = Plan(duration=2)
    assert list(schedule(small, 0, None)) == list(schedule(small, 0, None))
    assert list(schedule(small, 0, None)) != list(schedule(small, 1, None))
    assert list(schedule(small, 0, None)) != list(schedule(Plan(duration=2, seed=2), 0, None))


@pytest.mark.parametrize(
    ("surge", "part_of_it", "share"),
    [
        ("hot-key", lambda request: request.key == HOT_KEY, 0.8),
        ("absent-keys", lambda request: request.key >= 500, 0.8),
        ("writes", lambda request: request.write, 0.1),
    ],
)
def test_a_surge_lasts_as_long_as_the_fault(surge, part_of_it, share):
    plan = Plan(skew=0, writes=0)
    during, outside = [], []
    for request in schedule(plan, 0, surge):
        inside = plan.into_fault(0) <= request.due < plan.into_fault(1)
        (during if inside else outside).append(part_of_it(request))
    assert sum(during) / len(during) == pytest.approx(share, abs=0.04)
    assert sum(outside) / len(outside) < 0.01
