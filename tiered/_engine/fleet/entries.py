"""The entries in Redis, as a node would judge them."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from tiered._base.batches import batches
from tiered._base.call import Busy, Call
from tiered._engine.fleet.operator import Operator
from tiered._shared import record
from tiered._shared.events import Kind, group_of
from tiered._shared.protocol import Page
from tiered._shared.record import Record
from tiered._shared.redis import browse

State = Literal["live", "absent", "expired", "loading", "gone", "unreadable", "missing"]

# Whole values are read, since only their checksum tells a damaged one.
_ENTRIES_A_READ = 100


class Finding(NamedTuple):
    text: str
    state: State
    # What made it gone.
    cause: str | None = None
    record: Record | None = None
    size: int = 0
    # The log server's clock when it was read.
    now: float = 0.0

    @property
    def expires_in(self) -> float | None:
        """Negative once expired. None for what holds no value, or has no ttl."""
        entry = self.record
        if entry and entry.kind != record.LEASE and math.isfinite(entry.expires):
            return entry.expires - self.now
        return None


def examine(operator: Operator, namespace: str, texts: Sequence[str]) -> list[Finding]:
    start = operator.node.entry_prefix(namespace)
    names = [start + text.encode(errors="surrogateescape") for text in texts]

    async def read(call: Call) -> list[bytes | None]:
        values = []
        for raw in await operator.store.read(call, names):
            if isinstance(raw, Busy):
                raise raw
            values.append(raw)
        return values

    found = operator.run(read)
    records = [record.unpack(raw) if raw else None for raw in found]
    page = operator.page()
    tags = sorted({tag for each in records if each for tag in each.tags})
    tag_floors: dict[str, int] = {}
    if page and tags:
        floors = operator.run(operator.store.tag_floors, page.head.epoch, tags)
        if floors is None:
            return examine(operator, namespace, texts)  # The epoch has just ended.
        tag_floors = dict(zip(tags, floors, strict=True))
    findings = []
    for text, raw, entry in zip(texts, found, records, strict=True):
        if entry is None:
            state: State = "missing" if raw is None else "unreadable"
            findings.append(Finding(text, state, size=len(raw or b"")))
            continue
        cause = _overtaken(entry, namespace, page, tag_floors)
        now = page.time if page else operator.run(browse.time, operator.store.link)
        state = "gone" if cause else _state(entry, now)
        findings.append(Finding(text, state, cause, entry, len(raw or b""), now))
    return findings


def walk(operator: Operator, namespace: str) -> Iterator[Finding]:
    """Each of a namespace's entries once, in no order."""
    link, start = operator.store.link, operator.node.entry_prefix(namespace)
    seen: set[bytes] = set()
    for primary in operator.run(browse.primaries, link):
        cursor = None
        while cursor != 0:
            cursor, names = operator.run(browse.scan, link, primary, start, cursor or 0)
            new = set(names) - seen
            seen |= new
            texts = sorted(name[len(start) :].decode(errors="surrogateescape") for name in new)
            for some in batches(texts, _ENTRIES_A_READ):
                findings = examine(operator, namespace, some)
                yield from (each for each in findings if each.state != "missing")


def _state(entry: Record, now: float) -> State:
    if entry.kind == record.LEASE:
        return "loading" if now < entry.leased_until else "missing"
    if now >= entry.expires:
        return "expired"
    return "absent" if entry.kind == record.ABSENT else "live"


def _overtaken(
    entry: Record, namespace: str, page: Page | None, tag_floors: dict[str, int]
) -> str | None:
    if page is None or entry.epoch != page.head.epoch:
        return "Redis has since lost data, been rolled back or failed over"
    floors = {"the namespace was cleared": page.floors.get(group_of(Kind.CLEAR, namespace), 0)}
    if entry.kind != record.VALUE:
        absents = group_of(Kind.CLEAR_ABSENT, namespace)
        floors["the namespace's absents were cleared"] = page.floors.get(absents, 0)
    if entry.tags:
        floors["all tags were invalidated"] = page.floors.get(group_of(Kind.ALL_TAGS, ""), 0)
    floors |= {f"the tag {tag} was invalidated": tag_floors[tag] for tag in entry.tags}
    return next((cause for cause, floor in floors.items() if entry.position < floor), None)
