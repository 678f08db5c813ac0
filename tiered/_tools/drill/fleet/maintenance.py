"""What a hosted Redis goes through as a matter of routine. None of it loses data."""

import socket
import time
from contextlib import suppress

import redis

from tiered._rig.replication import replicable_server, wait_for_copy
from tiered._rig.waiting import PATIENCE, wait_until
from tiered._tools.drill.fleet.faults import Fault
from tiered._tools.drill.history import History
from tiered._tools.drill.spans import Span

_BETWEEN_BREAKS = 1.5
"""Seconds at least. A node that has not yet come back from one break cannot witness the next."""


class Maintenance(Fault):
    def build(self) -> str:
        self.server, self._replica = (
            self.stage.resources.enter_context(replicable_server(None, None)) for _ in range(2)
        )
        return self.server.url

    def strike(self) -> None:
        events = (self._back_up, self._restart, self._add_replica, self._fail_over)
        for step in self.stage.through_fault(len(events)):
            events[step]()

    def review(self, history: History, window: Span) -> None:
        reads = sum(read.due > self.cuts[-1].ended for read in history.reads)
        self.prove(reads, f"{reads:,} reads came after that")

    def _back_up(self) -> None:
        """As `redis-cli --rdb` does: it poses as a replica, which changes the replication id."""
        with (
            socket.create_connection((self.server.host, self.server.port), PATIENCE) as link,
            link.makefile("rb") as replies,
        ):
            link.sendall(b"SYNC\r\n")
            size = int(next(line for line in replies if line.strip()).removeprefix(b"$"))
            self.prove(replies.read(size), f"a backup of {size:,} bytes was taken")

    def _restart(self) -> None:
        with self.cutting():
            with suppress(redis.ConnectionError):
                self.server.call("SHUTDOWN", "SAVE")
            wait_until(lambda: not self.server.pid, "Redis to shut down")
            self.server.start((self.server.directory / "dump.rdb").read_bytes())
        keys = int(self.server.info()["rdb_last_load_keys_loaded"])
        self.prove(keys, f"Redis restarted with its {keys:,} keys")

    def _add_replica(self) -> None:
        self._replica.call("REPLICAOF", self.server.host, self.server.port)
        wait_for_copy(self.server, self._replica)
        self.prove(self._replica.call("DBSIZE"), "a first replica copied them")

    def _fail_over(self) -> None:
        """Behind one address, which the new primary takes over from the old one.

        FAILOVER holds writes until the replica's next report, which may be a second away.
        """
        self.stage.until(self.cuts[-1].ended - self.stage.start + _BETWEEN_BREAKS)
        successor, began = self._replica.info()["run_id"], time.monotonic()
        with self.cutting():
            self.server.call("FAILOVER")
            wait_until(lambda: self._replica.call("ROLE")[0] == "master", "the failover")
            self.server.kill()
            self._replica.call("CONFIG", "SET", "port", self.server.port)
        took = time.monotonic() - began
        self.prove(
            self.server.info()["run_id"] == successor,
            f"it took the primary's place in {took * 1000:.0f} ms",
        )
