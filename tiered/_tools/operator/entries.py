"""The entries in Redis, as a node would judge them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from tiered._base.batches import batches
from tiered._base.budget import Budget, NoReply
from tiered._config.settings import NamespaceSettings
from tiered._core import ambient, context
from tiered._core.coherence.floors import Floors
from tiered._core.targets import VERSION_MARK, covering_tags, namespaces_of, target_of, version_tag
from tiered._fleet.messages import Report
from tiered._fleet.profiles import HAS_SECRETS, STORED_VERSION
from tiered._store import record
from tiered._store.events import Kind, Target
from tiered._store.floors import Floor, group_of
from tiered._store.protocol import Era
from tiered._store.record import Record
from tiered._tools.operator import key_names, values
from tiered._tools.operator.operator import Operator

State = Literal["live", "absent", "expired", "loading", "gone", "unreadable", "missing"]

SERVED = ("live", "absent")
MEANINGS = {
    "live": "nodes serve it",
    "absent": "nodes answer that the key does not exist",
    "expired": "it is served only as a stale value",
    "loading": "a node is loading it, or it has just been invalidated",
    "unreadable": "it is damaged or of another format, and counts as a miss",
    "missing": "Redis does not hold it",
}
# Whole values are read, since only their checksum tells a damaged one.
_ENTRIES_A_READ = 100


class Finding(NamedTuple):
    text: str
    state: State
    # Why it is gone.
    cause: str | None = None
    record: Record | None = None
    size: int = 0
    # The log server's clock when it was read.
    now: float = 0.0

    @property
    def stored(self) -> Record | None:
        """Its record, unless that is a mere lease."""
        return self.record if self.record and self.record.kind != record.LEASE else None

    def summary(self) -> dict[str, Any]:
        """`expires_in` is negative once it has expired, and None with no value or no ttl."""
        entry = self.stored
        left = entry.expires - self.now if entry else math.inf
        return {
            "key": key_names.shown(self.text),
            "state": self.state,
            "cause": self.cause,
            "expires_in": left if math.isfinite(left) else None,
            "bytes": self.size,
        }

    def details(self) -> dict[str, Any]:
        if not (entry := self.stored):
            return self.summary()
        return {
            **self.summary(),
            "age": max(self.now - entry.born, 0.0),
            **tags_and_inputs(entry.tags),
            "reloading": self.now < entry.leased_until,
            "counter": entry.kind >= record.COUNTER,
        }

    def value(self, as_json: bool) -> dict[str, Any]:
        """Empty unless it holds one."""
        if not (self.record and self.record.kind & 1):
            return {}
        if values.is_session(self.text):
            return {"withheld": values.SESSION}
        return values.describe(self.record.payload, added=self.record.added, as_json=as_json)


def tags_and_inputs(tags: Iterable[str]) -> dict[str, Any]:
    """An input with no key is any key of its namespace; with no namespace either, any tag."""
    targets = [target_of(tag) for tag in tags if VERSION_MARK not in tag]
    return {
        "tags": [key_names.shown(name) for kind, _, name in targets if kind is Kind.TAG and name],
        "inputs": [
            {"namespace": namespace or None, "key": key_names.shown(name) or None}
            for kind, namespace, name in targets
            if kind is Kind.KEY or not name
        ],
    }


class Examiner:
    """One namespace's entries, by the log and by the settings of the live nodes that read it."""

    def __init__(self, operator: Operator, namespace: str, nodes: Sequence[Report]) -> None:
        self.operator = operator
        self.namespace = namespace
        # An entry counts as served if any node may serve it, such as one with unknown settings.
        readers = list(operator.settings_of(nodes, namespace).values())
        self.nodes = nodes
        # Whether its function may have secret arguments. None if no node can tell.
        told = [each[HAS_SECRETS] for each in readers if HAS_SECRETS in each]
        self.has_secrets: bool | None = any(told) if told else None
        self._space = space = operator.node.new_space(namespace, NamespaceSettings())
        space.is_session = values.is_session
        space.needs_no_witness = any(
            values.is_backend(s) or s.get("survive_restarts") for s in readers
        )
        self.prefix = space.prefix
        self._input_versions: dict[str, list[set[str]]] = {}
        known = readers if all(readers) else []
        self._versions = {bytes.fromhex(each.get(STORED_VERSION, "")) for each in known}
        self._ttl, self._absent_ttl = (
            max((_seconds(each.get(name)) for each in known), default=math.inf)
            for name in ("ttl", "absent_ttl")
        )

    def examine(self, texts: Sequence[str]) -> list[Finding]:
        operator = self.operator
        sizes: list[int | None] = []
        records: list[Record | None] = []
        for some in batches(texts, _ENTRIES_A_READ):
            found = operator.run(self._read, some)
            sizes += (None if raw is None else len(raw) for raw in found)
            records += map(record.unpack, found)
            if len(texts) > _ENTRIES_A_READ:  # In a listing, keep only the payloads' versions.
                for each in filter(None, records[-len(found) :]):
                    each.payload = each.payload[:16]
        floors, told, now = self._floors(list(filter(None, records)))
        findings = []
        for text, size, entry in zip(texts, sizes, records, strict=True):
            if entry is None:
                state: State = "missing" if size is None else "unreadable"
                findings.append(Finding(text, state, size=size or 0))
                continue
            self._shorten(entry)
            cause = self._overtaken(text, entry, floors, told)
            state = "gone" if cause else _state(entry, now)
            findings.append(Finding(text, state, cause, entry, size or 0, now))
        return findings

    def contexts(self, finding: Finding) -> list[dict[str, Any]]:
        """Whom an entry is for. A context that its loader read is `learned`: it is the `vary_by`
        of that `namespace`, or what is active in that module of Django."""
        own = finding.record.context if finding.record else ""
        if not (found := key_names.contexts(finding.text + own)):
            return []
        prefix_of = self.operator.node.remote.entry_prefix
        listed = {name for node in self.nodes for name in node.stats}
        names = {context.label_of(prefix_of(name)): name for name in listed}
        names |= {context.label_of(name.encode()): name for name in ambient.DJANGO}
        return [
            {
                "context": each and key_names.shown(each),
                "learned": bool(label),
                "namespace": names.get(label or ""),
            }
            for label, each in found
        ]

    async def _read(self, budget: Budget, texts: Sequence[str]) -> list[bytes | None]:
        names = [self.prefix + text.encode(errors="surrogateescape") for text in texts]
        found = []
        for raw in await self.operator.store.read(budget, names):
            if isinstance(raw, NoReply):
                raise raw
            found.append(raw)
        return found

    def _floors(self, entries: list[Record]) -> tuple[Floors, dict[str, Floor], float]:
        """The floors that a new node would judge these entries by, and Redis's time."""
        operator = self.operator
        while page := operator.page():
            floors = Floors(page.head.epoch, page.head.position, page.floors, page.era)
            # Tag by tag, so that the one which ended an entry can be named.
            asked = ((tag, each) for each in entries for tag in each.tags)
            tags = sorted({t for tag, at in asked for t in floors.judge([tag], at.position) or ()})
            told = operator.run(operator.store.tag_floors, floors.epoch, tags)
            if told is not None:  # Or else the epoch has just ended.
                return floors, dict(zip(tags, told, strict=True)), page.time
        return Floors(b"", 0, {}, Era(0, 0)), {}, operator.now()

    def _shorten(self, entry: Record) -> None:
        """An entry that got its ttl from its namespace obeys its reader's."""
        if entry.kind == record.ORDINARY_VALUE:
            entry.expires = min(entry.expires, entry.born + self._ttl)
        elif not entry.kind & 1 and record.without_version(entry.payload):
            entry.expires = min(entry.expires, entry.born + self._absent_ttl)

    def _overtaken(
        self, text: str, entry: Record, floors: Floors, told: dict[str, Floor]
    ) -> str | None:
        if not floors.keeps(self._space, text, entry):
            if not floors.admits(entry.epoch, entry.position):
                return "Redis has since lost data, been rolled back or failed over"
            whole = entry.position < floors.groups.get(group_of(Kind.CLEAR, self.namespace), 0)
            return self._cause(
                (Kind.CLEAR if whole else Kind.CLEAR_ABSENT, self.namespace, ""), text
            )
        age = entry.position, entry.stored_at, entry.durable
        if tag := next((t for t in entry.tags if floors.judge([t], *age, told) is None), None):
            wide = (each for each in covering_tags([tag]) if each[0] > Kind.TAG)
            cleared = (t for t in wide if entry.position < floors.groups.get(group_of(*t[:2]), 0))
            return self._cause(next(cleared, target_of(tag)), text)
        version = entry.payload.removesuffix(record.without_version(entry.payload))
        if entry.kind and self._versions and version not in self._versions:
            return "it is of another version than the live nodes read"
        for name in namespaces_of(map(target_of, entry.tags)):
            read = {tag for tag in entry.tags if tag.startswith(version_tag(name, b""))}
            if (wanted := self._versions_of_input(name)) and read not in wanted:
                return f"its input {name} was of another version than the live nodes read"
        return None

    def _versions_of_input(self, name: str) -> list[set[str]]:
        """The version tags that each reader asks for. Empty if one may take any."""
        if name not in self._input_versions:
            readers = [node for node in self.nodes if self.namespace in node.stats]
            settings = self.operator.settings_of(readers, name)
            known = name != self.namespace and all(settings.get(node.id) for node in readers)
            versions = {each.get(STORED_VERSION) for each in settings.values() if known}
            self._input_versions[name] = [
                {version_tag(name, bytes.fromhex(each))} if each else set() for each in versions
            ]
        return self._input_versions[name]

    def _cause(self, target: Target, text: str) -> str:
        kind, namespace, name = target
        whose = "the namespace" if namespace == self.namespace else f"its input {namespace}"
        if target == (Kind.KEY, self.namespace, context.plain(text)):
            return "its key was invalidated"
        name = key_names.shown(name) or "(any)"
        return {
            Kind.KEY: f"its input {namespace} {name} was invalidated",
            Kind.TAG: f"the tag {name} was invalidated",
            Kind.CLEAR: f"{whose} was cleared",
            Kind.CLEAR_ABSENT: f"{whose}'s absents were cleared",
            Kind.ALL_TAGS: "all tags were invalidated",
        }[kind]


def _seconds(ttl: object) -> float:
    """No limit if the ttl is a function, which cannot be called from here."""
    return ttl if isinstance(ttl, int | float) else math.inf


def _state(entry: Record, now: float) -> State:
    if entry.kind == record.LEASE:
        return "loading" if now < entry.leased_until else "missing"
    if now >= entry.expires:
        return "expired"
    return "live" if entry.kind & 1 else "absent"
