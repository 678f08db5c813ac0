"""The origin: a SQLite shop that is as slow and as small as the plan says, for the whole fleet."""

import fcntl
import os
import random
import sqlite3
import struct
import threading
import time
from pathlib import Path
from typing import Any

from tiered._tools.drill.history import Version, digest
from tiered._tools.drill.plan import Plan

Product = dict[str, Any]

POOL_TIMEOUT = 1.0
"""How long a query waits for its turn before it fails, as it would for a pooled connection."""

_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE products (id INTEGER PRIMARY KEY, version INTEGER, cents INTEGER, description TEXT);
CREATE TABLE history (id INTEGER, version INTEGER, digest INTEGER, began REAL);
"""
_TIME = struct.Struct("d")


class DatabaseError(Exception):
    """The database is down, or too busy."""


class Shop:
    """One process's connection to the shop in `directory`."""

    def __init__(self, directory: Path, plan: Plan) -> None:
        self._plan = plan
        # All nodes' queries stand in one queue. This file holds the time of the next free turn.
        self._queue = os.open(directory / "queue", os.O_RDWR | os.O_CREAT)
        self._queue_lock = threading.Lock()
        # The database is down while this file exists.
        self.down = directory / "down"
        self.path = directory / "shop.db"
        self._reader, self._writer = self.connect(), self.connect()
        self._read_lock, self._write_lock = threading.Lock(), threading.Lock()

    def connect(self) -> sqlite3.Connection:
        made = sqlite3.connect(self.path, timeout=30, isolation_level=None, check_same_thread=False)
        made.execute("PRAGMA synchronous = OFF")
        return made

    def stock(self) -> None:
        """Create the tables, with products 0 to `keys` - 1."""
        self._writer.executescript(_SCHEMA)
        with self._write_lock, self._writer:
            self._writer.execute("BEGIN IMMEDIATE")
            for key in range(self._plan.keys):
                self._store(key, 1)

    def find(self, key: int) -> Product | None:
        """Wait for a turn, read the row, and take the query's latency to hand it back."""
        self._check_up()
        wait = self._take_turn()
        time.sleep(min(wait, POOL_TIMEOUT))
        if wait > POOL_TIMEOUT:
            raise DatabaseError(f"the database had no free connection for {POOL_TIMEOUT:g} s")
        product = self.peek(key)
        time.sleep(self._plan.origin_latency)
        return product

    def peek(self, key: int) -> Product | None:
        """The row, at no cost: for warming a cache before the drill."""
        with self._read_lock:
            rows = self._reader.execute("SELECT * FROM products WHERE id = ?", (key,)).fetchall()
        return _product(*rows[0]) if rows else None

    def keys(self) -> list[int]:
        with self._read_lock:
            return [key for (key,) in self._reader.execute("SELECT id FROM products")]

    def update(self, key: int) -> int:
        """Change or insert a product, commit, and return its new version."""
        self._check_up()
        with self._write_lock, self._writer:
            self._writer.execute("BEGIN IMMEDIATE")
            query = "SELECT coalesce(max(version), 0) + 1 FROM products WHERE id = ?"
            [(version,)] = self._writer.execute(query, (key,)).fetchall()
            self._store(key, version)
        return int(version)

    def versions(self) -> list[Version]:
        with self._read_lock:
            return [Version(*row) for row in self._reader.execute("SELECT * FROM history")]

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
        os.close(self._queue)

    def _store(self, key: int, version: int) -> None:
        dice = random.Random(f"{key}/{version}")
        size = self._plan.value_size
        row = (key, version, dice.randrange(100, 100_000), dice.randbytes(size).hex()[:size])
        record = (key, version, digest(_product(*row)), time.monotonic())
        self._writer.execute("REPLACE INTO products VALUES (?, ?, ?, ?)", row)
        self._writer.execute("INSERT INTO history VALUES (?, ?, ?, ?)", record)

    def _check_up(self) -> None:
        if self.down.exists():
            raise DatabaseError("the database is down")

    def _take_turn(self) -> float:
        """The seconds until the caller's turn. A turn that is too far off is not taken."""
        with self._queue_lock:  # flock tells processes apart, but not threads.
            fcntl.flock(self._queue, fcntl.LOCK_EX)
            [free] = _TIME.unpack(os.pread(self._queue, _TIME.size, 0) or _TIME.pack(0))
            now = time.monotonic()
            if (wait := max(free - now, 0.0)) <= POOL_TIMEOUT:
                os.pwrite(self._queue, _TIME.pack(now + wait + 1 / self._plan.origin_capacity), 0)
            fcntl.flock(self._queue, fcntl.LOCK_UN)
        return float(wait)


def _product(key: int, version: int, cents: int, description: str) -> Product:
    # In alphabetical order, so that a codec that sorts its keys gives the same digest.
    return {"cents": cents, "description": description, "id": key, "version": version}
