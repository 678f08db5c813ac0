"""The origin: a SQLite shop that is as slow and as small as the plan says, for the whole fleet."""

import fcntl
import os
import random
import sqlite3
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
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
_GATE = struct.Struct("dq?")


class DatabaseError(Exception):
    """The database is down, or too busy."""


@dataclass
class _Gate:
    """The one queue that all nodes' queries stand in, kept in a file that they lock."""

    next_turn: float
    queries: int
    down: bool


class Shop:
    """One process's connection to the shop in `directory`."""

    def __init__(self, directory: Path, plan: Plan) -> None:
        self._plan = plan
        self._gate_file = os.open(directory / "gate", os.O_RDWR | os.O_CREAT)
        self._gate_lock = threading.Lock()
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
        with self._transaction():
            for key in range(self._plan.keys):
                self._store(key, 1)

    def find(self, key: int) -> Product | None:
        """Wait for a turn, read the row, and take the query's latency to hand it back."""
        with self._gate() as gate:
            gate.queries += 1
            now = time.monotonic()
            down, wait = gate.down, max(gate.next_turn - now, 0)
            if not down and wait <= POOL_TIMEOUT:
                gate.next_turn = now + wait + 1 / self._plan.origin_capacity
        if down:
            raise DatabaseError("the database is down")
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
        with self._gate() as gate:
            if gate.down:
                raise DatabaseError("the database is down")
        with self._transaction():
            query = "SELECT coalesce(max(version), 0) + 1 FROM products WHERE id = ?"
            [(version,)] = self._writer.execute(query, (key,)).fetchall()
            self._store(key, version)
        return int(version)

    def versions(self) -> list[Version]:
        with self._read_lock:
            return [Version(*row) for row in self._reader.execute("SELECT * FROM history")]

    def queries(self) -> int:
        """How many queries the whole fleet has sent."""
        with self._gate() as gate:
            return gate.queries

    def set_down(self, down: bool) -> None:
        with self._gate() as gate:
            gate.down = down

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
        os.close(self._gate_file)

    def _store(self, key: int, version: int) -> None:
        dice = random.Random(f"{key}/{version}")
        size = self._plan.value_size
        row = (key, version, dice.randrange(100, 100_000), dice.randbytes(size).hex()[:size])
        record = (key, version, digest(_product(*row)), time.monotonic())
        self._writer.execute("REPLACE INTO products VALUES (?, ?, ?, ?)", row)
        self._writer.execute("INSERT INTO history VALUES (?, ?, ?, ?)", record)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._write_lock, self._writer:
            self._writer.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _gate(self) -> Iterator[_Gate]:
        with self._gate_lock:  # flock tells processes apart, but not threads.
            fcntl.flock(self._gate_file, fcntl.LOCK_EX)
            try:
                stored = os.pread(self._gate_file, _GATE.size, 0) or bytes(_GATE.size)
                gate = _Gate(*_GATE.unpack(stored))
                yield gate
                os.pwrite(self._gate_file, _GATE.pack(*astuple(gate)), 0)
            finally:
                fcntl.flock(self._gate_file, fcntl.LOCK_UN)


def _product(key: int, version: int, cents: int, description: str) -> Product:
    # In alphabetical order, so that a codec that sorts its keys gives the same digest.
    return {"cents": cents, "description": description, "id": key, "version": version}
