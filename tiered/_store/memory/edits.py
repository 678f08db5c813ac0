"""What `edit.lua` does to an entry, in Python."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tiered._store import record
from tiered._store.record import COUNTABLE, COUNTER, Record
from tiered._store.writes import Commit, Edit, Outcome, Reply, Terms, Verb

_AGAIN, _UNMET = Reply(Outcome.AGAIN), Reply(Outcome.UNMET)


class Call(NamedTuple):
    """A commit as the store finds it."""

    commit: Commit
    # The server's. On a shard it is not the log's.
    time: float
    on_shard: bool = False
    stale: bool = False
    # Whether anything has been logged that its node had not heard of.
    behind: bool = True
    full: bool = False
    # Whether a late commit's first attempt has ended the entry already.
    applied: bool = False
    # The floor of an entry with these tags. A shard has no floors.
    floor_of: Callable[[Sequence[str]], int] = lambda tags: 0


class Effect(NamedTuple):
    reply: Reply
    # The entry afterwards, or None if it stays; and how long it is kept, or 0 for as before.
    data: bytes | None = None
    milliseconds: int = 0


def effect_of(call: Call, edit: Edit, entry: bytes) -> Effect:
    commit, verb, terms = call.commit, edit.verb, edit.terms
    if_absent, if_live = bool(terms and terms.if_absent), bool(terms and terms.if_live)
    drops, overdue = verb is Verb.DROP and not if_live, call.time > commit.prompt
    overtaken = overdue and call.behind and verb is Verb.PUT and not if_absent
    if call.time > commit.deadline or (not drops and (call.stale or overtaken)):
        return Effect(_AGAIN)
    old = record.unpack(entry)
    old = old if old and old.kind & 1 else None
    live = _judge(call, terms, entry, old) if terms else None
    if terms and live is None and not drops:
        return Effect(Reply(Outcome.UNSURE, False, entry))
    if (if_absent and live) or (if_live and not live):
        return Effect(_UNMET)
    if verb is Verb.DROP:
        return _drop(call, edit, entry, old, live)
    if verb is Verb.TOUCH:
        touched = record.touched(entry, commit.id, edit.number)
        return Effect(Reply(Outcome.DONE, True), touched, edit.milliseconds)
    if verb is Verb.REWRITE:
        return _rewrite(edit, entry, old)
    if verb is Verb.COUNT and old and live:
        return _count(call, entry, old, int(edit.number))
    if call.full and not (old and old.stored_at):
        return Effect(Reply(Outcome.FULL, not terms), None if terms else b"")
    data = edit.data
    is_new = if_absent or verb is Verb.COUNT
    if call.on_shard:
        last = min(record.last_written(entry), math.inf if is_new else commit.prompt)
        if (new := record.unpack(data, whole=False)) and last > new.stored_at:
            data = record.stored_no_earlier(data, max(last, new.born) + 1e-6)
    elif is_new:
        data = record.stored_no_earlier(data, call.time)
    counter = edit.data if verb is Verb.COUNT else b""
    return Effect(Reply(Outcome.DONE, True, counter), data, edit.milliseconds)


def _judge(call: Call, terms: Terms, entry: bytes, old: Record | None) -> bool | None:
    if not old or old.expires <= call.commit.now:
        return False
    tags = "\n".join(old.tags).encode()
    if terms.only and entry[record.HEADER_BYTES + len(tags) :] != terms.only:
        return False
    if call.stale:
        return None
    if old.stamp == terms.seen:
        return terms.seen_live
    is_long = record.HEADER_BYTES + len(tags) + 8 > record.LAST_PEEKED
    if old.epoch != call.commit.epoch or old.position < terms.floor or is_long or old.context:
        return None
    is_current = record.version_of(old.payload) == terms.version
    if tags and tags != terms.tags:
        if call.on_shard or b"}" in tags:
            return None
        if is_current and old.position < call.floor_of(old.tags):
            return None if old.stored_at else False
    return is_current


def _drop(call: Call, edit: Edit, entry: bytes, old: Record | None, live: bool | None) -> Effect:
    if old and (stored_at := old.stored_at):
        newer = stored_at > edit.number or (edit.spares_durable and old.durable)
        if call.commit.late and (newer or stored_at == edit.own or call.applied):
            return Effect(Reply(Outcome.UNMET, True))
        if newer and call.time > call.commit.prompt:
            return Effect(_AGAIN)
    # A full shard takes a fence only from a script that has a receipt's key to begin writing with.
    fence = b"" if call.full and not (edit.terms or edit.attempt) else edit.data
    if (lease := record.unpack(fence)) and (last := record.last_written(entry)) > edit.number:
        fence = record.pack_lease(
            lease.stamp, lease.leased_until, lease.epoch, lease.position, last
        )
    if edit.terms and live is None:
        return Effect(
            Reply(Outcome.UNSURE, True, record.without_value(entry)), fence, edit.milliseconds
        )
    outcome = Outcome.UNMET if live is False else Outcome.DONE
    needs_checking = call.on_shard and edit.terms and edit.terms.if_live
    return Effect(Reply(outcome, True, entry if needs_checking else b""), fence, edit.milliseconds)


def _rewrite(edit: Edit, entry: bytes, old: Record | None) -> Effect:
    assert edit.terms is not None
    if not old or old.stamp != edit.terms.seen:
        return Effect(_UNMET)
    data, new = edit.data, record.unpack(edit.data)
    if new and old.kind == COUNTER and new.kind != COUNTER:
        if old.added + edit.number:
            return Effect(_UNMET)
    elif data and old.kind == COUNTER:
        if not (tally := record.stepped(record.tally_of(entry), int(edit.number))):
            return Effect(_UNMET)
        data = data.removesuffix(record.tally_of(data)) + tally
    counter = data if new and new.kind == COUNTER else b""
    return Effect(Reply(Outcome.DONE, True, counter), data, edit.milliseconds)


def _count(call: Call, entry: bytes, old: Record, step: int) -> Effect:
    if old.kind == COUNTER:
        before = record.tally_of(entry)
        if tally := record.stepped(before, step):
            counter, second = entry.removesuffix(before) + tally, record.is_first_step(before)
            return Effect(Reply(Outcome.DONE, second and call.on_shard, counter), counter)
    elif old.marks & COUNTABLE and abs(step) < record.LARGEST_TOTAL:
        counter = record.as_counter(entry, step)
        return Effect(Reply(Outcome.DONE, True, counter), counter)
    return Effect(Reply(Outcome.UNSURE, False, entry))
