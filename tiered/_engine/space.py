"""A namespace's state on one node, and the rules that turn its values into entries."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from tiered._base.errors import EncodeError
from tiered._config.settings import NamespaceSettings
from tiered._config.units import seconds
from tiered._engine import stats
from tiered._engine.hooks import Guard
from tiered._engine.loading.flights import Ending, Flight
from tiered._engine.loading.limits import Limits, Pace
from tiered._keys.text import key_text
from tiered._local.entry import Entry
from tiered._local.tier import LocalTier
from tiered._shared.events import Change, Kind, group_of
from tiered._values.coder import Coder

if TYPE_CHECKING:
    from tiered._engine.node import Node

MAX_TAGS = 10_000
# Stands for "the namespace's own ttl", since None means "no ttl".
OWN_TTL: Any = ...


class Parcel(NamedTuple):
    """A value made ready for both tiers."""

    payload: bytes
    held: Any
    thaw: Callable[[Any], Any] | None
    size: int
    # Zero or less: it is shared with the callers who wait for it, and not stored.
    ttl: float
    tags: tuple[str, ...]


def tag_texts(tags: Iterable[Any] | None) -> tuple[str, ...]:
    """A lone string is one tag, not one a letter."""
    return (key_text(tags),) if isinstance(tags, str) else tuple(map(key_text, tags or ()))


class Space:
    def __init__(self, node: Node, name: str, settings: NamespaceSettings) -> None:
        self.node = node
        self.name = name
        self.settings = settings
        self.prefix = node.entry_prefix(name)
        self.shared = settings.tiers != "local"
        self.stale_ttl = math.inf if settings.stale_ttl is None else settings.stale_ttl
        self.cleared = group_of(Kind.CLEAR, name)
        self.absents_cleared = group_of(Kind.CLEAR_ABSENT, name)
        size = 0 if settings.tiers == "redis" else settings.local_size
        self.local = LocalTier(size, settings.local_bytes, node.clock)
        self.coder = self._coder(settings.type)
        # A decorator replaces it with its own.
        self.key_text: Callable[[Any], str] = key_text
        self.guard: Guard | None = None
        # Whether reads use the tiers: by the settings, and unless an operator has said otherwise.
        self.enabled = settings.enabled and node.settings.enabled
        self.bypassed = False
        # What has been logged once already.
        self.reported: set[str] = set()
        self.begin_process()

    def begin_process(self) -> None:
        """Set up all that a forked child must not inherit."""
        self.flights: dict[str, Flight] = {}
        # The keys with a background reload under way or backing off, and until when at most.
        self.reloading: dict[str, float] = {}
        # The keys whose reload ended with its event loop: the next caller loads them itself.
        self.cut_short: dict[str, None] = {}
        self.limits = Limits(self.node, self.settings)
        self.pace = Pace(self.settings.outage_refresh_rate)
        self.counters = stats.Counters()
        self.local.hits, self.local.evictions = 0.0, 0

    def declare(self, annotation: Any) -> None:
        """Take a decorated function's return annotation as the type, unless one was given."""
        if self.settings.type is None:
            self.coder = self._coder(annotation)

    def rejects(self, text: str) -> bool:
        """Whether the Bloom filter answers this read, with no need to start a flow."""
        local = self.local
        if self.guard and local.clock() < local.open_until and self.guard.excludes(text):
            self.counters.reads[stats.BLOOM_REJECTION] += 1
            return True
        return False

    def wrap(self, key: Any, value: Any, tags: tuple[str, ...], ttl: Any = OWN_TTL) -> Parcel:
        """Runs the user's callables. Raises EncodeError."""
        settings = self.settings
        packed = (b"", None, None, 0) if value is None else self.coder.pack(value)
        if settings.tags:
            try:
                tags += tag_texts(settings.tags(key, value))
            except Exception:
                if value is not None:  # Most such callables are not written for absents.
                    raise
        if len(tags) > MAX_TAGS:
            raise EncodeError(f"an entry may have {MAX_TAGS} tags, and this one has {len(tags)}")
        if ttl is OWN_TTL:
            ttl = settings.absent_ttl if value is None else settings.ttl
            if callable(ttl):
                ttl = ttl(value)
                if ttl is not None and not (isinstance(ttl, int | float) and ttl <= 0):
                    ttl = seconds(ttl, "the result of the ttl function")
        if ttl is None:
            return Parcel(*packed, math.inf, tags)
        return Parcel(*packed, ttl * (1 - settings.jitter * self.node.host.random.random()), tags)

    def entry(
        self, held: Any, thaw: Any, size: int, born: float, expires: float, now: float
    ) -> Entry:
        settings = self.settings
        fresh_until = expires
        if settings.refresh_ahead and expires < math.inf:
            fresh_until = born + (expires - born) * settings.refresh_ahead
        if settings.local_ttl and now + settings.local_ttl < expires:
            expires = now + settings.local_ttl
            fresh_until = min(fresh_until, expires)
        return Entry(held, thaw, size, born, fresh_until, expires)

    def keep(self, text: str, alias: Hashable, entry: Entry, tags: tuple[str, ...]) -> None:
        """Under the node's lock."""
        if self.cut_short:
            self.cut_short.pop(text, None)
        if self.local.max_entries:
            if tags:
                entry.tags = self.node.tags.attach(tags)
            self.local.put(text, alias, entry)

    def end_flight(self, text: str, flight: Flight, outcome: Entry | Exception | Ending) -> bool:
        """Under the node's lock. Returns whether no invalidation has unregistered the flight."""
        flight.outcome = outcome
        if flight.signal:
            flight.signal.fire()
        registered = self.flights.get(text) is flight
        if registered:
            del self.flights[text]
        return registered

    def revoke(self, text: str | None = None) -> None:
        """Unregister one key's flight, or all."""
        if text is None:
            self.flights = {}
        else:
            self.flights.pop(text, None)

    def apply(self, change: Change, *, repeated: bool) -> None:
        """Under the node's lock.

        A repeated change was applied in an earlier epoch. The values carried over from there are
        newer than it, and the fleet needs them; only those read since may be older.
        """
        local = self.local
        if change.kind is Kind.KEY:
            leases = self.node.leases
            for text in change.names:
                self.revoke(text)
                entry = local.peek(text)
                if entry and not (repeated and entry.doubted_until is not None):
                    local.drop(text)
                if leases.watched:
                    leases.wake(self.prefix + text.encode())
            return
        self.revoke()
        if repeated and change.kind is Kind.CLEAR:
            for text, entry in local:
                if entry.doubted_until is None:
                    local.drop(text)
        else:
            local.clear(absent_only=change.kind is Kind.CLEAR_ABSENT)

    def doubt(self, *, carry: bool) -> None:
        """Under the node's lock: turn every entry stale, as any may have been invalidated."""
        node = self.node
        self.revoke()
        vouched_until = min(node.clock(), node.trusted_until)
        for text, entry in self.local:
            if entry.doubted_until is None:
                entry.fresh_until = min(entry.expires, max(vouched_until, entry.born))
                entry.doubted_until = node.breaker.stand_in_until(text) if carry else -math.inf
            elif not carry:
                entry.doubted_until = -math.inf

    def report_once(self, kind: str, message: str) -> None:
        if kind not in self.reported:
            self.reported.add(kind)
            self.node.alerts.emit(kind, logging.WARNING, message, self.name)

    def stats(self) -> stats.Stats:
        counters, local = self.counters, self.local
        reads = counters.reads
        return stats.Stats(
            local_hits=reads[stats.LOCAL_HIT] + int(local.hits),
            redis_hits=reads[stats.REDIS_HIT],
            stale_served=reads[stats.STALE_SERVED],
            bloom_rejections=reads[stats.BLOOM_REJECTION],
            shared=reads[stats.SHARED],
            misses=reads[stats.MISS],
            **{name: getattr(counters, name) for name in counters.__slots__ if name != "reads"},
            evictions=local.evictions,
            local_entries=len(local),
            local_bytes=local.bytes,
        )

    def _coder(self, annotation: Any) -> Coder:
        return Coder(annotation, self.settings.codec, copy=self.settings.copy, shared=self.shared)
