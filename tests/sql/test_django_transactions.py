"""When Django's invalidations are sent, and which loads are stored."""

import asyncio
import contextlib

import pytest
from asgiref.sync import sync_to_async
from django.db import IntegrityError, OperationalError, connections, transaction
from django.test import AsyncClient, Client
from django_shop import views
from sql_fleet import elsewhere
from support import eventually

only_snapshot = pytest.mark.parametrize("alias", ["snapshot"], indirect=True)
pytestmark = pytest.mark.usefixtures("tracker")


@pytest.fixture
def price(fleet, shop):
    return fleet.products.cached(lambda id: shop.Product.objects.get(id=id).price)


@pytest.fixture
def reprice(shop):
    return lambda id, price=11: shop.Product.objects.filter(id=id).update(price=price)


def test_rollbacks_and_savepoints(fleet, shop, alias, reprice):
    with contextlib.suppress(KeyError), transaction.atomic(alias):
        reprice(1)
        raise KeyError
    assert fleet.sent() == set()
    with transaction.atomic(alias):
        with transaction.atomic(alias):
            reprice(1)
        with pytest.raises(IntegrityError), transaction.atomic(alias):
            reprice(1)
            reprice(2)
            shop.Product.objects.create(id=1)
        assert fleet.sent() == set()
    assert fleet.sent() == {"products:1"}


def test_manual_transactions(fleet, alias, reprice):
    transaction.set_autocommit(False, alias)
    try:
        reprice(1)
        transaction.rollback(alias)
        reprice(2)
        assert fleet.sent() == set()
        transaction.commit(alias)
        assert fleet.sent() == {"products:2"}
    finally:
        transaction.set_autocommit(True, alias)


def test_on_commit_hooks_see_the_new_value_and_cannot_lose_it(fleet, alias, price, reprice):
    assert price(1) == 10
    seen = []
    with pytest.raises(ZeroDivisionError), transaction.atomic(alias):
        transaction.on_commit(lambda: seen.append(fleet.stored(1)) or 1 / 0, alias)
        reprice(1)
    assert (seen, fleet.sent()) == ([None], {"products:1"})


@pytest.mark.parametrize("alias", ["default"], indirect=True)
def test_databases_commit_apart(fleet, shop, alias, reprice):
    with transaction.atomic("default"):
        reprice(1)
        shop.Product.objects.using("postgres").create(id=99)
        assert fleet.sent() == {"products:99"}
    assert fleet.sent() == {"products:1"}


def test_a_commit_whose_reply_is_lost(fleet, alias, price, reprice, monkeypatch):
    connection = connections[alias]
    commit = connection._commit

    def lose_the_reply():
        commit()
        raise OperationalError("no reply")

    assert price(1) == 10
    with monkeypatch.context() as patch, pytest.raises(OperationalError):
        patch.setattr(connection, "_commit", lose_the_reply)
        with transaction.atomic(alias):
            reprice(1)
    assert price(1) == 11
    assert fleet.sent() == {"products:1"}
    # Once more, in case the commit had not landed yet.
    eventually(lambda: fleet.sent() == {"products:1"})


def test_a_connection_closed_in_a_transaction_holds_nothing_back(fleet, alias, price, reprice):
    with transaction.atomic(alias):
        reprice(1)
        fleet.products.invalidate(7)
        connections[alias].close()
    assert fleet.sent() == {"products:7"}
    assert price(1) == fleet.stored(1) == 10


def test_loads_are_stored_until_the_first_write(fleet, alias, price, reprice):
    with transaction.atomic(alias):
        assert price(1) == fleet.stored(1) == 10
        with connections[alias].cursor() as cursor:
            cursor.execute("/* raw */ UPDATE django_shop_product SET price = 1 WHERE id = 2")
        assert (price(2), fleet.stored(2)) == (1, None)
        reprice(1)
        assert (price(1), fleet.stored(1)) == (11, 10)
        transaction.set_rollback(True, alias)
    assert (price(1), price(2)) == (10, 10)


def test_an_invalidation_ahead_of_its_write_is_sent_again(fleet, alias):
    with transaction.atomic(alias), connections[alias].cursor() as cursor:
        fleet.products.invalidate(1)
        assert fleet.sent() == {"products:1"}
        cursor.execute("DELETE FROM django_shop_stock")
    assert fleet.sent() == {"products:1"}


@only_snapshot
def test_atomic_requests_and_an_old_snapshot(fleet, price, reprice, monkeypatch):
    def view():
        assert price(2) == fleet.stored(2) == 10
        elsewhere(lambda: (reprice(1), connections.close_all()))
        assert (price(1), fleet.stored(1)) == (10, None)
        reprice(2, 12)
        assert fleet.sent() == {"products:1"}
        return price(2)

    monkeypatch.setattr(views, "action", view)
    assert Client().get("/blocking").json() == 12
    assert fleet.sent() == {"products:2"}
    assert (price(1), price(2)) == (11, 12)


@only_snapshot
def test_an_async_view(fleet, shop, tracker, alias, monkeypatch):
    products = shop.Product.objects

    @fleet.products.cached
    async def price(id):
        return (await products.aget(id=id)).price

    async def view():
        assert await price(1) == fleet.stored(1) == 10
        await products.filter(id=1).aupdate(price=11)
        await tracker.aannounce(shop.Product, {"id": 7})
        assert fleet.sent() == {"products:1", "products:7"}
        # A transaction on the request's thread, begun by a task whose context is gone.
        block = transaction.atomic(alias)
        await asyncio.create_task(sync_to_async(block.__enter__)())
        await asyncio.create_task(products.filter(id=2).aupdate(price=1))
        assert (await price(2), fleet.stored(2)) == (1, None)
        await sync_to_async(block.__exit__)(KeyError, KeyError(), None)
        prices = [await price(1), await price(2)]
        await sync_to_async(connections.close_all)()
        return prices

    monkeypatch.setattr(views, "action", view)
    assert asyncio.run(AsyncClient().get("/awaiting")).json() == [11, 10]
