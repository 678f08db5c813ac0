"""Alembic and Django's test runner, as the manual sets them up."""

import re
import subprocess
import sys
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs" / "sql.md"
CACHING = """
from sqlalchemy import Column, Integer, MetaData, Table, create_engine, select
from tiered import Cache
from tiered.contrib.sqlalchemy import Invalidator

metadata, engine = MetaData(), create_engine("sqlite:///shop.db")
product = Table("product", metadata, Column("price", Integer))
invalidator = Invalidator(Cache({url!r}, redis_timeout=60), engine, outbox=metadata)
invalidator.cache_queries(metadata)

if __name__ == "__main__":
    metadata.create_all(engine)
    with engine.connect() as connection:
        print(connection.scalars(select(product)).all())
"""
SETTINGS = """
INSTALLED_APPS += ["tiered.contrib.django"]
CACHES = {{"default": {{"BACKEND": "tiered.contrib.django.CacheBackend", "LOCATION": {url!r}}}}}
TIERED = {{"queries": ["auth"], "outbox": True}}
"""
TESTS = """
from django.contrib.auth.models import Group
from django.core.cache import cache
from django.test import SimpleTestCase, TransactionTestCase
from tiered import Cache

class WithNoDatabase(SimpleTestCase):
    def test(self):
        assert cache.get("greeting") is None
        cache.clear()
        Cache(cache.tiered.settings.url).namespace("sql").set(1, "of its own")

class One(TransactionTestCase):
    def test(self):
        assert cache.get("greeting") is None
        Group.objects.create(name=type(self).__name__)
        assert [Group.objects.get().name for _ in range(2)] == [type(self).__name__] * 2
        cache.clear()

class Other(One):
    pass
"""


def run(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def replace(path, pattern, replacement):
    path.write_text(re.sub(pattern, replacement, path.read_text(), count=1, flags=re.M))


def test_alembic(server, tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/caching.py").write_text(CACHING.format(url=server.url))
    assert run(tmp_path, "-m", "shop.caching") == "[]\n"
    run(tmp_path, "-m", "alembic", "init", "alembic")
    importing, watching = re.search(r"```py\n(.*)\n\n(.*)\n```", MANUAL.read_text()).groups()
    env, metadata = (
        tmp_path / "alembic/env.py",
        "from shop.caching import metadata as target_metadata",
    )
    replace(tmp_path / "alembic.ini", "^sqlalchemy.url.*", "sqlalchemy.url = sqlite:///shop.db")
    replace(env, "^target_metadata = None", f"{importing}\n{metadata}")
    replace(env, "^    with connectable", f"    {watching}\n    with connectable")
    run(tmp_path, "-m", "alembic", "revision", "--autogenerate")
    (revision,) = (tmp_path / "alembic/versions").glob("*.py")
    assert "op." not in revision.read_text()
    replace(revision, "^    pass", "    op.execute('INSERT INTO product VALUES (10)')")
    run(tmp_path, "-m", "alembic", "upgrade", "head")
    assert run(tmp_path, "-m", "shop.caching") == "[10]\n"


def test_djangos_test_runner_leaves_the_development_cache_alone(server, tmp_path):
    run(tmp_path, "-m", "django", "startproject", "mysite", ".")
    with (tmp_path / "mysite/settings.py").open("a") as settings:
        settings.write(SETTINGS.format(url=server.url))
    (tmp_path / "mysite/tests.py").write_text(TESTS)
    shell = "manage.py", "shell", "-v0", "-c"
    run(tmp_path, *shell, "from django.core.cache import cache; cache.set('greeting', 1)")
    before = server.call("KEYS", "*sql*")
    run(tmp_path, "manage.py", "test", "--parallel=2")
    run(tmp_path, "manage.py", "test", "mysite.tests.WithNoDatabase")
    assert (
        run(tmp_path, *shell, "from django.core.cache import cache; print(cache.get('greeting'))")
        == "1\n"
    )
    assert server.call("KEYS", "*sql*") == before
