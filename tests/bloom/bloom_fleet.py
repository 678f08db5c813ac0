"""A table that processes share, and nodes in processes of their own."""

import multiprocessing
import sqlite3
import threading
from contextlib import closing

from tiered import Bloom, Cache

WAIT = 20


class Table:
    """The origin. It also records each `keys()` call, whichever process made it."""

    def __init__(self, path):
        self.path = path
        # A scan that has read its rows waits here while `paused` is set.
        self.paused = False
        self.reached, self.released = threading.Event(), threading.Event()
        self.loads = []

    def create(self, keys):
        self._run("create table items (id integer primary key)")
        self._run("create table scans (id integer primary key)")
        self.insert(*keys)
        return self

    def _run(self, sql, *rows):
        with closing(sqlite3.connect(self.path, timeout=WAIT)) as database, database:
            database.execute("pragma synchronous = off")
            if len(rows) > 1:
                return database.executemany(sql, rows)
            return database.execute(sql, *rows).fetchall()

    def insert(self, *keys):
        self._run("insert into items values (?)", *((key,) for key in keys))

    def delete(self, key):
        self._run("delete from items where id = ?", (key,))

    @property
    def scans(self):
        return self._run("select count(*) from scans")[0][0]

    def keys(self):
        self._run("insert into scans default values")
        rows = self._run("select id from items")
        if self.paused:
            self.paused = False
            self.reached.set()
            self.released.wait(WAIT)
        for (key,) in rows:
            yield key

    def load(self, key):
        self.loads.append(key)
        return f"item {key}" if self._run("select 1 from items where id = ?", (key,)) else None

    def guarded(self, cache, capacity=10_000, error_rate=1e-6, **options):
        return cache.namespace("items", bloom=Bloom(self.keys, capacity, error_rate, **options))


def rejected(namespace, keys):
    """The keys that the filter turns away. Loads and stores nothing."""
    return [key for key in keys if namespace.lookup(key).source == "bloom"]


def _serve(pipe, url, path):
    with Cache(url, redis_timeout=5) as cache:
        items = Table(path).guarded(cache)
        while (keys := pipe.recv()) is not None:
            assert cache.catch_up()
            assert items.bloom.wait_ready(WAIT)
            pipe.send(rejected(items, keys))


class Remote:
    """A guarded node in another interpreter, which has a hash seed of its own."""

    def __init__(self, url, table):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["pytest", "redis", "tiered"])
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, url, table.path), daemon=True)
        self.process.start()
        theirs.close()

    def rejected(self, keys):
        """Once it has caught up and has a filter."""
        self._pipe.send(list(keys))
        assert self._pipe.poll(2 * WAIT)
        return self._pipe.recv()

    def close(self):
        self.process.kill()
        self.process.join()
        self._pipe.close()
