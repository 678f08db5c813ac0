"""Puts a load's results in Redis, under the lease that it began with."""

from tiered._base.batches import batches
from tiered._base.budget import NoReply
from tiered._core.coherence.log import Log
from tiered._core.health import NodeHealth
from tiered._core.leases import Lease, Leases
from tiered._core.pulse import Pulse
from tiered._core.reading.request import Request
from tiered._core.space import Parcel, Space
from tiered._core.spaces import Spaces
from tiered._core.targets import covering_tags, namespaces_of
from tiered._store.protocol import Action, Swap

_FILLED_AT_ONCE = 2000


class Filler:
    def __init__(
        self,
        space: Space,
        spaces: Spaces,
        health: NodeHealth,
        pulse: Pulse,
        leases: Leases,
        log: Log,
    ) -> None:
        self._space = space
        self._health = health
        self._pulse = pulse
        self._leases = leases
        self._log = log
        self._lock, self._clock, self._history = spaces.lock, spaces.clock, spaces.history

    async def date(
        self, request: Request, lease: Lease, parcels: dict[str, Parcel], read: tuple[str, ...]
    ) -> list[str]:
        """Give values with inputs the position up to which those are right.

        If there is none, the lease is no longer secure. Returns the keys that were overtaken.
        """
        assert request.flight is not None
        history, tick, name = self._history, request.flight.tick, self._space.name
        tags = {tag: None for parcel in parcels.values() for tag in parcel.tags}
        lease.secure = False
        try:
            news = await self._log.follow_keys(request, namespaces_of(covering_tags(tags)))
        except NoReply as error:
            self._health.fail(error)
            return []
        # Without `follow_reads` no later event ends the entry, so none may be unheard now.
        unfollowed = read and not self._space.settings.follow_reads
        behind = news or unfollowed or self._log.cursor.position < self._log.floors.top
        if behind and not await self._pulse.catch_up(request):
            return []
        with self._lock:
            epoch, lease.position, _ = self._log.cursor
            lease.secure = epoch == lease.epoch
            return [
                text
                for text, parcel in parcels.items()
                if history.key_changed(name, text, tick) or history.tags_changed(parcel.tags, tick)
            ]

    async def fill(
        self, request: Request, lease: Lease, parcels: dict[str, Parcel], now: float
    ) -> dict[str, bool]:
        """Store where the lease is still there. For each key that Redis ruled on: if it did."""
        space, born, landed = self._space, now + self._clock.offset, {}
        texts = [text for text, parcel in parcels.items() if parcel.ttl > 0]
        for index, some in enumerate(batches(texts, _FILLED_AT_ONCE)):
            swaps = {}
            for text in some:
                if (name := space.prefix + text.encode()) not in lease.names:
                    continue
                if parcels[text].local_only:  # The lease's release deletes the old value too.
                    lease.names[name], landed[text] = False, True
                else:
                    put = space.put(parcels[text], lease.epoch, lease.position, born)
                    swaps[text] = Swap(name, lease.stamp, Action.PUT, *put, 0, True)
            if index:
                request.left = request.timeout  # A long job is not an unresponsive Redis.
            results = await self._leases.swap(request, list(swaps.values())) if swaps else ()
            for (text, swap), result in zip(swaps.items(), results, strict=True):
                del lease.names[swap.name]
                if isinstance(result, bool):
                    landed[text] = result
        return landed
