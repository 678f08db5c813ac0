"""Writes that depend on what the entry holds: `add`, `incr`, `touch`, `delete` and their kin.

The store judges the entry itself, so each takes one request. Where it cannot, as for an entry that
has inputs or is from before a restart, it returns the entry. The node then judges that, and asks
again with its verdict.

No node keeps a copy of a *counter*, so only the increment that makes one is logged.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from tiered._base import forks
from tiered._base.budget import Budget, NoReply
from tiered._base.errors import ConfigError, EncodeError, Unreachable
from tiered._base.runtime import Signal
from tiered._core import context, inputs, transactions
from tiered._core.coherence.ticket import Condition, Ticket
from tiered._core.parts import Part, Services
from tiered._core.space import OWN_TTL, Parcel, Space, Update
from tiered._core.writing.sender import MOST_ATTEMPTS, Sender
from tiered._core.writing.writer import Writer
from tiered._store import record
from tiered._store.events import KEY, Cause
from tiered._store.protocol import NOWHERE
from tiered._store.record import COUNTER, DURABLE, STORED, Record
from tiered._store.writes import (
    AGAIN,
    COUNT,
    DONE,
    DROP,
    FULL,
    PUT,
    REWRITE,
    TOUCH,
    UNMET,
    UNSURE,
    Edit,
    Reply,
    Terms,
    Verb,
)
from tiered._values.coder import Unreadable

# No entry is above this floor, so the store returns the entry for the node to judge.
_RETURN_ENTRY = math.inf


class _Changed(Exception):
    """The entry was replaced after the node had read it."""


class Key(Budget):
    """One call's key and remaining time, and the entry that the node has judged for it."""

    __slots__ = ("is_live", "key", "known", "name", "old", "space", "tags", "text")

    def __init__(self, budget: Budget, space: Space, key: Any) -> None:
        self.runtime, self.timeout, self.left = budget.runtime, budget.timeout, budget.left
        self.space, self.key, self.text = space, key, space.key_text(key)
        self.name = space.prefix + self.text.encode()
        self.tags = space.decorators_tags(key) if space.taggers else ()
        self.old: Record | None = None
        self.is_live = False
        # How far the node had read the log when it began to judge `old`.
        self.known = NOWHERE

    @property
    def live(self) -> Record | None:
        return self.old if self.is_live else None


class Edits(Part):
    """Each call raises `Unreachable` if it cannot give a true answer."""

    def __init__(self, node: Services, sender: Sender, writer: Writer) -> None:
        super().__init__(node)
        self._sender = sender
        self._writer = writer

    async def put(
        self,
        key: Key,
        value: Any,
        ttl: Any,
        *,
        if_live: bool | None,
        only: Any = None,
        is_copy: bool = False,
    ) -> bool:
        """Store a lock or a session, or with `if_live` True any value. It is never queued.

        `if_live` False stores only where there is no live value, and None in any case.
        With `only`, any other value counts as none. `is_copy` says that it may be a row's copy.
        """
        if value is None:
            raise TypeError('add cannot store None, which means "absent": any next add would win')
        parcel, payload = self._wrap(key, value, ttl), self._payload(key, only)
        is_durable = only is not None or not (if_live or is_copy)
        marks = DURABLE if is_durable or key.space.is_session(key.text) else 0
        key.tags, adds = parcel.tags, if_live is False
        if adds and key.space.local.peek_local_only(key.text):
            return False

        def edit() -> Edit:
            terms = None
            if if_live is not None:
                terms = self._terms(key, if_absent=adds, if_live=if_live, only=payload)
                if if_live and self._remote.store.sharded and not key.old:
                    # Check the floors first. An entry below one would end the value it replaces.
                    terms.floor = _RETURN_ENTRY
            return self._storing(key, PUT, parcel, marks, terms)

        ticket = self._ticket(key, Cause.ADD if adds else Cause.SAVE)
        if if_live is None:  # As a `set` does, it gives way to a later write.
            ticket.updates = (Update(key.space, key.text, None, parcel, ticket.began),)
        reply = await self._run(key, ticket, edit)
        return not ticket.refused if reply is None else reply.outcome is DONE

    async def incr(self, key: Key, by: int, initial: int | None, ttl: Any) -> int:
        if key.space.local.peek_local_only(key.text):
            raise TypeError(f"incr needs an int, and {key.text!r} holds a value that needs pickle")
        first = None if initial is None else self._wrap(key, initial + by, ttl)
        if first:
            first.kind, key.tags = COUNTER, first.tags

        def edit() -> Edit:
            terms, old = self._terms(key, if_live=first is None), key.live
            if old and not (
                old.kind == COUNTER
                and not self._is_below_floors(key, old)
                and abs(old.added + by) < record.LARGEST_TOTAL
            ):
                # The tally so far becomes part of the value, which can be of any size.
                parcel = key.space.wrap(key.key, self._number(key, old) + by, (), None)
                parcel.kind = COUNTER
                return self._rewriting(key, old, parcel, old.expires, -old.added)
            step = max(min(by, 4 * record.LARGEST_TOTAL), -4 * record.LARGEST_TOTAL)
            if first is None:
                return Edit(key.name, COUNT, 0, b"", 0, step, terms)
            counting = self._storing(key, COUNT, first, DURABLE, terms)
            counting.number = step
            return counting

        reply = await self._run(key, self._ticket(key, Cause.INCR), edit)
        if reply is None or reply.outcome is not DONE:
            raise KeyError(key.key)
        return self._number(key, record.unpack(reply.entry))

    async def touch(self, key: Key, ttl: Any, only: Any = None) -> bool:
        space, payload = key.space, self._payload(key, only)
        if only is None and (entry := space.local.peek_local_only(key.text)):
            left = space.lifetime(entry.copy()) if ttl is OWN_TTL else ttl
            now = self._clock.now()
            entry.fresh_until = entry.expires = math.inf if left is None else now + left
            space.retime(entry, now)
            return True

        def edit() -> Edit:
            terms, old = self._terms(key, if_live=True, only=payload), key.live
            # Release 0.2 reads only the expiry under the checksum, which a script cannot compute.
            rewrites = self._log.has_old_nodes or (ttl is OWN_TTL and space.asks_ttl)
            if rewrites and not old:
                terms.floor = _RETURN_ENTRY
                return Edit(key.name, REWRITE, 0, terms=replace(terms, seen_live=False))
            left = (
                space.lifetime(old and space.asks_ttl and self._value(key, old))
                if ttl is OWN_TTL
                else ttl
            )
            left = math.inf if left is None else max(left, 0.001)
            expires = self._clock.log_time() + left
            if not (old and rewrites):
                return Edit(key.name, TOUCH, 0, b"", space.stay(left), expires, terms)
            kind = old.kind if old.kind >= COUNTER else record.VALUE
            parcel = Parcel(record.without_version(old.payload), None, None, 0, kind, left, ())
            return self._rewriting(key, old, parcel, expires, 0)

        reply = await self._run(key, self._ticket(key, Cause.TOUCH), edit)
        return reply is not None and reply.outcome is DONE

    async def delete(self, key: Key, only: Any = None) -> bool:
        """Whether this call ended a live value. With `only`, any other value is left alone.

        Without, it is queued in an outage, and does not raise.
        """
        payload = self._payload(key, only)

        def edit() -> Edit:
            terms = self._terms(key, if_live=only is not None, only=payload)
            if self._remote.store.sharded and only is None:
                terms.floor = _RETURN_ENTRY  # The node judges it once it has the log's answer too.
            return Edit(key.name, DROP, 0, terms=terms)

        ended_here = only is None and self._drop_local_only(key)
        if only is None:
            ticket = self._writer.ticket([(KEY, key.space.name, key.text)], cause=Cause.DELETE)
        else:
            ticket = self._ticket(key, Cause.DELETE)
        try:
            reply = await self._run(key, ticket, edit)
        except Unreachable:
            return False
        return ended_here or (reply is not None and (reply.outcome is DONE or key.is_live))

    def _drop_local_only(self, key: Key) -> bool:
        """Whether this ended a live value of which Redis knows nothing."""
        with self._spaces.lock:
            if entry := key.space.local.peek_local_only(key.text):
                key.space.local.drop(key.text)
        return entry is not None

    async def update(self, key: Key, change: Callable[[Any], Any]) -> Any:
        """Replace a live value with `change(value)`, keep its expiry, and return the new value.

        It takes two requests, and more if another write comes in between. Raises KeyError.
        """
        made: list[Any] = []

        def edit() -> Edit:
            if made:
                raise _Changed
            if key.old is None:
                terms = self._terms(key, if_live=True)
                return Edit(key.name, REWRITE, 0, terms=replace(terms, floor=_RETURN_ENTRY))
            if not key.is_live or (value := self._value(key, old := key.old)) is None:
                raise KeyError(key.key)
            made.append(change(value + old.added if old.added else value))
            return self._rewriting(
                key, old, self._wrap(key, made[0], None), old.expires, -old.added
            )

        for conflicts in itertools.count(1):
            try:
                reply = await self._run(key, self._ticket(key, Cause.INCR), edit)
                break
            except _Changed:
                made.clear()
                pause = self._remote.chance.uniform(0, min(conflicts, 20) / 1000)
                await key.runtime.wait(Signal(), pause)
                key.left = key.timeout  # Redis is answering.
        if reply is None or reply.outcome is not DONE:
            raise KeyError(key.key)
        return made[0]

    async def is_live(
        self, budget: Budget, space: Space, text: str, entry: Record, tags: tuple[str, ...] = ()
    ) -> bool:
        """Whether no invalidation has ended the entry. `tags` are those that it may not list."""
        tags = (*entry.tags, *tags)
        if record.version_of(entry.payload) != space.version:
            return False
        return self._log.floors.keeps(space, text, entry) and not (
            tags
            and (
                inputs.is_of_another_version(self._spaces, space, entry.tags)
                or not await self._lookups.is_above_floors(budget, entry, tags)
            )
        )

    def is_plain(self, space: Space) -> bool:
        """Whether a key has one entry, in Redis, which no transaction keeps from changing now."""
        forks.check()
        varied = context.suffix_for(space, self._spaces, None)
        return space.shared and not (varied or transactions.open_on(self._spaces))

    def refuse_unshared(self, space: Space, call: str) -> None:
        if not space.shared:
            reason = "keeps its values out of Redis"
        elif context.suffix_for(space, self._spaces, None):
            reason = "varies by context: use another, with the context in the key"
        else:
            return
        raise ConfigError(
            f"{call} needs one entry for the whole fleet, and namespace {space.name!r} {reason}"
        )

    def _ticket(self, key: Key, cause: Cause) -> Ticket:
        forks.check()
        self._health.check_open()
        target = KEY, key.space.name, key.text
        return Ticket((target,), cause, self._clock.now(), {target: None}, Signal(), eager=False)

    async def _run(self, key: Key, ticket: Ticket, edit: Callable[[], Edit]) -> Reply | None:
        """Send the edit until it has a final reply. None if it gave way to a later write."""
        queue, sender, health = self._queue, self._sender, self._health
        try:
            ticket.attended = True
            if ticket.eager:
                queue.enqueue(ticket)
            elif ticket.updates:
                with self._spaces.lock:
                    queue.watch(ticket, ticket.targets[0])
            if not health.is_trusted():
                queue.apply_queued()
                if not await self._pulse.regain_trust(key):
                    raise NoReply
            for _ in range(MOST_ATTEMPTS):
                epoch, known, _ = key.known if key.old else self._log.cursor
                condition = Condition(edit(), epoch, known, key.tags, key.space.cleared)
                ticket.condition, key.old, key.is_live = condition, None, False
                await sender.attempt(key, ticket)
                if ticket.deferred:
                    await sender.send_deferred(key, ticket)
                reply = condition.reply
                if reply is None and not ticket.owed:
                    return None
                if reply and (
                    reply.outcome is DONE or await self._is_final(key, reply, condition.edit)
                ):
                    key.space.counters.invalidations += reply.ends_copies and not ticket.eager
                    return reply
                if ticket.unanswered and ticket.cause == Cause.ADD:
                    ticket.undo = (condition.edit.data[: record.STAMP_BYTES],)
                if not sender.may_go_on(key, ticket):
                    break
            raise NoReply
        except NoReply as error:
            health.fail(error)
            lost = ticket.condition.error if ticket.condition else ""
            cause = (health.down and health.cause) or str(error) or lost or "no reply in time"
            doubt = ", so it is unknown whether the call took effect" if ticket.unanswered else ""
            raise Unreachable(f"Redis is needed for this call: {cause}{doubt}") from None
        finally:
            ticket.attended = False
            if ticket.cause == Cause.DELETE and not ticket.eager and ticket.unanswered:
                # A late write cannot check `only`, so it drops the nodes' copies and no entry.
                ticket.cause, ticket.attempt = Cause.SAVE, b""
            queue.settle(ticket)

    async def _is_final(self, key: Key, reply: Reply, edit: Edit) -> bool:
        outcome, terms = reply.outcome, edit.terms
        if outcome is FULL:
            raise NoReply("Redis is out of memory, or takes no value of that size")
        if outcome is not UNSURE:
            changed = outcome is UNMET and edit.verb is REWRITE and terms and terms.seen
            return outcome is not AGAIN and not changed
        old = record.unpack(reply.entry, whole=not reply.ends_copies)
        # A read may treat the entry as a miss, but here that would hand out a lock or restart a
        # count.
        if (
            old
            and not reply.ends_copies
            and await self._sender.waits_for_witness(key, key.space, old)
        ):
            return False
        # No second request will check the tags of a dropped entry, so hear the events before it.
        is_behind = self._log.cursor.position < self._log.floors.top - 1
        if reply.ends_copies and old and old.tags and is_behind and not await self._check.now(key):
            raise NoReply
        key.known = self._log.cursor
        key.is_live = bool(old and await self.is_live(key, key.space, key.text, old, key.tags))
        key.old = old or Record(reply.entry[: record.STAMP_BYTES], 0, 0, b"", 0, 0, 0, (), b"")
        if key.is_live and old:
            key.tags = old.tags
        return reply.ends_copies

    def _is_below_floors(self, key: Key, old: Record) -> bool:
        """Whether the store will return it for the node to judge, however often it is asked."""
        floors = self._log.floors
        with self._spaces.lock:
            floor = max(floors.groups.get(key.space.cleared, 0), floors.at_most(old.tags))
        return old.epoch != floors.epoch or old.position < min(floor, key.known.position)

    def _terms(
        self, key: Key, *, if_absent: bool = False, if_live: bool = False, only: bytes = b""
    ) -> Terms:
        space, floors, old = key.space, self._log.floors, key.old
        floor, tags = floors.groups.get(space.cleared, 0), b""
        if key.tags:
            with self._spaces.lock:
                floor = max(
                    floor, old.position if old and key.is_live else floors.at_most(key.tags)
                )
            tags = "\n".join(key.tags).encode()
        seen = old.stamp if old else b""
        return Terms(floor, tags, space.version, if_absent, if_live, only, seen, key.is_live)

    def _storing(
        self, key: Key, verb: Verb, parcel: Parcel, marks: int, terms: Terms | None
    ) -> Edit:
        floors, clock, id = self._log.floors, self._clock, self._remote.new_event_id()
        now = clock.now()
        place = floors.epoch, floors.top, now + clock.offset
        put = key.space.stored(parcel, *place, id, clock.bounds(now)[0], marks)
        return Edit(key.name, verb, 0, *put, 0.0, terms)

    def _rewriting(self, key: Key, old: Record, parcel: Parcel, expires: float, step: int) -> Edit:
        """An edit that replaces `old`, and keeps its age, position and tags."""
        space = key.space
        marks = STORED | DURABLE if parcel.kind >= COUNTER else old.marks & (STORED | DURABLE)
        stamp = record.marked_stamp(marks, self._remote.new_event_id())
        new = replace(old, stamp=stamp, leased_until=-(old.stored_at or old.born), kind=parcel.kind)
        new.expires, new.payload, new.marks, new.added = (
            expires,
            space.version + parcel.payload,
            marks,
            0,
        )
        if old.stored_at and self._is_below_floors(key, old):
            new.epoch, new.position, _ = key.known  # So that the store can judge it next time.
        stay = space.stay(max(expires - self._clock.log_time(), 0.001))
        return Edit(key.name, REWRITE, 0, record.pack(new), stay, step, self._terms(key))

    def _wrap(self, key: Key, value: Any, ttl: Any) -> Parcel:
        parcel = key.space.wrap(key.key, value, key.tags, ttl)
        if parcel.local_only:
            raise EncodeError(
                f"a {type(value).__qualname__} needs pickle, so it is shared with other nodes only "
                "by a Cache(secret=...)"
            )
        parcel.ttl = max(parcel.ttl, 0.001)
        return parcel

    def _payload(self, key: Key, value: Any) -> bytes:
        return b"" if value is None else key.space.version + self._wrap(key, value, None).payload

    def _value(self, key: Key, entry: Record | None) -> Any:
        try:
            if entry:
                return key.space.coder.unpack(record.without_version(entry.payload))[0]
        except Unreadable:
            key.space.counters.unreadable += 1
        return None

    def _number(self, key: Key, entry: Record | None) -> int:
        value = self._value(key, entry)
        if entry is None or type(value) is not int:
            kind = "value that this node cannot read" if value is None else type(value).__qualname__
            raise TypeError(
                f"incr needs an int, and {key.text!r} in namespace {key.space.name!r} holds "
                f"a {kind}"
            )
        return value + entry.added
