"""Finds forgotten invalidations, by running the loader for a share of the hits.

A hit that differs from its loader's answer proves nothing yet: the write may have been committed,
with its invalidation still on the way. So it becomes a *suspect*, and is dropped from the list if
this node hears of any invalidation of its key, tags or inputs after the read began. It is reported
as stale only when a grace period has passed, and the node has read the log up to that moment.

The grace period is 3 s plus `invalidate_again_after`. The loader of a suspect runs twice. If its
two answers differ, that counts as `audit_unsteady`, and the entry is kept. Values are compared by
their contents, not by `==`. A key that the Bloom filter turns away is audited too.

An audit's load never queues for the origin limits, and its errors reach no caller. Nothing is
audited in an outage or a recovery, in a transaction that has written, in a read with no loader, or
in the HTTP cache.
"""

import logging
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from types import CoroutineType
from typing import Any, ClassVar, NamedTuple

from tiered._base.budget import Budget
from tiered._core import context, inputs, loads, stats, transactions
from tiered._core.hooks import Observer
from tiered._core.loads import Load
from tiered._core.local.entry import Entry
from tiered._core.node import Node
from tiered._core.reading.request import Request
from tiered._core.space import Space
from tiered._fleet.messages import Audit
from tiered._store.events import Cause, Kind
from tiered._values.coder import Raised
from tiered._values.fingerprint import fingerprint

GRACE = 3.0
# With this many suspects, no more hits are audited.
_MOST_SUSPECTS = 10_000
_FINDINGS_KEPT = 20


class _AuditLoad(Load):
    """An audit's load. The hits inside it are not audited, or a recursion would explode."""

    __slots__ = ()


class _Loaded(NamedTuple):
    # By key, for the results that can be compared.
    fingerprints: dict[str, bytes]
    # The tags of the cached values that the loader read, and the tick at which it read.
    read: tuple[str, ...]
    tick: int


class _Suspect(NamedTuple):
    space: Space
    # An invalidation after this tick, of its key or one of these tags, explains the difference.
    tick: int
    tags: tuple[str, ...]
    due: float
    # The entry's age when it was served. None if the Bloom filter answered.
    age: float | None
    # Whether the loader gave the same answer again.
    steady: bool


class FullAudit:
    """While one is open, as during a test, every hit in the process is audited."""

    def __init__(self) -> None:
        self.auditors: set[Auditor] = set()
        self.findings: list[str] = []


class Auditor(Observer):
    full_audit: ClassVar[FullAudit | None] = None

    def __init__(self, node: Node) -> None:
        self.node = node
        # By namespace: the shares in force, the operator's orders, and the last findings.
        self.shares: dict[str, float] = {}
        self._ordered: dict[str, Audit | None] = {}
        self.findings: dict[str, deque[tuple[str, float]]] = {}
        self.suspects: dict[tuple[str, str], _Suspect] = {}

    def opened(self, namespace: str) -> None:
        """Switch the namespace's audit on or off. Also called when its share may have changed."""
        reader = self.node.readers[namespace]
        order = self._ordered.get(namespace)
        least = 1.0 if self.full_audit else order.share if order else 0.0
        share = max(reader.space.settings.audit, least)
        if bool(share) != (namespace in self.shares):
            reader.space.local.hold("", 1 if share else -1)
            reader.audit = self._sample if share else None
        if share:
            self.shares[namespace] = share
        else:
            self.shares.pop(namespace, None)

    def obey(self, space: Space, order: Audit | None) -> None:
        """Under the node's lock."""
        self._ordered[space.name] = order
        self.opened(space.name)

    async def tend(self, budget: Budget) -> None:
        health = self.node.health
        if health.down:  # The writer may be cut off too, with its invalidation pending.
            self.suspects.clear()
        elif self.suspects:
            self.judge(health.trusted_until - health.window)

    def after_fork(self) -> None:
        self.suspects, self.findings = {}, {}
        for namespace in self.shares:
            self.node.readers[namespace].space.local.hold("", 1)

    def judge(self, heard_until: float) -> None:
        """Report the suspects that are due. The node has read the log up to `heard_until`."""
        node, history, due = self.node, self.node.spaces.history, []
        with node.spaces.lock:
            for (name, text), each in list(self.suspects.items()):
                changed = history.key_changed(name, context.plain(text), each.tick)
                if changed or history.tags_changed(each.tags, each.tick):
                    self.suspects.pop((name, text), None)
                elif each.due <= heard_until:
                    due.append((text, each))
            # After the loop above, or dropping one suspect would excuse those made from it.
            for text, each in due:
                if each.steady and not node.health.closed:
                    node.writer.owe([(Kind.KEY, each.space.name, context.plain(text))], Cause.AUDIT)
            messages = [self._count(text, each) for text, each in due]
            for text, each in due:
                self.suspects.pop((each.space.name, text), None)
        for (_, each), message in zip(due, messages, strict=True):
            if each.steady:
                node.alerts.emit("stale_found", logging.WARNING, message, each.space.name)
            else:
                each.space.report_once("audit_unsteady", message)

    def _count(self, text: str, suspect: _Suspect) -> str:
        space = suspect.space
        if not suspect.steady:
            space.counters.audit_unsteady += 1
            return f"the loader of key {text} gives another answer each time: it cannot be audited"
        space.counters.audit_mismatches += 1
        found = text, self.node.clock.now() + self.node.clock.offset
        self.findings.setdefault(space.name, deque(maxlen=_FINDINGS_KEPT)).appendleft(found)
        if suspect.age is None:
            what = f"the Bloom filter turned away key {text}, which its loader found"
        else:
            what = f"the entry of key {text}, {suspect.age:.1f} s old, differed from its loader"
        message = f"{what}, and no invalidation followed"
        if self.full_audit:
            self.full_audit.findings.append(f"namespace {space.name!r}: {message}")
        return message

    def _sample(self, request: Request) -> Callable[[], Awaitable[None]] | None:
        """Called before a read. If the read is to be audited, returns the check to run after it."""
        node, mode, name = self.node, request.query.mode, request.space.name
        # Only ordinary reads: no reload, no warming, and no page whose render cannot be repeated.
        if not (request.query.loader and mode.due and mode.fallback and mode.expired):
            return None
        share, chance = self.shares.get(name, 0.0), node.host.random.random
        texts = [
            t for t in request.query.keys if chance() < share and (name, t) not in self.suspects
        ]
        if not texts or len(self.suspects) >= _MOST_SUSPECTS:
            return None
        if any(type(load) is _AuditLoad for load in loads.running()):
            return None
        return partial(self._check, request, texts, node.spaces.history.tick)

    async def _check(self, request: Request, texts: list[str], tick: int) -> None:
        node, space, hits = self.node, request.space, _hits(request)
        if not (request.trusted and space.in_use) or node.health.state() != "ok":
            return
        served = {
            text: hits.get(text)
            for text in texts
            if (text in hits or self._rejected(request, text))
            and not request.touched(text, request.query.tags.get(text, ()))
        }
        if not served or request.writing():
            return
        asked, first = node.clock.now(), await self._load(request, list(served))
        space.counters.audits += len(first.fingerprints)
        differing = [
            text
            for text, loaded in first.fingerprints.items()
            if fingerprint(_value(served[text])) not in (loaded, None)
        ]
        if not differing:
            return
        second = await self._load(request, differing)
        due = node.clock.now() + GRACE + (space.settings.invalidate_again_after or 0)
        if self.full_audit:
            self.full_audit.auditors.add(self)
        for text, loaded in second.fingerprints.items():
            entry = served[text]
            tags = (*(entry.tags.names if entry and entry.tags else ()), *first.read, *second.read)
            self.suspects.setdefault(
                (space.name, text),
                _Suspect(
                    space,
                    min(tick, first.tick, second.tick),
                    (*request.query.tags.get(text, ()), *tags),
                    due,
                    max(asked - entry.born, 0.0) if entry else None,
                    steady=loaded == first.fingerprints[text],
                ),
            )

    def _rejected(self, request: Request, text: str) -> bool:
        guard = request.space.guard
        absent = text in request.answers and request.answers[text].value is None
        return bool(guard and absent and guard.excludes(context.plain(text)))

    async def _load(self, request: Request, texts: list[str]) -> _Loaded:
        """Run the loader if the origin limits allow it at once. Its errors are not raised."""
        node, space, loader = self.node, request.space, request.query.loader
        assert loader is not None
        permits, nothing = node.readers[space.name].origin.permits, _Loaded({}, (), 0)
        if not permits.try_enter(request, began := node.clock.now()):
            return nothing
        try:
            space.counters.loads += 1
            if request.query.batch:
                loader = partial(loader, [request.query.keys[text] for text in texts])
            load = _AuditLoad(loader, node.spaces, space, texts, None, False)
            await (load if request.runtime.blocking else load.run())
        finally:
            permits.leave(request)
        space.counters.load_seconds += node.clock.now() - began
        try:
            if load.error is not None and not isinstance(load.error, Exception):
                raise load.error
            found = _results(request, load, texts)
            read = inputs.tags_of(load.inputs, len(texts))
        finally:
            load.forget()
        used = [*request.transactions, *transactions.open_on(node.spaces), *load.transactions()]
        # An answer made from a stale value or from uncommitted rows proves nothing.
        if load.vetoes - {"unstorable_input"} or any(each.writing for each in used):
            return nothing
        if any(is_outdated() for is_outdated in load.doubts):
            return nothing
        fingerprints = {
            text: _fingerprint_as_cached(request, value) for text, value in found.items()
        }
        tick = min((each.tick for each in used), default=node.spaces.history.tick)
        tick = tick if load.as_of is None else min(tick, load.as_of)
        return _Loaded({text: each for text, each in fingerprints.items() if each}, read, tick)


def _hits(request: Request) -> dict[str, Entry]:
    """The request's keys that were answered by a fresh entry."""
    return {
        text: answer.entry
        for text, answer in request.answers.items()
        if answer.entry and answer.how in (stats.LOCAL_HIT, stats.REDIS_HIT)
    }


def _results(request: Request, load: Load, texts: list[str]) -> dict[str, Any]:
    space = request.space
    if load.error is not None:
        if not request.query.batch and space.coder.absence(load.error):
            return {texts[0]: None}
        space.counters.load_errors += 1
        return {}
    if type(load.result) is CoroutineType:
        load.result.close()
        return {}
    if not request.query.batch:
        return {texts[0]: load.result}
    try:
        found: Mapping[Any, Any] = load.result
        by_text = {space.key_text(key): found[key] for key in found}
    except Exception:  # The next miss will raise it.
        return {}
    return {text: by_text.get(context.plain(text)) for text in texts}


def _fingerprint_as_cached(request: Request, value: Any) -> bytes | None:
    """The fingerprint of the value as a hit would give it. None if it is not cacheable."""
    try:
        if request.query.unless and request.query.unless(value):
            return None
        if value is not None:
            _, held, thaw, _ = request.space.coder.pack(value)
            value = thaw(held) if thaw else held
    except Exception:
        return None
    return fingerprint(value)


def _value(entry: Entry | None) -> Any:
    return None if entry is None or type(entry.value) is Raised else entry.copy()
