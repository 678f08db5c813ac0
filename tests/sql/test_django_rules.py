"""Which keys and tags each kind of Django write invalidates."""

import pytest
from django.core.management import call_command
from django.db import connections, transaction
from django.db.models import Exists, F, OuterRef, Value
from django.db.models.functions import Concat
from django.test.utils import CaptureQueriesContext
from sql_fleet import elsewhere, in_background, just_before, wait_for_a_lock

from tiered import ConfigError
from tiered.contrib.django import Invalidator

KETTLE = {"products:1", "slugs:kettle", "tag:category:1"}
TEAPOT = {"products:2", "slugs:teapot", "tag:category:2"}
NAMESPACES = {"products:*", "slugs:*"}
# A rule keeps to its own tags where no row has left one.
CLEARED = {"products:*", "slugs:*", "tag:category:1", "tag:category:2"}
only_postgres = pytest.mark.parametrize("alias", ["postgres"], indirect=True)


@pytest.fixture
def tracker(tracker, fleet, shop):
    def tags(category_id):
        return category_id and f"category:{category_id}"

    tracker.track(shop.Product, fleet.slugs, key="slug", tags=tags)
    return tracker


def save(model, id, /, fields=None, **values):
    product = model.objects.get(id=id)
    for name, value in values.items():
        setattr(product, name, value)
    product.save(update_fields=fields)


def test_saves(tracker, fleet, shop):
    save(shop.Product, 1, price=11)
    assert fleet.sent() == KETTLE
    save(shop.Bargain, 2, slug="unsaved", price=11, fields=["price"])
    assert fleet.sent() == TEAPOT
    save(shop.Product, 2, slug=Concat(F("slug"), Value("s")), category_id=1)
    assert fleet.sent() == TEAPOT | {"slugs:teapots", "tag:category:1"}
    shop.Product.objects.create()
    assert fleet.sent() == {"products:3", "slugs:unnamed"}
    shop.Product(id="07", slug=5).save()
    assert fleet.sent() == {"products:7", "slugs:5"}


@pytest.mark.parametrize("alias", ["default", "postgres"], indirect=True)
def test_bulk_writes(tracker, fleet, shop):
    products = shop.Product.objects
    assert products.filter(category_id__lt=9).order_by("slug").update(price=1) == 2
    assert fleet.sent() == KETTLE | TEAPOT
    made = products.bulk_create([shop.Product(slug="a"), shop.Product(slug="b")])
    assert fleet.sent() == {"products:3", "slugs:a", "products:4", "slugs:b"}
    made[0].slug = "c"
    products.bulk_update(made[:1], ["slug"])
    assert fleet.sent() == {"products:3", "slugs:a", "slugs:c"}
    products.filter(id=4).update(id=9)
    assert fleet.sent() == {"products:4", "products:9", "slugs:b"}
    products.filter(id=9).update(id=F("id") + 1)
    assert fleet.sent() >= CLEARED
    assert products.none().update(price=1) == products.filter(id__in=[]).update(price=1) == 0
    assert fleet.sent() == set()
    products.bulk_create([shop.Product(id=20, slug="d")], ignore_conflicts=True)
    assert fleet.sent() == {"products:20", "slugs:d"}


def test_deletes_cascades_and_many_to_many(tracker, fleet, shop):
    tracker.track(shop.Product.labels, tags=lambda product_id, label_id: f"{product_id}-{label_id}")
    kettle = shop.Product.objects.get(id=1)
    kettle.labels.add(1, 2)
    assert fleet.sent() == {"tag:1-1", "tag:1-2"}
    shop.Label.objects.get(id=1).product_set.set([2])
    assert fleet.sent() == {"tag:1-1", "tag:2-1"}
    save(shop.Product, 2, label_id=2)
    fleet.sent()
    shop.Label.objects.filter(id=2).delete()
    assert fleet.sent() == TEAPOT | {"tag:1-2"}
    shop.Category.objects.get(id=2).delete()
    assert fleet.sent() == TEAPOT | {"tag:2-1"}
    kettle.delete()
    assert fleet.sent() == KETTLE


def test_inheritance_and_composite_keys(tracker, fleet, shop):
    tracker.track(shop.Book, fleet.here.namespace("isbn"), key=("pk", "isbn"))
    tracker.track(shop.Stock, fleet.here.namespace("stock"), key=("shop", "item", "count"))
    book = shop.Book.objects.create(slug="tea", isbn="978")
    expected = {"products:3", "slugs:tea", "isbn:(3,978)"}
    assert fleet.sent() == expected
    shop.Product.objects.update(price=1)
    assert fleet.sent() == expected | KETTLE | TEAPOT
    shop.Book.objects.update(price=2)
    assert fleet.sent() == expected
    shop.Book.objects.update(isbn="979", slug="coffee")
    assert fleet.sent() == expected | {"isbn:(3,979)", "slugs:coffee"}
    book.delete()
    assert fleet.sent() == {"products:3", "slugs:coffee", "isbn:(3,979)"}
    stock = shop.Stock.objects.create(shop="north", item=1)
    stock.count = 5
    stock.save()
    assert fleet.sent() == {"stock:(north,1,0)", "stock:(north,1,5)"}
    stock.delete()
    assert fleet.sent() == {"stock:(north,1,5)"}


@only_postgres
def test_a_rename_that_commits_while_a_save_waits_is_seen(
    tracker, fleet, shop, postgres, databases
):
    kettle = shop.Product.objects.get(id=1)
    with postgres.connect(databases["postgres"]["NAME"]) as other:
        other.execute("UPDATE django_shop_product SET slug = 'renamed' WHERE id = 1")
        writer = in_background(lambda: (kettle.save(), connections.close_all()))
        wait_for_a_lock(postgres)
    writer.join()
    assert fleet.sent() == KETTLE | {"slugs:renamed"}


@only_postgres
def test_a_row_that_slips_in_ahead_of_a_bulk_update_is_covered(
    tracker, fleet, shop, postgres, databases, monkeypatch
):
    def slip_in():
        with postgres.connect(databases["postgres"]["NAME"]) as other:
            other.execute("INSERT INTO django_shop_product (price) VALUES (5)")

    just_before(monkeypatch, "UPDATE", slip_in)
    assert shop.Product.objects.filter(price__lt=20).update(price=1) == 3
    assert fleet.sent() >= CLEARED


def test_the_first_statement_of_a_new_thread_is_seen(tracker, fleet, shop):
    elsewhere(lambda: (shop.Product.objects.filter(id=1).update(price=1), connections.close_all()))
    assert fleet.sent() == KETTLE


def test_a_rule_on_the_primary_key_costs_no_query(fleet, shop, alias):
    kettle = shop.Product.objects.get(id=1)
    with Invalidator(fleet.here) as tracker, CaptureQueriesContext(connections[alias]) as queries:
        tracker.track(shop.Product, fleet.products, key="pk")
        kettle.save()
    assert [query["sql"].split()[0] for query in queries] == ["UPDATE"]
    assert fleet.sent() == {"products:1"}


def test_raw_writes_are_announced(tracker, fleet, shop, alias):
    with transaction.atomic(alias), connections[alias].cursor() as cursor:
        with tracker.untracked():
            cursor.execute("UPDATE django_shop_product SET price = 1")
            shop.Product.objects.update(price=2)
        tracker.announce(shop.Product, {"id": 1, "slug": "kettle", "category_id": 1})
        assert fleet.sent() == set()
    assert fleet.sent() == KETTLE
    tracker.announce(shop.Product)
    assert fleet.sent() == NAMESPACES


@pytest.mark.parametrize("alias", ["default"], indirect=True)
def test_mistakes_are_named(tracker, fleet, shop):
    track, products = tracker.track, fleet.products
    for message, mistake in {
        "no column 'category'.*category_id": lambda: track(shop.Product, products, key="category"),
        "expected a model": lambda: track(shop.Product.category, products),
        "using= names 'main', which is none of": lambda: Invalidator(fleet.here, using="main"),
        "outbox= names": lambda: Invalidator(fleet.here, using="default", outbox=["postgres"]),
        "takes a Cache first": lambda: Invalidator(products),
    }.items():
        with pytest.raises(ConfigError, match=message):
            mistake()
    with pytest.raises(TypeError, match="each row as a dict, not a int"):
        tracker.announce(shop.Product, 1)


def test_the_migration_matches_the_model(databases, capsys):
    call_command("makemigrations", "tiered", check=True, dry_run=True)
    assert "No changes detected" in capsys.readouterr().out


def test_a_part_of_a_composite_key_changes(tracker, fleet, shop):
    tracker.track(shop.Stock, fleet.here.namespace("stock"), key=("shop", "item"))
    shop.Stock.objects.create(shop="north", item=1)
    fleet.sent()
    shop.Stock.objects.filter(count=0).update(shop="south")
    assert fleet.sent() == {"stock:(north,1)", "stock:(south,1)"}


def test_a_save_that_returns_its_new_values_is_seen(tracker, fleet, shop):
    """From Django 6.0 on, it takes a way of its own to the database."""
    save(shop.Product, 1, price=F("price") + 1)
    assert fleet.sent() == KETTLE


def test_conditions_with_locks_and_subqueries(tracker, fleet, shop, alias):
    products = shop.Product.objects
    locking = products.select_for_update(of=("self", "category")).select_related("category")
    assert locking.filter(slug="kettle").update(price=1) == 1
    assert fleet.sent() == KETTLE
    # Only SQLite's lock keeps the other tables as they are.
    unsteady = set() if alias == "default" else CLEARED
    products.filter(Exists(shop.Category.objects.filter(id=OuterRef("category")))).update(price=2)
    assert fleet.sent() == KETTLE | TEAPOT | unsteady
    if alias != "mysql":  # It has no such subqueries.
        assert products.filter(category__product__slug="teapot").update(price=1) == 1
        assert fleet.sent() == TEAPOT | unsteady
        products.filter(id__in=products.order_by("?")[:1]).update(price=3)
        assert fleet.sent() == CLEARED


@only_postgres
def test_a_row_that_takes_anothers_place_while_an_update_waits_is_covered(
    tracker, fleet, shop, postgres, databases
):
    kettles = shop.Product.objects.filter(slug="kettle")
    with postgres.connect(databases["postgres"]["NAME"]) as other:
        other.execute("UPDATE django_shop_product SET slug = (ARRAY['pot', 'kettle'])[id]")
        writer = in_background(lambda: (kettles.update(price=1), connections.close_all()))
        wait_for_a_lock(postgres)
    writer.join()
    assert shop.Product.objects.get(price=1).id == 2
    assert fleet.sent() & {"products:2", "products:*"}


@only_postgres
def test_a_child_that_slips_in_ahead_of_its_parents_update_is_covered(
    tracker, fleet, shop, postgres, databases, monkeypatch
):
    tracker.track(shop.Book, fleet.here.namespace("isbn"), key="isbn")

    def slip_in():
        with postgres.connect(databases["postgres"]["NAME"]) as other:
            other.execute("INSERT INTO django_shop_product (id, price) VALUES (3, 5)")
            other.execute("INSERT INTO django_shop_book VALUES (3, '978')")

    just_before(monkeypatch, "UPDATE", slip_in)
    shop.Product.objects.filter(price__lt=20).update(price=1)
    assert "isbn:*" in fleet.sent()
