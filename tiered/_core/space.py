"""A namespace's state on one node, and the rules that turn its values into entries."""

import logging
import math
from collections.abc import Callable, Hashable, Iterable
from itertools import islice
from random import Random
from typing import Any

import msgspec

from tiered._base.errors import EncodeError
from tiered._base.interrupts import reraise_interrupt
from tiered._config.settings import NamespaceSettings
from tiered._config.units import seconds
from tiered._core import stats
from tiered._core.alerts import Alerts
from tiered._core.flights import Flights
from tiered._core.hooks import Guard
from tiered._core.local.entry import Entry
from tiered._core.local.tags import Tags
from tiered._core.local.tier import LocalTier
from tiered._core.targets import ANY_TAG, covering, input_tag, version_tag
from tiered._keys.text import key_text, key_texts, unsealed
from tiered._store import record
from tiered._store.events import EVERY_TAG, KEY, Cause, Change, Kind, Target
from tiered._store.floors import group_of
from tiered._store.protocol import Put
from tiered._store.record import COUNTABLE, COUNTER, STORED, Record
from tiered._values.coder import Coder, Raised

MAX_TAGS = 10_000
# Stands for "the namespace's own ttl", since None means "no ttl".
OWN_TTL: Any = ...
# Redis keeps an entry with no ttl this long, so that what no one reads goes in the end.
LONGEST_STAY = 30 * 86_400.0


class Parcel(msgspec.Struct, gc=False):
    """A value made ready for both tiers."""

    payload: bytes
    held: Any
    thaw: Callable[[Any], Any] | None
    size: int
    kind: int
    ttl: float
    tags: tuple[str, ...]
    context: str = ""

    @property
    def local_only(self) -> bool:
        """Whether the value must stay out of Redis, as a pickle that cannot be signed does."""
        return bool(self.kind & 1) and not self.payload

    def last(self, ttl: float | None) -> None:
        """Take the ttl that a call gave its load. An absent never lasts longer than its own."""
        given = math.inf if ttl is None else ttl
        if self.kind & 1:
            self.kind, self.ttl = record.VALUE, given
        else:
            self.ttl = min(self.ttl, given)


def tag_texts(tags: Iterable[Any] | None, most: int | None = MAX_TAGS) -> tuple[str, ...]:
    """A lone string is one tag, not one a letter. A tuple is one tag, and so is each member."""
    if isinstance(tags, str):
        return (unsealed(key_text(tags)),)
    given = (*tags, tags) if isinstance(tags, tuple) and tags else tags or ()
    texts = tuple(map(unsealed, map(key_text, islice(given, most and most + 1))))
    if most and len(texts) > most:
        raise EncodeError(f"an entry may have {most} tags, and this one has more")
    return texts


class Space:
    def __init__(
        self,
        name: str,
        prefix: bytes,
        settings: NamespaceSettings,
        local: LocalTier,
        alerts: Alerts,
        chance: Random,
        secrets: tuple[bytes, ...],
        *,
        enabled: bool,
    ) -> None:
        self.name = name
        self.prefix = prefix
        self.settings = settings
        self.local = local
        self._alerts = alerts
        self._chance = chance
        self._secrets = secrets
        self.shared: bool = settings.tiers != "local"
        self.stale_ttl: float = math.inf if settings.stale_ttl is None else settings.stale_ttl
        # No entry that got its ttl from the namespace outlives this, whoever wrote it.
        self.longest_ttl: float = settings.ttl if isinstance(settings.ttl, float) else math.inf
        self._kept_stale = min(self.stale_ttl, LONGEST_STAY) if settings.serves_expired else 0
        self.detaches_loads = settings.detaches_loads
        self.asks_ttl = callable(settings.ttl)
        # Whether an entry's times differ from those that its ttl gives.
        self.retimes = bool(settings.refresh_ahead or settings.local_ttl)
        self.cleared = group_of(Kind.CLEAR, name)
        self.absents_cleared = group_of(Kind.CLEAR_ABSENT, name)
        self.coder = self._coder(settings.type)
        # What the payloads of this version begin with.
        self.version = b"" if settings.version is None else record.version_prefix(settings.version)
        # Whether a hit has to ask for its caller's context.
        self.varies = settings.vary_by is not None
        # Weak references to the decorators' `tags=` functions.
        self.taggers: list[Callable[[], Callable[[Any], tuple[str, ...]] | None]] = []
        # A decorator replaces these with its own.
        self.key_text: Callable[[Any], str] = key_text
        self.key_texts: Callable[[Iterable[Any]], list[str]] = key_texts
        # Tells whether the namespace's cached function can have a key with this text.
        self.key_fits: Callable[[str], bool] | None = None
        # Whether that function may have an argument that is named like a secret.
        self.has_secrets = False
        self.guard: Guard | None = None
        # Whether reads use the tiers: by the settings, and unless an operator has said otherwise.
        self.enabled = self.in_use = enabled and bool(settings.enabled)
        self.bypassed = False
        # Serve whatever Redis kept through a restart or a failover, as a plain Redis cache does.
        self.needs_no_witness: bool = settings.survive_restarts
        # Whether a key is that of a session, which is as durable as a lock.
        self.is_session: Callable[[str], bool] = lambda text: False
        # No loader reads this namespace, so its loads cannot be part of a deadlock.
        self.outermost = False
        # What has been logged once already.
        self.reported: set[str] = set()
        self.flights = Flights()
        self.counters = stats.Counters()

    def begin_process(self) -> None:
        """Drop all that a forked child must not inherit."""
        self.flights.revoke()
        self.counters = stats.Counters()
        self.local.hits, self.local.evictions = 0.0, 0

    def declare(self, annotation: Any) -> None:
        """Take a decorated function's return annotation as the type, unless one was given."""
        if self.settings.type is None:
            self.coder = self._coder(annotation)

    def set_version(self, text: str) -> None:
        """From now on an entry in Redis of another version, or of none, is a miss."""
        self.version = record.version_prefix(f"{self.settings.version or ''}\n{text}")

    def begin_varying(self) -> None:
        """Under the node's lock."""
        self.varies = True
        self.local.unlink_all()

    def keep_private(self) -> None:
        """From now on values stay in this process. Invalidations still travel."""
        self.shared = False

    def bypass(self, on: bool) -> None:
        """Under the node's lock."""
        if on != self.bypassed:
            self.bypassed, self.in_use = on, self.enabled and not on
            self.local.hold("", 1 if on else -1)

    def rejects(self, text: str) -> bool:
        """Whether the Bloom filter answers this read, with no need to start a flow."""
        local, guard = self.local, self.guard
        clock = local.clock.now
        if guard is None or clock() >= local.health.trusted_until or not self.in_use:
            return False
        loading = local.loading
        if not guard.excludes(text) or (local.held and local.holds(text)) or loading():
            return False
        self.counters.reads[stats.BLOOM_REJECTION] += 1
        return True

    def names(self, texts: Iterable[str]) -> list[bytes]:
        """Of the keys' entries in Redis."""
        prefix = self.prefix
        return [prefix + text.encode() for text in texts]

    def as_inputs(self, texts: Iterable[str]) -> list[str]:
        """The tags of a value that is made from these keys."""
        tags = [input_tag(self.name, text) for text in texts]
        return [*tags, version_tag(self.name, self.version)] if self.version else tags

    def wrap(self, key: Any, value: Any, tags: tuple[str, ...], ttl: Any = OWN_TTL) -> Parcel:
        """Runs the user's callables. Raises EncodeError."""
        settings = self.settings
        if value is None:
            payload = record.ORDINARY_ABSENT if ttl is OWN_TTL else b""
            held, thaw, size, kind = None, None, 0, record.ABSENT
        else:
            payload, held, thaw, size = self.coder.pack(value)
            kind = record.ORDINARY_VALUE if ttl is OWN_TTL else record.VALUE
            if type(value) is Raised:
                value, thaw, kind = None, None, record.RAISED
        if settings.tags:
            tags += self.tags_of(key, value)
        if len(tags) > MAX_TAGS:
            raise EncodeError(f"an entry may have {MAX_TAGS} tags, and this one has {len(tags)}")
        if ttl is OWN_TTL:
            ttl = settings.absent_ttl if value is None else settings.ttl
            if callable(ttl):
                ttl = self.ttl_of(value)
            if ttl is not None:
                ttl *= 1 - settings.jitter * self._chance.random()
        return Parcel(payload, held, thaw, size, kind, math.inf if ttl is None else ttl, tags)

    def lifetime(self, value: Any) -> float | None:
        """By the namespace's ttl, with no jitter."""
        ttl = self.settings.ttl
        return self.ttl_of(value) if callable(ttl) else ttl

    def ttl_of(self, value: Any) -> float | None:
        """By the namespace's function."""
        assert callable(self.settings.ttl)
        ttl = self.settings.ttl(value)
        if ttl is None or (isinstance(ttl, int | float) and ttl <= 0):
            return ttl
        return seconds(ttl, "the result of the ttl function")

    def decorators_tags(self, key: Any) -> tuple[str, ...]:
        taggers = filter(None, (reference() for reference in self.taggers))
        return tuple(tag for tagger in taggers for tag in tagger(key))

    def tags_of(self, key: Any, value: Any) -> tuple[str, ...]:
        value = None if type(value) is Raised else value
        try:
            return tag_texts(self.settings.tags(key, value)) if self.settings.tags else ()
        except Exception as error:
            reraise_interrupt(error)
            if value is not None:  # Most such callables are not written for absents.
                raise
            return (ANY_TAG,)

    def entry(self, parcel: Parcel, born: float, now: float) -> Entry:
        """For the local tier."""
        expires, generation = now + parcel.ttl, self.local.generation
        tags = Tags(parcel.tags) if parcel.tags else None
        held, thaw, size = parcel.held, parcel.thaw, parcel.size
        entry = Entry(held, thaw, size, born, expires, expires, generation, tags, parcel.context)
        if not parcel.payload:
            entry.local_only = parcel.local_only
        if self.retimes:
            self.retime(entry, now)
        return entry

    def retime(self, entry: Entry, now: float) -> None:
        settings = self.settings
        if settings.refresh_ahead and entry.expires < math.inf:
            entry.fresh_until = entry.born + (entry.expires - entry.born) * settings.refresh_ahead
        if settings.local_ttl and now + settings.local_ttl < entry.expires:
            entry.expires = now + settings.local_ttl
            entry.fresh_until = min(entry.fresh_until, entry.expires)

    def put(self, parcel: Parcel, epoch: bytes, position: int, born: float) -> Put:
        """The entry for Redis. Its stamp is new, so a late release of the lease cannot match."""
        facts = (parcel.kind, epoch, position, born, born + parcel.ttl, parcel.tags)
        entry = Record(record.new_stamp(self._chance), 0.0, *facts, self.version + parcel.payload)
        entry.context = parcel.context
        return Put(record.pack(entry), self.stay(parcel.ttl))

    def stored(
        self,
        parcel: Parcel,
        epoch: bytes,
        position: int,
        born: float,
        event_id: bytes,
        stored_at: float,
        marks: int = 0,
    ) -> tuple[bytes, int]:
        """As `put`, for a value that was written and not loaded."""
        marks |= (
            STORED | COUNTABLE if type(parcel.held) is int and parcel.kind < COUNTER else STORED
        )
        stamp, payload = record.marked_stamp(marks, event_id), self.version + parcel.payload
        facts = (parcel.kind, epoch, position, born, born + parcel.ttl, parcel.tags, payload, marks)
        return record.pack(Record(stamp, -stored_at, *facts)), self.stay(parcel.ttl)

    def stay(self, ttl: float) -> int:
        """For how many milliseconds Redis keeps an entry with that ttl."""
        stay = ttl if ttl < math.inf else LONGEST_STAY
        return max(math.ceil((stay + self._kept_stale) * 1000), 1)

    def refuse_oversize(self) -> None:
        self.counters.uncacheable += 1
        cause = "a value was not stored in Redis: it is over the server's limit on a request"
        self.report_once("uncacheable", cause)

    def apply(self, change: Change, *, repeated: bool) -> None:
        """Drop the local values that the change covers. The caller holds the node's lock.

        A `repeated` change was already applied in an earlier epoch. Values carried over from that
        epoch are newer than the change and stay. Only values read since then can be older.
        """
        local = self.local
        if change.kind is Kind.KEY:
            for text in change.names if self.flights.open or local.has_any(change.names) else ():
                self.flights.revoke(text)
                entry = local.peek(text)
                if entry and (not repeated or entry.generation is local.generation):
                    local.drop(text)
            return
        self.flights.revoke()
        if repeated and change.kind is Kind.CLEAR:
            local.clear_generation()
        else:
            # `delete_pattern` ends with this cause. It cannot know which keys only the nodes hold.
            local.clear(
                absent_only=change.kind is Kind.CLEAR_ABSENT and change.cause != Cause.DELETE
            )

    def report_once(self, kind: str, message: str) -> None:
        if kind not in self.reported:
            self.reported.add(kind)
            self._alerts.emit(kind, logging.WARNING, message, self.name)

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
        settings = self.settings
        return Coder(
            annotation,
            settings.codec,
            copy=settings.copy,
            shared=self.shared,
            secrets=self._secrets,
            compress=settings.compress,
            on_local_only=None
            if settings.tiers == "redis"
            else lambda message: self.report_once("private", message),
        )


class Update(msgspec.Struct, eq=False):
    """A value that `set` was given, on its way to both tiers."""

    space: Space
    text: str
    alias: Hashable
    parcel: Parcel
    # When `set` was called.
    began: float
    # The suffix of its variant, if the namespace varies by context.
    suffix: str = ""
    # Its key, and its own entry, which differs for a variant.
    target: Target = EVERY_TAG
    entry: Target = EVERY_TAG

    def __post_init__(self) -> None:
        self.target = self.entry = KEY, self.space.name, self.text
        if self.suffix:
            self.entry = KEY, self.space.name, self.text + self.suffix

    def keep(self, now: float) -> None:
        """Under the node's lock."""
        space = self.space
        space.local.put(self.entry[2], self.alias, space.entry(self.parcel, now, now))

    def covered_by(self) -> list[Target]:
        return covering(self.space.name, self.text, self.parcel.tags)
