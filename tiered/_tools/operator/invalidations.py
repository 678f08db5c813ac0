"""The invalidations in the log, past and to come, with when and by which node."""

import math
import time
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from cachetools.func import ttl_cache

from tiered._base.errors import TieredError
from tiered._fleet import messages
from tiered._store import events
from tiered._store.events import POSITIONS_A_SECOND, Cause, Change, Event, Kind, Target
from tiered._store.protocol import Cursor
from tiered._tools.operator import browse, key_names, search, words
from tiered._tools.operator.operator import Operator

_LAST = 2**63
_POLL = 0.05
_RETRY = 0.5


class Invalidation(NamedTuple):
    """One name in one event, or with no target, the start of a new log."""

    position: int
    # On the log server's clock. None if 0.1.0 wrote it.
    time: float | None
    target: Target | None = None
    node: str = ""
    change: Change | None = None


class Names:
    """The nodes' names by id. A node whose name is not known goes by its id."""

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        # A name is kept. Its lack is kept for a second: the node may only just have started.
        self._name = lru_cache(10_000)(self._find)
        self.of = ttl_cache(10_000, 1)(self._name_or_id)
        self._listed = ttl_cache(1, 1)(lambda: {each.id: each.name for each in operator.nodes()})

    def describe(self, each: Invalidation, now: float) -> dict[str, Any]:
        kind, namespace, name = each.target or (None, "", "")
        return {
            **words.dated(each.time, now),
            "position": each.position,
            "node": self.of(each.node) if each.node else None,
            "kind": "restart" if kind is None else kind.name.lower(),
            "namespace": namespace or None,
            "name": key_names.shown(name) or None,
            **(_origin(each.change, each.time) if each.change else {}),
        }

    def _name_or_id(self, node: str) -> str:
        try:
            return self._name(node)
        except (KeyError, TieredError):
            return node

    def _find(self, node: str) -> str:
        stored = self._operator.run(self._operator.store.get_blob, messages.name_blob(node))
        return stored.decode(errors="replace") if stored else self._listed()[node]


class Search(NamedTuple):
    """Each part that is given must match. A key or a tag is matched by its words."""

    namespace: str = ""
    key: str = ""
    tag: str = ""
    node: str = ""

    def matcher(self, names: Names) -> Callable[[Invalidation], bool]:
        """What may have ended the key matches too: a clear of its namespace, and a new log."""
        sought = {
            kind: (key_names.guesses(query), key_names.terms(query))
            for kind, query in ((Kind.KEY, self.key), (Kind.TAG, self.tag))
            if query.strip()
        }
        node = self.node.strip().casefold()

        def matches(each: Invalidation) -> bool:
            if each.target is None:
                return True
            kind, namespace, name = each.target
            if self.namespace and namespace not in (self.namespace, ""):  # Tags reach into all.
                return False
            if sought and (Kind.KEY if namespace else Kind.TAG) not in sought:
                return False
            if sought and name:
                exact, terms = sought[kind]
                if name not in exact and not search.having(terms, [name]):
                    return False
            return not node or node == each.node or node in names.of(each.node).casefold()

        return matches


def past(operator: Operator, position: int, since: float = -math.inf) -> Iterator[Invalidation]:
    """From that position back to that time, or as far as Redis holds the log."""
    while position > 0 and (read := operator.run(browse.events, operator.store, position, 1)):
        position = min(position, read[-1][0]) - 1
        for at, message, when in read:
            if message.startswith(b"S"):  # A new log's first position is its time.
                when = at / POSITIONS_A_SECOND
            if when is not None and when < since:
                return
            if event := events.unpack_event(message):
                yield from reversed(_invalidations(event, when) or ())
            elif message.startswith(b"S"):
                yield Invalidation(at, when)


def reach(operator: Operator) -> str:
    """How far back the log goes, in words."""
    oldest = operator.run(browse.events, operator.store, 1, _LAST, 2)
    when = next((when for _, _, when in oldest if when), None)
    since = when and f"{words.clock(words.moment(when))}, {words.span(operator.now() - when)} ago"
    return f"Redis holds the log back to {since}." if since else "The log has no dated event."


def follow(
    operator: Operator, cursor: Cursor, until: float, tell: Callable[[str], object]
) -> Iterator[Invalidation]:
    """Those after the cursor, until that monotonic time. `tell` gets a note on any gap."""
    epoch, position, down = cursor.epoch, cursor.position, False
    while time.monotonic() < until:
        try:
            read = operator.run(browse.events, operator.store, position + 1, _LAST)
        except TieredError as error:
            if not down:
                tell(f"waiting for Redis: {error}")
            down = True
            time.sleep(_RETRY)
            continue
        if down:
            tell("Redis is back")
        down = False
        for at, message, when in read:
            if event := events.unpack_event(message):
                if epoch and epoch != event.epoch:
                    tell(words.RESTART)
                elif epoch and at > position + 1:
                    tell(f"{at - position - 1:,} events left the log before they could be shown")
                found, epoch = _invalidations(event, when), event.epoch
                if found is None:
                    tell("an event is of a format that this release cannot read")
                yield from found or ()
            elif message.startswith(b"S") and epoch:
                epoch = b""
                tell(words.RESTART)
            position = at
        time.sleep(0 if read else _POLL)
    if down:
        raise TieredError("Redis did not come back")


def _origin(change: Change, time: float | None) -> dict[str, Any]:
    """The kind of call, which 0.2.0 did not record, and how long a queued event was delayed."""
    known = change.latest and change.cause in set(Cause)
    return {
        "cause": Cause(change.cause).name.lower() if known else None,
        "again": bool(change.again) and change.again == change.first_event,
        "delay": max(time - change.latest, 0.0) if time and change.late and change.latest else None,
    }


def _invalidations(event: Event, when: float | None) -> list[Invalidation] | None:
    changes = events.unpack_changes(event.payload)
    if changes is None:
        return None
    return [
        Invalidation(
            event.position,
            when,
            (change.kind, change.namespace, name),
            event.event_id[:8].hex(),
            change,
        )
        for change in changes
        if change.kind is not Kind.NOTICE
        for name in change.names
    ]
