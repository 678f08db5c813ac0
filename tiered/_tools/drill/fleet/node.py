"""One node's process. It serves its share of the workload and records all that it sees.

The conductor sends a Brief, the expected start (to warm up for), and the true start. The node
answers None, None and its History.
"""

import gc
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from tiered._base.errors import Overloaded
from tiered._tools.drill.fleet.lifetimes import Expiry, Lifetimes
from tiered._tools.drill.fleet.shop import DatabaseError, Product, Shop
from tiered._tools.drill.fleet.stored_calls import StoredCalls
from tiered._tools.drill.fleet.subjects import Subject
from tiered._tools.drill.fleet.workload import PlannedCall, Surge, schedule
from tiered._tools.drill.history import (
    ABSENT,
    Failure,
    History,
    Load,
    RecordedRead,
    RecordedWrite,
    Sample,
    digest,
)
from tiered._tools.drill.plan import Plan
from tiered._tools.drill.tuning import Tuning

_THREADS = 512
_SAMPLE_EVERY = 0.02
_WARM_BATCH = 1000
_BACKLOG = 10.0
"""A request that finds no thread for this long has failed: its user has left."""


class Brief(NamedTuple):
    subject: type[Subject]
    number: int
    url: str
    directory: Path
    plan: Plan
    tuning: Tuning
    surge: Surge | None
    expiry: Expiry | None
    patience: float
    """How long after the workload to wait for the node to recover."""


class Worker:
    def __init__(self, brief: Brief) -> None:
        self.history = History()
        self._brief, self._number = brief, brief.number
        self._shop = Shop(brief.directory, brief.plan)
        settings = brief.tuning.effective()[1]
        ttl = settings.ttl if isinstance(settings.ttl, float) else 86_400.0
        self._lifetimes = Lifetimes(brief.plan, brief.expiry, ttl)
        self._absent_ttl = settings.absent_ttl
        self._subject = brief.subject(brief.url, brief.tuning, self._lifetimes, self._shop)
        self._requests = list(schedule(brief.plan, brief.number, brief.surge))
        self._reading = threading.local()
        self._stored = StoredCalls(self._subject, brief.plan, brief.number)
        self.history.stored = self._stored.calls

    def warm(self, expected_start: float) -> None:
        """Read every key once, the hottest last, so that a small local tier keeps those."""
        self._lifetimes.start = expected_start
        keys = range(self._brief.plan.keys)[::-1]
        for first in range(0, len(keys), _WARM_BATCH):
            self._subject.warm(list(keys[first : first + _WARM_BATCH]), self._load_for_free)
        self._stored.log_in()

    def serve(self, start: float) -> None:
        self._lifetimes.start, self._lifetimes.warming = start, False
        done = threading.Event()
        monitor = threading.Thread(target=self._monitor, args=[done], daemon=True)
        monitor.start()
        with ThreadPoolExecutor(_THREADS) as pool:
            stored = pool.submit(self._stored.run, start + self._brief.plan.duration)
            for request in self._requests:
                time.sleep(max(start + request.due - time.monotonic(), 0))
                self.history.lags.append(time.monotonic() - start - request.due)
                pool.submit(self._handle, request, start + request.due)
        stored.result()
        deadline = time.monotonic() + self._brief.patience
        while time.monotonic() < deadline:
            sample = self._sample()
            if sample.state != "outage" and not sample.pending:
                break
            time.sleep(_SAMPLE_EVERY)
        self._stored.look()
        done.set()
        monitor.join()

    def _handle(self, request: PlannedCall, due: float) -> None:
        try:
            if request.write:
                self._write(request.key)
            else:
                self._read(request.key, due)
        except BaseException:  # With a record missing, the checker would judge another history.
            logging.exception("The drill could not record a request")
            os._exit(1)

    def _read(self, key: int, due: float) -> None:
        began = time.monotonic()
        read = RecordedRead(self._number, key, due, began, began)
        self.history.reads.append(read)
        if began - due > _BACKLOG:
            read.failure = Failure("Backlog", f"no thread was free for {_BACKLOG:g} s", True)
            return
        self._reading.now = read
        try:
            value, read.source, read.stale = self._subject.read(key, self._load)
        except Exception as error:
            value, read.failure = None, _failure(error)
        read.ended = time.monotonic()
        self._reading.now = None
        if read.stale:
            self._sample()  # So that no outage is too short to be on record.
        if value is not None:
            read.digest = digest(value)
            read.version = value.get("version", -1) if isinstance(value, dict) else -1
            if isinstance(value, dict) and self._subject.isolates_values:
                value["cents"] = "changed by another caller"

    def _write(self, key: int) -> None:
        try:
            version = self._shop.update(key)
        except DatabaseError:
            return
        committed, delivered, failure = time.monotonic(), False, None
        try:
            delivered = self._subject.invalidate(key)
        except Exception as error:
            failure = _failure(error)
        write = RecordedWrite(
            self._number, key, version, committed, time.monotonic(), delivered, failure
        )
        self.history.writes.append(write)

    def _load(self, key: int) -> Product | None:
        read = getattr(self._reading, "now", None)
        asked = read.began if read and read.key == key else None
        began, version = time.monotonic(), None
        try:
            product = self._shop.find(key)
            version = product["version"] if product else ABSENT
            return product
        finally:
            self._note_load(key, asked, began, version)

    def _load_for_free(self, keys: Sequence[int]) -> dict[int, Product]:
        began = time.monotonic()
        products = {key: product for key in keys if (product := self._shop.peek(key))}
        for key, product in products.items():
            self._note_load(key, began, began, product["version"])
        return products

    def _note_load(self, key: int, asked: float | None, began: float, version: int | None) -> None:
        ttl = self._absent_ttl if version == ABSENT else self._lifetimes.at_most(key)
        load = Load(self._number, key, asked, began, time.monotonic(), version, ttl)
        self.history.loads.append(load)

    def _monitor(self, done: threading.Event) -> None:
        self._sample()
        while not done.wait(_SAMPLE_EVERY):
            self._sample()

    def _sample(self) -> Sample:
        began = time.monotonic()
        state, pending = self._subject.health()
        sample = Sample(self._number, began, time.monotonic(), state, pending)
        self.history.samples.append(sample)
        return sample


def _failure(error: Exception) -> Failure:
    return Failure(type(error).__name__, str(error), isinstance(error, DatabaseError | Overloaded))


def _run(conductor: Connection) -> None:
    node = Worker(conductor.recv())
    conductor.send(None)
    node.warm(conductor.recv())
    gc.freeze()  # A full collection of what the drill itself holds would count as latency.
    conductor.send(None)
    node.serve(conductor.recv())
    conductor.send(node.history)
    conductor.poll(None)  # Its leaving must not disturb the nodes that still run.


def main() -> None:
    """Forks a node for each pipe. A SIGTERM to the process group ends them all."""
    pipes = [Connection(int(descriptor)) for descriptor in sys.argv[1:]]
    while pipes:
        with pipes.pop() as pipe:
            if not os.fork():
                pipes.clear()  # Closes the others, or the conductor would miss their nodes' death.
                try:
                    _run(pipe)
                except Exception:
                    logging.exception("The node failed")
                os._exit(1)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # To wait for them, and leave no zombie.
    for _ in sys.argv[1:]:
        os.wait()
    os._exit(0)
