"""Tells an operator what this node's local tier holds of a key.

The question is announced in the log, so the node has applied every earlier invalidation when it
answers. Comparing values runs the program's codec, so it is done on a thread of its own.
"""

import contextlib
import math
from functools import partial

from xxhash import xxh3_64_hexdigest

from tiered._base.budget import Budget, NoReply
from tiered._base.runtime import BLOCKING, drive
from tiered._base.workers import Workers
from tiered._core import context
from tiered._core.local.entry import Entry
from tiered._core.node import Node
from tiered._core.reading import freshness
from tiered._core.reading.freshness import Verdict
from tiered._core.space import Space
from tiered._fleet import messages
from tiered._fleet.messages import Answer, Copy, Question
from tiered._fleet.reporter import Reporter
from tiered._keys import ends
from tiered._store import record
from tiered._store.record import Record
from tiered._values.coder import Raised, Unreadable
from tiered._values.fingerprint import fingerprint

MOST_VARIANTS = 50
_MOST_WAITING = 64
_LARGEST_PAYLOAD = 16_384


class Answers:
    def __init__(self, node: Node, reporter: Reporter) -> None:
        self._node = node
        self._reporter = reporter
        self._worker = Workers("answers", 1, _MOST_WAITING)

    def expect(self, blob: str) -> None:
        self._worker.submit(partial(self._run, blob))

    def _run(self, blob: str) -> None:
        # An error only means no answer, which the operator sees. The program need not know.
        with contextlib.suppress(Exception):
            drive(self._answer(self._node.remote.budget(BLOCKING), blob))

    async def _answer(self, budget: Budget, blob: str) -> None:
        node, store = self._node, self._node.remote.store
        question = messages.unpack(await store.get_blob(budget, blob), Question)
        if question is None:
            return
        with node.spaces.lock:  # Waits until the question's own event has been applied.
            space = node.spaces.get(question.namespace)
        answer = Answer(opened=space is not None)
        if space:
            self._reporter.listing.watch([space.name])
            self._reporter.hurry()
            node.pulse.nudge()
            answer.words = ends.search(question.words) if question.words else {}
        if space and question.text is not None:
            texts = [question.text, *question.more]
            answer.varies = _varies(space, texts)
            answer.rejects = bool(space.guard and space.guard.excludes(context.plain(texts[0])))
            if fits := space.key_fits:
                answer.mismatched = [text for text in texts if not fits(context.plain(text))]
            answer.copies = await self._copies(budget, space, texts, question.values, blob)
        name = messages.answer_blob(blob.removeprefix(messages.QUESTION), self._reporter.id)
        budget.left = budget.timeout
        await store.put_blob(budget, name, messages.pack(answer), messages.QUESTION_LIFETIME)

    async def _copies(
        self, budget: Budget, space: Space, texts: list[str], values: bool, salt: str
    ) -> list[Copy]:
        if _varies(space, texts):
            keys = set(texts)
            variants = sorted(t for t in space.local.texts() if context.plain(t) in keys)
            texts = texts + variants[: MOST_VARIANTS + 1]
        held = {text: entry for text in texts if (entry := space.local.peek(text))}
        if not held:
            return []
        names = [space.prefix + text.encode() for text in held]
        found = await self._node.remote.store.read(budget, names)
        if failure := next((raw for raw in found if isinstance(raw, NoReply)), None):
            raise failure
        copies = []
        for (text, entry), stored in zip(held.items(), map(record.unpack, found), strict=True):
            value = None if _is_absent(entry) else entry.copy()
            own = fingerprint(value)
            theirs = _stored_fingerprint(space, stored) if space.shared else None
            same = own == theirs if own and theirs else None
            shows = values and not same and value is not None
            payload = space.coder.pack(value)[0] if shows and space.shared else b""
            now = self._node.clock.now()
            copy = Copy(
                text=text,
                state=self._state(space, text, entry, now),
                age=max(now - entry.born, 0.0),
                expires_in=entry.expires - now if math.isfinite(entry.expires) else None,
                tags=list(entry.tags.names) if entry.tags else [],
                fingerprint=xxh3_64_hexdigest(salt.encode() + own)[:6] if own else None,
                same=same,
                payload=payload if len(payload) <= _LARGEST_PAYLOAD else b"",
            )
            if shows and not payload:
                copy.type = type(value).__qualname__
                copy.shown = repr(value)[:_LARGEST_PAYLOAD] if space.settings.show_values else ""
            copies.append(copy)
        return copies

    def _state(self, space: Space, text: str, entry: Entry, now: float) -> str:
        health = self._node.health
        verdict = freshness.judge(text, entry, health, True, freshness.ANY, space.stale_ttl, now)
        if entry.gone() or verdict is Verdict.MISS:
            return "gone"
        if verdict is Verdict.STALE:
            return "stale"
        return "absent" if _is_absent(entry) else "live"


def _varies(space: Space, texts: list[str]) -> bool:
    return space.varies or any((entry := space.local.peek(t)) and entry.context for t in texts)


def _is_absent(entry: Entry) -> bool:
    return entry.value is None or type(entry.value) is Raised


def _stored_fingerprint(space: Space, stored: Record | None) -> bytes | None:
    if stored is None or stored.kind == record.LEASE:
        return None
    if not stored.kind & 1:
        return fingerprint(None)
    try:
        value = space.coder.unpack(stored.payload.removeprefix(space.version))[0]
    except Unreadable:
        return None
    return fingerprint(value + stored.added if stored.added else value)
