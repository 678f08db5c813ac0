import alchemy_shop
import django_shop
import pytest
import stores
from django.db import router
from mysql_server import MariadbServer, MysqlServer
from sql_fleet import Fleet
from sqlalchemy import create_engine

from tiered._rig import RedisServer
from tiered.contrib import django, sqlalchemy


@pytest.fixture(scope="session")
def lasting_server():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def mysql():
    with MysqlServer() as server:
        yield server


@pytest.fixture(scope="session")
def mariadb():
    with MariadbServer() as server:
        yield server


@pytest.fixture
def fleet(node, lasting_server):
    lasting_server.call("FLUSHALL")
    return Fleet(node, lasting_server.url)


@pytest.fixture(scope="session")
def urls(postgres, mysql, mariadb, tmp_path_factory):
    made = {
        "sqlite": f"sqlite:///{tmp_path_factory.mktemp('sql') / 'shop.db'}",
        "postgres": postgres.url(postgres.create_database(), "postgresql+psycopg"),
        "mysql": mysql.url(mysql.create_database()),
        "mariadb": mariadb.url(mariadb.create_database(), "mariadb+pymysql"),
    }
    for url in made.values():
        engine = create_engine(url)
        alchemy_shop.Base.metadata.create_all(engine)
        engine.dispose()
    return made


@pytest.fixture(params=["sqlite", "postgres", "mysql"])
def engine(request, urls):
    """A stocked database. "snapshot" is PostgreSQL under REPEATABLE READ."""
    options = {"isolation_level": "REPEATABLE READ"} if request.param == "snapshot" else {}
    engine = alchemy_shop.connect(urls.get(request.param, urls["postgres"]), **options)
    alchemy_shop.stock(engine)
    yield engine
    engine.dispose()


@pytest.fixture
def invalidator(fleet, engine):
    with sqlalchemy.Invalidator(fleet.here, engine) as invalidator:
        invalidator.track(alchemy_shop.Product, fleet.products, key="id")
        yield invalidator


@pytest.fixture(scope="session")
def databases(postgres, mysql, mariadb, tmp_path_factory):
    from django.core.management import call_command
    from django.db import connections

    server = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": postgres.create_database(),
        "HOST": postgres.host,
        "PORT": postgres.port,
        "USER": postgres.user,
        "PASSWORD": postgres.password,
    }
    made = {
        "default": {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": str(tmp_path_factory.mktemp("django") / "shop.db"),
            "OPTIONS": {"init_command": "PRAGMA synchronous=OFF"},
        },
        "postgres": server,
        **{
            alias: {
                "ENGINE": "django.db.backends.mysql",
                "NAME": each.create_database(),
                "HOST": each.host,
                "PORT": each.port,
                "USER": each.user,
                "PASSWORD": each.password,
            }
            for alias, each in (("mysql", mysql), ("mariadb", mariadb))
        },
        "pooled": {**server, "OPTIONS": {"pool": {"min_size": 1, "max_size": 1, "timeout": 20}}},
        # 3 is REPEATABLE READ.
        "snapshot": {**server, "OPTIONS": {"isolation_level": 3}, "ATOMIC_REQUESTS": True},
    }
    django_shop.configure(made)
    for alias in ("default", "postgres", "mysql", "mariadb"):
        call_command("migrate", database=alias, run_syncdb=True, verbosity=0)
    yield made
    connections.close_all()


@pytest.fixture(params=["default", "postgres", "mysql"])
def alias(request, databases, monkeypatch):
    """A Django database with a kettle (1) and a teapot (2), to which all queries are routed."""
    from django.apps import apps
    from django.db import connections, transaction
    from django_shop.models import Category, Label, Product

    monkeypatch.setattr(django_shop.Router, "alias", request.param)
    connection = connections[request.param]
    with transaction.atomic(request.param), connection.cursor() as cursor:
        with connection.constraint_checks_disabled():
            for model in apps.get_models(include_auto_created=True):
                if model._meta.managed:
                    cursor.execute(f"DELETE FROM {model._meta.db_table}")
        for id, slug in enumerate(["kettle", "teapot"], 1):
            Label.objects.create(id=id)
            Product.objects.create(id=id, slug=slug, category=Category.objects.create(id=id))
        if connection.vendor == "postgresql":
            cursor.execute("SELECT setval('django_shop_product_id_seq', 2)")
        elif connection.vendor == "mysql":
            cursor.execute("ALTER TABLE django_shop_product AUTO_INCREMENT = 3")
        else:
            cursor.execute("UPDATE sqlite_sequence SET seq = 2")
    return request.param


@pytest.fixture
def shop(alias):
    from django_shop import models

    return models


@pytest.fixture
def tracker(fleet, shop):
    with django.Invalidator(fleet.here) as tracker:
        tracker.track(shop.Product, fleet.products, key="id")
        yield tracker


@pytest.fixture(params=stores.ALL)
def store(request, urls, databases, monkeypatch):
    """The tables of `stores` through one ORM, on one database."""
    orm, vendor = request.param.split("-")
    if orm == "django":
        alias = vendor.replace("sqlite", "default")
        monkeypatch.setattr(django_shop.Router, "alias", alias)
        if alias == "default":
            monkeypatch.setattr(router, "routers", [])
        made = stores.DjangoStore(vendor, alias, databases[alias])
    else:
        made = stores.AlchemyStore(vendor, urls[vendor])
    with made:
        yield made
