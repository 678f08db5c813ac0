"""One pass over a value: check its types, convert it for msgspec, plan its copies and size it."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from sys import getsizeof
from typing import Any

from tiered._values import classes
from tiered._values.exact import undeclared
from tiered._values.exact.copying import (
    FLAT_DICT,
    FLAT_LIST,
    KIND,
    LINK,
    SHARE,
    Plan,
    container_plan,
)
from tiered._values.exact.legend import NamedClasses
from tiered._values.exact.standard import ForeignZone, is_foreign_zone
from tiered._values.kind import BUFFER, ENTITY, Buffer, Kind, extension
from tiered._values.limits import MAX_DEPTH, MAX_ENTITIES, MAX_MEMORY, too_deep, too_large
from tiered._values.memory import (
    DICT,
    FLOAT,
    INT,
    LIST,
    LONGEST_NAME,
    MOST_NAMES,
    POINTER,
    STR,
    footprint,
)
from tiered._values.refusal import Refusal, key_step, name_of

_LEAST_INT, _MOST_INT = -(1 << 63), (1 << 64) - 1
_WORTH_REMEMBERING = 2048  # bytes

Trail = tuple[int, ...]  # the ids of the enclosing objects


class Walk:
    """`visit` gives a part's *wire* form, which msgspec can encode, and its copy plan.

    A plain container is its own wire form, and is not rebuilt.
    """

    size = 0  # of the value in memory, a shared part counted each time it appears
    # Class-level defaults, since most values change none of them.
    ascii = True
    converted = False  # whether the stored form differs from the loader's
    named: NamedClasses | None = None
    _in_atom = False  # Inside an atom's parts, whose plans are not used and may be wrong.
    _links = 0  # rises whenever an entity may have been met

    def __init__(self, kinds: Mapping[type, tuple[int, Kind]], declared: list[type]) -> None:
        self._kinds = kinds
        self._declared = declared
        self._visited: dict[int, tuple[Any, Plan, int, int, object]] = {}
        self.buffers: list[memoryview] = []

    def states(self) -> list[tuple[int, Any, Plan]]:
        """For each ORM instance that can be reached: its kind's number, wire form and plan."""
        states = []
        for entity, number, kind in self._entities:  # which grows meanwhile
            try:
                states.append((number, *self._dict(kind.split(entity), entity, (), kind)))
            except Refusal as refusal:
                refusal.steps.append(f"<{type(entity).__name__}>")
                raise
            if self.size > MAX_MEMORY or len(self._entities) > MAX_ENTITIES:
                raise too_large()
        return states

    def visit(self, value: Any, trail: Trail) -> tuple[Any, Plan]:
        before = self.size
        # Large parts are remembered, so x = [x, x] fifty times over meets the limit at once.
        known = self._visited.get(id(value)) if self._visited else None
        if known is not None and len(trail) <= known[3]:
            wire, plan, size = known[:3]
            self.size += size
            self._links += bool(self._links)
        else:
            cls = type(value)
            if cls is dict:
                wire, plan = self._dict(value, value, trail, None)
            elif cls is list:
                wire, plan = self._list(value, value, trail, None)
            elif self._is_native(value, cls):
                wire, plan = value, SHARE
            else:
                wire, plan = self._other(value, trail)
            if self.size - before > _WORTH_REMEMBERING:
                sure = None if self._in_atom else plan
                self._visited[id(value)] = wire, sure, self.size - before, len(trail), value
        if self.size > MAX_MEMORY:
            raise too_large()
        return wire, plan

    def _members(
        self, pairs: Iterable[tuple[Any, Any]], owner: Any, trail: Trail, kind: Kind | None
    ) -> tuple[dict[Any, Any], dict[Any, Plan]]:
        """By place: the wire forms that differ from their members, and the mutable ones' plans."""
        if len(trail) >= MAX_DEPTH:
            raise too_deep()
        changed, mutable = {}, {}
        size = 0
        inner: Trail = ()
        for place, item in pairs:
            cls = type(item)
            if cls is str and item.isascii():
                size += STR + len(item)
            elif cls is int and _LEAST_INT <= item <= _MOST_INT:
                if not -5 <= item <= 256:  # CPython shares small ints.
                    size += INT
            elif cls is float:
                size += FLOAT
            elif item is not None and cls is not bool:
                inner = inner or enter(owner, trail)
                try:
                    wire, plan = self.visit(item, inner)
                except Refusal as refusal:
                    refusal.steps.append(_step(owner, kind, place))
                    raise
                if wire is not item:
                    changed[place] = wire
                if plan != SHARE:
                    mutable[place] = plan
        self.size += size
        return changed, mutable

    def _list(
        self, items: list[Any], owner: Any, trail: Trail, kind: Kind | None
    ) -> tuple[Any, Plan]:
        self.size += LIST + POINTER * len(items)
        changed, mutable = self._members(enumerate(items), owner, trail, kind)
        if changed:
            items = items.copy()
            for index, wire in changed.items():
                items[index] = wire
        return items, container_plan(False, len(items), mutable) if mutable else FLAT_LIST

    def _dict(
        self, mapping: dict[Any, Any], owner: Any, trail: Trail, kind: Kind | None
    ) -> tuple[Any, Plan]:
        self.size += DICT + mapping.__sizeof__()
        changed, mutable = self._members(mapping.items(), owner, trail, kind)
        plan = container_plan(True, len(mapping), mutable) if mutable else FLAT_DICT
        if changed:
            mapping = mapping | changed
        if len(mapping) <= MOST_NAMES:
            for key in mapping:
                if type(key) is not str or len(key) > LONGEST_NAME or not key.isascii():
                    break
            else:
                return mapping, plan
        return self._with_other_keys(mapping, plan, owner, trail)

    def _with_other_keys(
        self, mapping: dict[Any, Any], plan: Plan, owner: Any, trail: Trail
    ) -> tuple[Any, Plan]:
        keys = list(mapping)
        self.size -= LIST + POINTER * len(keys)
        try:
            wire, key_plan = self._list(keys, owner, trail, None)
        except Refusal as refusal:
            refusal.steps[-1:] = ["[a key]"]
            raise
        if wire is not keys:
            number, kind = self._kinds[dict]
            wire = extension(number, [wire, kind.split(mapping)[1]])
        return mapping if wire is keys else wire, plan if key_plan == FLAT_LIST else None

    def _other(self, value: Any, trail: Trail) -> tuple[Any, Plan]:
        cls = type(value)
        if cls is Buffer:
            self.size += value.data.nbytes
            self.buffers.append(value.data)
            return extension(BUFFER, len(self.buffers) - 1), SHARE
        number, kind = self._kinds.get(cls) or self._unlisted(cls)
        if number is None:
            if kind.convert and (plain := kind.convert(value)) is not value:
                self.converted = True
                return self.visit(plain, trail)
            self.converted |= kind.inexact
            number = self._named_classes().number(kind)
            if kind.blank:
                return self._link(value, number, kind), LINK
        size, links = self.size, self._links
        parts = kind.split(value)
        plan: Plan
        if kind.atom:
            inner, self._in_atom = self._in_atom, True
            wire, plan = self.visit(parts, ())[0], FLAT_LIST
            self._in_atom = inner
            if kind.frozen:
                self.size = size + footprint(value)
            suffices = inner or not kind.copier_suffices or kind.copier_suffices(value)
            if self._links != links or not suffices:
                plan = None
        else:
            visit = self._dict if type(parts) is dict else self._list
            wire, plan = visit(parts, value, trail, kind)
            self.size += own_size(value, parts, kind)
            if kind.opaque and self._links != links:
                plan = None
        if self.size > MAX_MEMORY:
            raise too_large()
        return extension(number, wire), kind_plan(number, kind, plan)

    def _link(self, entity: Any, number: int, kind: Kind) -> Any:
        self._links += 1
        if id(entity) not in self._indexes:
            self._indexes[id(entity)] = len(self._entities)
            self._entities.append((entity, number, kind))
        return extension(ENTITY, self._indexes[id(entity)])

    def _named_classes(self) -> NamedClasses:
        if self.named is None:
            self.named = NamedClasses(self._declared)
            self._entities: list[tuple[Any, int, Kind]] = []
            self._indexes: dict[int, int] = {}
        return self.named

    def _is_native(self, value: Any, cls: type) -> bool:
        """Whether MessagePack has this scalar as it is."""
        if cls is str or cls is bytes:
            self.size += value.__sizeof__()
            if cls is str and not value.isascii():
                self.ascii = False
                try:
                    value.encode()
                except UnicodeEncodeError:
                    return False
            return True
        if cls is datetime and value.tzinfo is UTC and not value.fold:
            self.size += value.__sizeof__()
            return True
        if cls is int:
            return bool(_LEAST_INT <= value <= _MOST_INT)
        return value is None or cls is float or cls is bool

    def _unlisted(self, cls: type) -> tuple[int | None, Kind]:
        """A kind from the registry has no number yet."""
        if is_foreign_zone(cls):
            return self._kinds[ForeignZone]
        if stand_in := undeclared.stand_in(cls):
            return self._kinds[stand_in]
        if kind := self._named_classes().kind_for(cls):
            return None, kind
        fix = f"Name {cls.__name__} in the return annotation or in type=, in a union if need be"
        raise Refusal(f"is of type {name_of(cls)}", fix if classes.is_model(cls) else "")


def enter(owner: Any, trail: Trail) -> Trail:
    if id(owner) in trail:
        raise Refusal("contains itself")
    return (*trail, id(owner))


def kind_plan(number: int, kind: Kind, parts: Plan) -> Plan:
    """The plan for an instance, from that for its parts."""
    flat = parts in (FLAT_DICT, FLAT_LIST)
    if flat and kind.frozen:
        return SHARE
    # A set's order differs from one process to the next.
    if parts is None or (not flat and kind.cls in (set, frozenset)):
        return None
    return KIND, number, parts


def own_size(value: Any, parts: Any, kind: Kind) -> int:
    """What an instance weighs beyond its parts, which take the place of its `__dict__`."""
    if kind.fields is not None and type(value).__dictoffset__:
        # The parts may share their keys with the class, which a decoded dict does not.
        keys = getsizeof(dict.fromkeys([*parts])) - getsizeof(parts) if type(parts) is dict else 0
        return getsizeof(value) + keys + kind.extra_size
    return getsizeof(value) - getsizeof(parts) if kind.copier or kind.frozen else 0


def _step(owner: Any, kind: Kind | None, place: Any) -> str:
    if kind is not None and kind.fields is not None:
        return f".{kind.fields[place] if type(place) is int else place}"
    if type(owner) in (list, tuple):
        return f"[{place}]"
    return key_step(place) if type(place) is str else "[...]"
