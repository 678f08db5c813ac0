"""A namespace that behaves like plain Redis: a read sees every write that came before it.

A read is *vouched for* once the node has checked the log. That happens at the first read of a
request or a `consistent()` block, and at every read outside those. In an outage a local value is
served without the check, unless it is a session. No call takes part in a transaction.

One miss on a session logs its user out, since the framework then drops the cookie. So calls on
sessions wait through a stall of Redis, as a plain client's do.
"""

import math
from collections.abc import Callable, Collection, Coroutine, Iterable, Iterator, Mapping
from contextlib import suppress
from hashlib import sha256
from typing import Any

from tiered._api.cache import Cache
from tiered._api.listing import Listing
from tiered._api.namespace import Namespace
from tiered._base.budget import Budget, NoReply
from tiered._base.errors import Overloaded, Unreachable
from tiered._base.runtime import BLOCKING, Runtime
from tiered._core import loads
from tiered._core.consistency import BLOCK, open_blocks
from tiered._core.local.tier import MISS
from tiered._core.reading.freshness import Mode
from tiered._core.reading.request import Query
from tiered._core.space import Update
from tiered._core.writing.edits import Key
from tiered._keys.alias import alias_of
from tiered._keys.patterns import Pattern
from tiered._keys.text import key_text
from tiered._store.events import Cause, Kind

# A backend stores an int or a string as itself, and anything else as a pickle.
Frozen = int | str | bytes

_VOUCHED = Mode(stale=False, expired=False, bypassable=False)
_UNVOUCHED = Mode(expired=False, bypassable=False)
# The ttl of an entry with no timeout. With no ttl at all, Redis would drop the entry after a month.
_FOREVER = 100 * 365 * 86_400.0
_SESSION = "session#"
_SESSION_TEXT = key_text(_SESSION)
# The longest stall that a session waits out, in `redis_timeout`s.
_PATIENCE = 10


def session_key(key: str) -> str:
    """Whoever knows a session's own key is logged in, so the log and the tools get a digest."""
    return _SESSION + sha256(key.encode(errors="surrogatepass")).hexdigest()


def is_session(key: object) -> bool:
    return isinstance(key, str) and key.startswith(_SESSION)


class _ExceptSessions(Pattern):
    """A user's pattern could match a session's digest by chance, and log its owner out."""

    def among(self, texts: list[str]) -> list[str]:
        return [text for text in super().among(texts) if not text.startswith(_SESSION_TEXT)]


def _seconds(ttl: float | None) -> float:
    """A ttl within Redis's range. A command that Redis refused would start an outage."""
    if ttl is None or ttl > _FOREVER:
        return _FOREVER
    if math.isnan(ttl):
        raise ValueError("a timeout must be a number of seconds, not nan")
    return ttl


class KeyValues:
    """Values are `Frozen`, and None is a miss. A ttl is seconds or None, and 0 or less deletes."""

    def __init__(self, cache: Cache, namespace: Namespace) -> None:
        self.cache = cache
        # False if the framework also keeps sessions in its database.
        self.waits_for_sessions = True
        self.namespace = namespace
        self._node = node = cache._node
        self._check, self._timeout = node.check, node.remote.timeout
        self._reader, self._space = namespace._reader, namespace._space
        self._space.needs_no_witness = True  # No loader could bring a session back.
        self._space.is_session = lambda text: text.startswith(_SESSION_TEXT)
        self._hit = self._space.local.hit

    def at_hand(self, key: str) -> Frozen | None:
        """A local hit, if this request has checked the log already."""
        block = BLOCK.get()
        if block is not None and self._check in block.checked:
            frozen = self._hit(key)
            if frozen is not MISS:
                return frozen  # type: ignore[no-any-return]
        return None

    async def get(self, runtime: Runtime, key: str) -> Frozen | None:
        return (await self.get_many(runtime, (key,))).get(key)

    async def get_many(self, runtime: Runtime, keys: Collection[str]) -> dict[str, Frozen]:
        found: dict[str, Frozen] = {}
        if keys and not await self._read(runtime, keys, found):
            missing = [key for key in keys if key not in found]
            if await self._wait_out_stall(runtime, missing):
                await self._read(runtime, missing, found)
        return found

    async def _read(self, runtime: Runtime, keys: Iterable[str], found: dict[str, Frozen]) -> bool:
        """Adds to `found`. Returns whether the other keys are surely missing."""
        budget, space = Budget(runtime, self._timeout), self._space
        vouched, texts, aliases = await self._vouch(budget), {}, {}
        for key in keys:
            if vouched or not is_session(key):
                alias = alias_of(key)
                if (frozen := self._hit(alias)) is not MISS:
                    found[key] = frozen
                else:
                    text = space.key_text(key)
                    texts[text], aliases[text] = key, alias
        if texts:
            query = Query(dict(texts), aliases, None, _VOUCHED if vouched else _UNVOUCHED, True)
            query.suffix, query.if_unsure = "", MISS
            for text, frozen in (await self._reader.get(runtime, query, budget.left)).items():
                if frozen is MISS:
                    vouched = False
                elif frozen is not None:
                    found[texts[text]] = frozen
        return vouched

    async def load(
        self, runtime: Runtime, key: str, make: Callable[[], Frozen], ttl: float | None
    ) -> Frozen:
        """After a miss: one caller in the fleet makes the value, and the others wait for it.

        The value lasts for its ttl, whatever `make` reads and whichever transaction is open.
        """
        if (ttl := _seconds(ttl)) <= 0:
            return make()
        space, caller, has_run = self._space, loads.LOADING.get(), False

        def loader() -> Frozen:
            nonlocal has_run
            has_run = True
            if self._node.health.down:
                loads.veto("stand_in")  # Redis may hold another value, which wins once it is back.
            token = loads.LOADING.set(caller)
            try:
                return make()
            finally:
                loads.LOADING.reset(token)

        text = space.key_text(key)
        keys, aliases = {text: key}, {text: alias_of(key)}
        query = Query(keys, aliases, loader, _UNVOUCHED, ttl=ttl, suffix="")
        try:
            frozen: Frozen = await self._reader.get(runtime, query)
        except Overloaded:
            if has_run:
                raise
            return make()
        held = space.local.peek(text)
        if has_run and not (held and held.value == frozen):  # It was not stored, or was replaced.
            return await self.add_or_get(runtime, key, frozen, ttl)
        return frozen

    async def add_or_get(
        self, runtime: Runtime, key: str, frozen: Frozen, ttl: float | None
    ) -> Frozen:
        """The value may be a copy of a row, so unlike a lock it is dropped if a queue overflows."""
        if (ttl := _seconds(ttl)) > 0:
            put = self._node.edits.put
            with suppress(Unreachable):
                await put(self._key(runtime, key), frozen, ttl, if_live=False, is_copy=True)
            self.check_again()
        found = await self.get(runtime, key)
        return frozen if found is None else found

    async def set_many(
        self, runtime: Runtime, values: Mapping[str, Frozen], ttl: float | None
    ) -> bool:
        """False in an outage: only this node has the values. Other nodes drop theirs later."""
        if not values:
            return True
        if (ttl := _seconds(ttl)) <= 0:
            return await self.delete_many(runtime, values)
        space, began, updates, stored = self._space, self._node.clock.now(), [], True
        for key, frozen in values.items():
            if is_session(key):
                stored &= await self._save_session(runtime, key, frozen, ttl)
            else:
                parcel = space.wrap(key, frozen, (), ttl)
                updates.append(Update(space, space.key_text(key), alias_of(key), parcel, began))
        if updates:
            stored &= await self._node.writer.put(Budget(runtime, self._timeout), updates)
        return stored

    async def add(
        self, runtime: Runtime, key: str, frozen: Frozen, ttl: float | None, *, raises: bool = False
    ) -> bool:
        """In an outage False, or `Unreachable` if it `raises`."""
        if (ttl := _seconds(ttl)) <= 0:
            return await self.get(runtime, key) is None and not self._node.health.down
        try:
            return await self._put(runtime, key, frozen, ttl, if_live=False)
        except Unreachable:
            if raises:
                raise
            return False
        finally:
            self.check_again()

    async def replace(self, runtime: Runtime, key: str, frozen: Frozen, ttl: float | None) -> bool:
        """Only if there is a value. In an outage False."""
        if (ttl := _seconds(ttl)) <= 0:
            return await self.delete(runtime, key)
        try:
            return await self._put(runtime, key, frozen, ttl, if_live=True)
        except Unreachable:
            return False

    def update(
        self, runtime: Runtime, key: str, change: Callable[[Frozen], Frozen]
    ) -> Coroutine[Any, Any, Frozen]:
        """Atomically, and with the same ttl. Raises KeyError and `Unreachable`."""
        return self._node.edits.update(self._key(runtime, key), change)

    async def incr(self, runtime: Runtime, key: str, by: int, initial: int | None) -> int:
        """Raises KeyError, TypeError and `Unreachable`. A new counter has no timeout."""
        if not isinstance(by, int):
            raise TypeError(f"a counter changes by an int, not by a {type(by).__qualname__}")
        return await self._node.edits.incr(self._key(runtime, key), int(by), initial, _FOREVER)

    async def touch(
        self, runtime: Runtime, key: str, ttl: float | None, only: Frozen | None = None
    ) -> bool:
        if (ttl := _seconds(ttl)) <= 0:
            return await self.delete(runtime, key, only)
        try:
            return await self._node.edits.touch(self._key(runtime, key), ttl, only)
        except Unreachable:
            return False

    def delete(
        self, runtime: Runtime, key: str, only: Frozen | None = None
    ) -> Coroutine[Any, Any, bool]:
        return self._node.edits.delete(self._key(runtime, key), only)

    def delete_many(self, runtime: Runtime, keys: Iterable[str]) -> Coroutine[Any, Any, bool]:
        return self._delete_texts(runtime, self._space.key_texts(keys))

    async def count_and_delete(self, runtime: Runtime, keys: Collection[str]) -> int | None:
        """Returns how many keys had a value. In an outage it queues the deletes and returns 0."""
        if not keys:
            return None
        texts = self._space.key_texts(keys)
        try:
            return len(await self._listing(runtime).live(texts))
        except Unreachable:
            return 0
        finally:
            await self._delete_texts(runtime, texts)

    async def ttl(self, runtime: Runtime, key: str) -> float | None:
        """0 if there is no value. This and the next three raise `Unreachable`."""
        left = await self._listing(runtime).ttl(key)
        return None if left is None or left > _FOREVER * 0.9 else left

    async def keys(self, runtime: Runtime, pattern: str) -> list[str]:
        return await self._listing(runtime).keys(_ExceptSessions(pattern))

    def each_key(self, pattern: str) -> Iterator[str]:
        return self._listing(BLOCKING).each_key(_ExceptSessions(pattern))

    async def delete_pattern(self, runtime: Runtime, pattern: str, sessions: Iterable[str]) -> int:
        """Sessions' keys are hashed, so sessions are deleted only if all of them must match."""
        parsed, count = _ExceptSessions(pattern), 0
        if any(map(parsed.matches_all_after, sessions)):
            count = await self._listing(runtime).delete(Pattern(_SESSION + "*"))
        return count + await self._listing(runtime).delete(parsed)

    def outage(self) -> str | None:
        """The cause of the present outage, or None."""
        health = self._node.health
        return str(health.cause) if health.down else None

    def clear(self, runtime: Runtime) -> Coroutine[Any, Any, bool]:
        target = (Kind.CLEAR, self._space.name, "")
        return self._node.writer.send(Budget(runtime, self._timeout), [target])

    def check_again(self) -> None:
        """Check the log at the next read: a lock's holder must see the last holder's writes."""
        for block in open_blocks(self._check):
            block.begin_anew()

    def _delete_texts(self, runtime: Runtime, texts: list[str]) -> Coroutine[Any, Any, bool]:
        targets = [(Kind.KEY, self._space.name, text) for text in dict.fromkeys(texts)]
        return self._node.writer.send(Budget(runtime, self._timeout), targets, Cause.DELETE)

    def _listing(self, runtime: Runtime) -> Listing:
        return Listing(self._node, self._space, runtime, self._vouch)

    def _key(self, runtime: Runtime, key: str, patience: int = 1) -> Key:
        return Key(Budget(runtime, self._timeout * patience), self._space, key)

    async def _put(
        self, runtime: Runtime, key: str, frozen: Frozen, ttl: float, *, if_live: bool | None
    ) -> bool:
        put, patient = self._node.edits.put, self.waits_for_sessions and is_session(key)
        patience = _PATIENCE if patient and self._node.health.is_trusted() else 1
        try:
            return await put(self._key(runtime, key, patience), frozen, ttl, if_live=if_live)
        except Unreachable:
            if not await self._wait_out_stall(runtime, (key,)):
                raise
        return await put(self._key(runtime, key), frozen, ttl, if_live=if_live)

    async def _save_session(self, runtime: Runtime, key: str, frozen: Frozen, ttl: float) -> bool:
        """On failure the old session stays cached, unless sessions are also in the database."""
        try:
            if await self._put(runtime, key, frozen, ttl, if_live=None):
                return True
        except Unreachable:
            if not self.waits_for_sessions:
                self._node.writer.owe([(Kind.KEY, self._space.name, self._space.key_text(key))])
        return False

    async def _wait_out_stall(self, runtime: Runtime, keys: Iterable[str]) -> bool:
        """Waits only if one of the keys is a session. Returns whether Redis is back."""
        node, space, session = self._node, self._space, next(filter(is_session, keys), None)
        health, now = node.health, node.clock.now
        until = (health.down_since if health.down else now()) + self._timeout * _PATIENCE
        if not (session and self.waits_for_sessions and now() < until) or health.isolation:
            return False
        name = space.prefix + space.key_text(session).encode()
        try:  # A server that is gone fails this at once.
            [reply] = await node.remote.store.read(Budget(runtime, until - now()), [name])
        except NoReply:
            return False
        if isinstance(reply, NoReply):
            return False
        while health.down and not health.closed and now() < until:
            stepped = node.pulse.stepped
            node.pulse.nudge(even_in_outage=True)
            await runtime.wait(stepped, min(node.pulse.interval, until - now()))
        return not health.down

    async def _vouch(self, budget: Budget) -> bool:
        node, blocks = self._node, open_blocks(self._check)
        if not blocks:
            return await self._check.now(budget)
        if self._check not in blocks[0].checked:
            return await self._check.once(budget, blocks)
        return node.health.is_trusted() or await node.pulse.regain_trust(budget)
