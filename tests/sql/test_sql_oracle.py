"""Generated schemas and statements, run first unwatched and then watched.

The two runs must give the same results, errors and connection state, and in the second every
cached read must equal a fresh one. An odd seed adds rules, and an even one caches every query.
`TIERED_SQL_SEEDS=50` runs more seeds.
"""

import contextlib
import os
import random
from collections import Counter

import pytest
from django.db import DatabaseError
from sql_generator import IDS, SKUS, TENANTS, query, schema, statement, write
from sqlalchemy.exc import DBAPIError
from stores import on

ERRORS = (DatabaseError, DBAPIError)
# What a connection remembers of its last statements.
STATE = {
    "sqlite": "SELECT changes() AS changed, last_insert_rowid() AS id",
    "postgres": "SELECT current_setting('transaction_isolation'), current_user",
    "mysql": "SELECT ROW_COUNT() AS changed, @@autocommit",
}
STEPS, WITH_TRIGGERS = 30, 24


class Run:
    """Plays the statements of one seed, and keeps a transcript."""

    def __init__(self, store, seed):
        self.store = store
        self.chance = random.Random(f"{seed}{type(store).__name__}{store.server}")
        self.queries = [query(self.chance, store.vendor) for _ in range(24)]
        self.transcript, self.has_triggers = [], False

    def rows(self, sql):
        return sorted(self.store.sql(sql), key=repr)

    def check(self, number=None):
        """After each step, or inside a transaction for one query."""

    def outside(self, sql):
        if not self.has_triggers:
            self.install_triggers()
            self.has_triggers = True
        self.store.outside(sql)

    def install_triggers(self):
        """Any new trigger makes MySQL reopen the table, which can move its next id."""
        if self.store.vendor == "mysql":
            self.store.outside("CREATE TRIGGER idle AFTER DELETE ON item FOR EACH ROW DO 1")

    def play(self):
        store, chance = self.store, self.chance
        store.outside("DROP TABLE item", "DROP TABLE shelf")
        store.create(chance.choice(["CASCADE", "SET NULL"]))
        made, undone = schema(chance, store.vendor)
        store.outside(*made)
        try:
            store.sql("INSERT INTO item (sku, shelf_id) VALUES ('bowl', 1)")
            for step in range(STEPS):
                try:
                    if step >= WITH_TRIGGERS and chance.random() < 0.8:
                        self.outside(statement(chance, store.server))
                    else:
                        self.transaction(1) if chance.random() < 0.3 else self.write()
                except ERRORS as error:
                    cause = error.__cause__
                    self.transcript.append((type(error), type(cause), str(cause)))
                self.transcript.append(sorted(store.outside("SELECT * FROM item")))
                self.read()
                self.check()
        finally:
            store.outside(*undone)
        return self.transcript

    def write(self):
        self.transcript += [
            write(self.chance, self.store),
            self.store.sql(STATE[self.store.vendor]),
        ]

    def read(self):
        """Through the ORM, so from the cache where queries are cached."""
        store = self.store
        self.transcript += map(store.price, IDS)
        self.transcript += [store.prices(sku=sku) for sku in SKUS[:3]]
        self.transcript += [store.items(shelf_id=1), store.items(shelf_id=2, tenant="north")]

    def transaction(self, depth):
        chance = self.chance
        with contextlib.suppress(KeyError), self.store.transaction():
            for _ in range(chance.randint(1, 3)):
                self.transaction(depth - 1) if depth and chance.random() < 0.3 else self.write()
                self.read()
                self.check(chance.randrange(len(self.queries)))
            if chance.random() < 0.3:
                raise KeyError


class WatchedRun(Run):
    def __init__(self, store, seed, fleet):
        super().__init__(store, seed)
        self.fleet, self.counts = fleet, Counter()
        self.invalidator = watcher = store.watch(fleet.here, outbox=True, relay_every="1h")
        for model in (store.Item, store.Shelf):
            watcher.track(model) if seed % 2 else watcher.cache_queries(model)
        self.readers = [self.reader(fleet.products, *each) for each in enumerate(self.queries)]
        if seed % 2:
            self.add_rules()

    def add_rules(self):
        """Their readers are on a node that sees no SQL, so only the rules keep them right."""
        here, there, item = self.fleet.here, self.fleet.there, self.store.Item
        self.invalidator.track(item, here.namespace("id"), key="id")
        self.invalidator.track(item, here.namespace("sku"), key="sku", tags=lambda tenant: tenant)
        for column, values in (("id", IDS), ("sku", SKUS)):
            for value in values:
                sql = f"SELECT * FROM item WHERE {column} = {value!r}"
                self.readers.append(self.reader(there.namespace(column), value, sql))
        for tenant in TENANTS:
            sql = f"SELECT * FROM item WHERE tenant = {tenant!r}"
            self.readers.append(self.reader(here.namespace("tenant"), tenant, sql, tags=tenant))

    def reader(self, namespace, key, sql, **options):
        def load(_):
            self.counts["loads"] += 1
            return self.rows(sql)

        return sql, lambda: namespace.get_or_load(key, load, **options)

    def outside(self, sql):
        super().outside(sql)
        self.invalidator.relay()

    def install_triggers(self):
        self.invalidator.install_triggers()

    def check(self, number=None):
        if number is not None:
            sql, cached = self.readers[number]
            assert cached() == self.rows(sql), sql
            return
        assert self.fleet.there.catch_up()
        self.invalidator._tracker.conflicts.clear()  # Or queries would pass the cache by for long.
        for sql, cached in self.readers:
            self.counts["reads"] += 1
            assert cached() == sorted(self.store.outside(sql), key=repr), (
                sql,
                self.transcript[-4:],
            )


@pytest.mark.parametrize("seed", range(int(os.environ.get("TIERED_SQL_SEEDS", "2"))))
@on("sqlalchemy", "django", "mariadb")
def test_watching_changes_nothing_and_no_read_is_stale(store, fleet, seed):
    unwatched = Run(store, seed).play()
    watched = WatchedRun(store, seed, fleet)
    assert watched.play() == unwatched
    assert seed % 2 or fleet.here.namespace("sql.item").stats().local_hits > STEPS
    assert watched.counts["loads"] < 0.7 * watched.counts["reads"]
