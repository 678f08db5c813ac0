"""What becomes of a load's results: who else may see them, and which tiers keep them."""

import msgspec

from tiered._base.batches import batches
from tiered._base.budget import NoReply
from tiered._base.errors import EncodeError
from tiered._core import transactions
from tiered._core.flights import Ending, Flight
from tiered._core.leases import Lease
from tiered._core.loads import Load
from tiered._core.local.entry import STAND_IN, Entry
from tiered._core.parts import Part, Services
from tiered._core.reading.local_stage import LocalStage
from tiered._core.reading.request import Answer, Request
from tiered._core.space import OWN_TTL, Parcel, Space
from tiered._core.stats import NotStored
from tiered._core.targets import covering_tags, namespaces_of
from tiered._store.protocol import Action, Swap
from tiered._values.coder import Raised
from tiered._values.format import Converted

_FILLED_AT_ONCE = 2000


class Results(msgspec.Struct, gc=False):
    load: Load
    flight: Flight
    # The tags that the load's inputs give to its entries, and when it ended.
    inputs: tuple[str, ...]
    ended: float
    # By key: the results that other callers may see, and the first reason not to store one.
    parcels: dict[str, Parcel] = {}
    not_stored: dict[str, NotStored] = {}
    in_redis: set[str] = set()


class Storer(Part):
    def __init__(self, node: Services, space: Space, local: LocalStage) -> None:
        super().__init__(node)
        # The last result could not be shared, so waiting for another node's load would not help.
        self.keeps_private = False
        self._space = space
        self._local = local

    def pack(self, request: Request, results: Results, text: str, answer: Answer) -> None:
        """Runs the user's callables, and raises their errors."""
        space, query = self._space, request.query
        tags = query.tags.get(text, ()) + results.inputs
        try:
            parcel = results.parcels[text] = space.wrap(query.keys[text], answer.value, tags)
        except EncodeError as error:
            space.counters.uncacheable += 1
            space.report_once("uncacheable", f"a loaded value was not cached: {error}")
            self._supersede(request, results, text, "uncacheable")
            return
        parcel.context = answer.context
        if query.ttl is not OWN_TTL:
            parcel.last(query.ttl)
        if type(parcel.thaw) is Converted:
            answer.value = parcel.thaw(parcel.held)
        if parcel.ttl <= 0:
            self._supersede(request, results, text, "zero_ttl")
        elif query.unless and type(answer.value) is not Raised and query.unless(answer.value):
            self._supersede(request, results, text, "unless")

    def _supersede(self, request: Request, results: Results, text: str, reason: NotStored) -> None:
        """Nothing is stored, but the origin has a newer value, so the old may not stand in."""
        results.not_stored[text] = reason
        name, local = self._space.prefix + text.encode(), self._space.local
        if request.lease and name in request.lease.names:
            request.lease.names[name] = False  # Its release deletes the old value too.
        with self._lock:
            if local.peek(text) is request.seen.get(text):
                local.drop(text)

    async def vet_and_fill(self, request: Request, results: Results) -> None:
        """Take out the results that no one else may see, and put the current ones in Redis."""
        lease, parcels, reasons = request.lease, results.parcels, results.not_stored
        if parcels and (unfit := await self._uncommitted(request, results)):
            # Only this caller's view was unfit to share: those who wait can share another load.
            self._local.end_flight(request, unfit, Ending.RETRY)
            for text in unfit:
                del parcels[text]
                reasons.setdefault(text, "transaction")
        overtaken: list[str] = []
        has_inputs = results.load.inputs or request.query.depends_on_own_keys(self._space.name)
        if lease and results.load.vetoes:
            lease.secure = False
        elif lease and lease.secure and parcels and has_inputs:
            overtaken = await self._date(request, lease, results)
        if self._history.tags_changed(results.flight.read, results.flight.tick):
            overtaken = list(parcels)
        for text in overtaken:
            results.flight.overtaken = True
            reasons.setdefault(text, "overtaken")
        if lease and lease.secure:
            await self._fill(request, lease, results)

    async def _uncommitted(self, request: Request, results: Results) -> list[str]:
        """The keys that the loader may have read from an uncommitted write or an old snapshot."""
        load, parcels, history = results.load, results.parcels, self._history
        # The loader itself may have begun a transaction, or flushed its first write.
        used = [*request.transactions, *transactions.open_on(self._spaces), *load.transactions()]
        if "transaction" in load.vetoes or any(each.writing for each in used):
            return list(parcels)
        # One that began after the loader did is as new as the lease.
        ticks = [each.tick for each in used if each.began <= results.flight.began]
        if load.reads_latest:
            ticks = []
        if load.as_of is not None:
            ticks.append(load.as_of)
        if not (ticks or load.doubts):
            return []
        # An invalidation from before the lease was taken did not void it, and may be unheard.
        if request.lease and request.lease.secure and not await self._pulse.catch_up(request):
            return list(parcels)
        if any(is_outdated() for is_outdated in load.doubts):
            return list(parcels)
        since = min(ticks, default=history.tick)
        return [
            text
            for text, parcel in parcels.items()
            if self._has_changed(text, parcel, since) or request.touched(text, parcel.tags)
        ]

    def _has_changed(self, text: str, parcel: Parcel, since: int) -> bool:
        history = self._history
        return history.key_changed(self._space.name, text, since) or history.tags_changed(
            parcel.tags, since
        )

    async def _date(self, request: Request, lease: Lease, results: Results) -> list[str]:
        """Set the lease's position to the one up to which the values' inputs are known to be right.

        If there is none, the lease is no longer secure. Returns the keys that were invalidated
        meanwhile.
        """
        parcels, tick = results.parcels, results.flight.tick
        tags = {tag: None for parcel in parcels.values() for tag in parcel.tags}
        lease.secure = False
        try:
            news = await self._lookups.follow_keys(request, namespaces_of(covering_tags(tags)))
        except NoReply as error:
            self._health.fail(error)
            return []
        # Without `follow_reads` no later event ends the entry, so none may be unheard now.
        unfollowed = results.load.inputs and not self._space.settings.follow_reads
        behind = news or unfollowed or self._log.cursor.position < self._log.floors.top
        if behind and not await self._pulse.catch_up(request):
            return []
        with self._lock:
            epoch, lease.position, _ = self._log.cursor
            lease.secure = epoch == lease.epoch
            return [text for text in parcels if self._has_changed(text, parcels[text], tick)]

    async def _fill(self, request: Request, lease: Lease, results: Results) -> None:
        """Store where the lease is still there."""
        space, born, parcels = self._space, results.ended + self._clock.offset, results.parcels
        texts = [text for text in parcels if text not in results.not_stored]
        for index, some in enumerate(batches(texts, _FILLED_AT_ONCE)):
            swaps = {}
            for text in some:
                self.keeps_private = parcels[text].local_only
                if (name := space.prefix + text.encode()) not in lease.names:
                    continue
                if parcels[text].local_only:  # The lease's release deletes the old value too.
                    lease.names[name] = False
                    results.in_redis.add(text)
                else:
                    put = space.put(parcels[text], lease.epoch, lease.position, born)
                    swaps[text] = Swap(name, lease.stamp, Action.PUT, *put, 0, True)
            if index:
                request.left = request.timeout  # A long job is not an unresponsive Redis.
            replies = await self._leases.swap(request, list(swaps.values())) if swaps else ()
            for (text, swap), reply in zip(swaps.items(), replies, strict=True):
                del lease.names[swap.name]
                if reply is True:
                    results.in_redis.add(text)
                elif reply is False:
                    results.not_stored[text] = "overtaken"

    def keep(self, request: Request, results: Results, texts: list[str]) -> None:
        """Give the results to those who wait and to the local tier, and count the rest."""
        space, flight, reasons, entries = self._space, results.flight, results.not_stored, {}
        for text, parcel in results.parcels.items():
            entries[text] = space.entry(parcel, flight.began, results.ended)
        worthy = (
            self._worthy(request, results, entries) if reasons or results.load.vetoes else entries
        )
        self._local.keep(request.query, flight, entries, worthy, "origin", flight.tick)
        if flight.texts:
            self._local.end_flight(request, texts, Ending.PRIVATE)
        for text in texts:
            if text in reasons or text not in entries:
                space.counters.not_stored[reasons.get(text, "overtaken")] += 1
            elif not (text in results.in_redis if space.shared else space.local.peek(text)):
                space.counters.not_stored["no_lease" if space.shared else "too_large"] += 1

    def _worthy(self, request: Request, results: Results, entries: dict[str, Entry]) -> set[str]:
        """Those that the local tier may keep. What was made from a stale value is stale itself."""
        vetoes, reasons = results.load.vetoes, results.not_stored
        for text, entry in entries.items():
            if "unstorable_input" in vetoes:
                reasons.setdefault(text, "unstorable_input")
            if "stand_in" in vetoes:
                reasons.setdefault(text, "stand_in")
                entry.generation = STAND_IN
        # A value made from stale ones answers only in an outage, so it must not replace an expired
        # one.
        displaces = request.trusted and self._space.settings.serves_expired and request.seen
        return {
            text
            for text in entries
            if text not in reasons or (reasons[text] == "stand_in" and not displaces)
        }
