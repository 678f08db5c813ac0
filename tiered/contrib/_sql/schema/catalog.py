"""What a database says of a name: the views, routines, triggers and keys that no model shows."""

import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from tiered._base.batches import batches
from tiered.contrib._sql.raw_connection import RawConnection, marks
from tiered.contrib._sql.schema.queries import LOOKALIKES, QUERIES
from tiered.contrib._sql.text.parsing import parse
from tiered.contrib._sql.text.statement import Verb, Write
from tiered.contrib._sql.text.steps import script_of
from tiered.contrib._sql.text.words import QUALIFIED, traits_of

# Another program's change of the schema is noticed within this many seconds.
LIFETIME = 60.0
_NAMES_A_QUERY = 400
# Of the statements whose plans are kept.
_MOST_CHARACTERS = 4_000_000

# By the schema that a query names, if any, and its table: all schemas that have such a table.
Ambiguous = dict[tuple[str, str], set[str]]

_WRAPPING = re.compile(
    rf"^\s*CREATE\b.*?\bVIEW\s+(?:IF\s+NOT\s+EXISTS\s+)?{QUALIFIED}\s*(?:\([^)]*\))?\s*AS\b"
    r"|^\s*(?:CREATE\b.*?)?\bBEGIN\b|\bEND\s*$",
    re.I | re.S,
)
_EXPRESSION = re.compile(r"^\s*(?:RETURN\b|SET\s+NEW\s*\.)", re.I)


class Body(NamedTuple):
    """What a view, a policy, a routine or a trigger does, when all of it is understood."""

    reads: frozenset[str] = frozenset()
    writes: tuple[Write, ...] = ()
    calls: frozenset[str] = frozenset()
    # As `traits_of` gives them.
    traits: frozenset[str] = frozenset()


def body_of(text: str, vendor: str, lookalikes: frozenset[str]) -> Body | None:
    """Parse a view's or a routine's text. None unless it is a list of plain statements."""
    steps = script_of(_WRAPPING.sub("", text), vendor).steps if text else ()
    parsed = [parse(_EXPRESSION.sub("SELECT ", step.text), vendor) for step in steps]
    statements = [each for each in parsed if each and not each.settings]
    if not steps or len(statements) < len(steps):
        return None
    return Body(
        frozenset(read.table for each in statements for read in each.reads),
        tuple(write for each in statements for write in each.writes),
        frozenset(call for step in steps for call in step.calls | step.maybe_calls & lookalikes),
        frozenset(trait for step in steps for trait in traits_of(step.text, step.code, vendor)),
    )


class ForeignKey(NamedTuple):
    """A foreign key of the table `child`. An action is "CASCADE", "" for none, or another."""

    child: str
    on_delete: str
    on_update: str
    columns: list[str]
    # [""] if they are not known.
    referred: list[str]
    # The child is in its parent's schema.
    near: bool


@dataclass
class Facts:
    exists: bool = False
    # As they are spelled, by their lower case.
    columns: dict[str, str] = field(default_factory=dict)
    # The columns that an update changes unasked, and the one that `lastrowid` tells.
    computed: set[str] = field(default_factory=set)
    auto: str = ""
    # "" stands for an expression.
    unique: set[frozenset[str]] = field(default_factory=set)
    # The first column of each index, and those of them that have one to themselves.
    indexed: set[str] = field(default_factory=set)
    indexed_alone: set[str] = field(default_factory=set)
    # The driver's type code of each column that has been read.
    codes: dict[str, Any] = field(default_factory=dict)
    # In SQL, and only those in which a session could find a tenant's copy.
    schemas: set[str] = field(default_factory=set)
    # The words that `queries` gives for a table, a trigger or a routine, and "large".
    traits: set[str] = field(default_factory=set)
    views: list[Body | None] = field(default_factory=list)
    policies: list[Body | None] = field(default_factory=list)
    routines: list[Body | None] = field(default_factory=list)
    # PostgreSQL's rules count as triggers, and so do defaults and checks that call a routine.
    triggers: list[tuple[Verb, Body | None]] = field(default_factory=list)
    referrers: list[ForeignKey] = field(default_factory=list)
    # By partitioning or inheritance.
    parents: list[str] = field(default_factory=list)
    children: list[str] = field(default_factory=list)

    def learn(
        self, parse_body: Callable[[str], Body | None], kind: str, first: str, second: str
    ) -> None:
        name = first.lower()
        self.exists |= kind not in ("routine", "key")
        match kind:
            case "table":
                self.schemas |= set() if "temporary" in second or "apart" in second else {first}
                self.traits.update(second.split())
            case "column":
                self.columns[name] = first
                self.computed |= {name} if second == "computed" else set()
                self.auto = name if second == "auto" else self.auto
            case "index" if name:
                self.indexed.add(name.split(",")[0])
                self.indexed_alone |= set() if "," in name else {name}
                self.unique |= {frozenset(name.split(","))} if second else set()
            case "view":
                self.views.append(parse_body(first))
            case "policy":
                self.policies.append(parse_body(first))
            case "routine":
                self.routines.append(parse_body(first))
                self.traits.update(second.split(), () if "stable" in second else ["volatile"])
            case "trigger":
                events = [verb for verb in Verb.ANY if str(verb.name) in second.upper()]
                self.triggers += [(verb, parse_body(first)) for verb in events]
                self.traits.update(["deferred"] if second.endswith("deferred") else [])
            case "key":
                on_delete, on_update, own, referred, near = second.split(";")
                columns = own.lower().split(","), referred.lower().split(",")
                self.referrers.append(ForeignKey(first, on_delete, on_update, *columns, bool(near)))
            case "parent":
                self.parents.append(name)
            case "child":
                self.children.append(name)


def in_several_schemas(facts: Mapping[str, Facts], names: Iterable[tuple[str, str]]) -> Ambiguous:
    """Each name is a schema, or "", and a table."""
    found = {(schema, table): facts[table].schemas for schema, table in sorted(names)}
    return {name: schemas for name, schemas in found.items() if len(schemas) > 1}


class Catalog:
    """What one database has told one role about the names in use."""

    def __init__(self, expired: "Catalog | None" = None) -> None:
        # Asked about with the first name, in one query.
        self._expected = (
            {n for n, each in expired._facts.items() if each.exists} if expired else set()
        )
        self.expires = time.monotonic() + LIFETIME
        self._facts: dict[str, Facts] = {}
        self._lookalikes: dict[str, frozenset[str]] | None = None
        # What has been worked out from the facts, by a key that holds the statement's text.
        self.plans: dict[object, Any] = {}
        self._characters = 0

    def of(self, db: RawConnection, name: str) -> Facts:
        return self._facts.get(name) or self.about(db, [name])[name]

    def about(self, db: RawConnection, names: Collection[str]) -> dict[str, Facts]:
        known, queries = self._facts, QUERIES.get(db.vendor, ())
        if missing := {name for name in names if name not in known}:
            missing, self._expected = missing | self._expected, set()
        for some in batches(list(missing), _NAMES_A_QUERY):
            fresh = {name: Facts(exists=not queries) for name in some}
            parse_body = partial(body_of, vendor=db.vendor, lookalikes=self.lookalikes(db))
            for sql in queries:
                values = list(some) * sql.count("{names}")
                for row in db.query(sql.replace("{names}", marks(len(some))), values):
                    name, *fact = map(_text, row)
                    if name in fresh:
                        fresh[name].learn(parse_body, *fact)
            known.update(fresh)
        return {name: known[name] for name in names}

    def lookalikes(self, db: RawConnection, kind: str = "routine") -> frozenset[str]:
        """The names of that kind that may hide a call. See `queries.LOOKALIKES`."""
        if self._lookalikes is None:
            rows = db.query(LOOKALIKES[db.vendor]) if db.vendor in LOOKALIKES else ()
            self._lookalikes = {
                each: frozenset(_text(name) for name, its_kind in rows if _text(its_kind) == each)
                for each in ("routine", "view")
            }
        return self._lookalikes[kind]

    def known(self, name: str) -> Facts:
        return self._facts.get(name) or Facts()

    def keep(self, key: object, plan: object, characters: int) -> None:
        self._characters += characters
        if self._characters > _MOST_CHARACTERS:
            self.plans, self._characters = {}, characters
        self.plans[key] = plan


def _text(value: str | bytes | None) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes | bytearray) else value or ""
