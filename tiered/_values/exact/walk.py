"""One pass over a value: check its types, spell it for msgspec, plan its copies and weigh it."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from sys import getsizeof
from types import NoneType
from typing import Any

from msgspec.msgpack import Encoder, Ext

from tiered._values import classes
from tiered._values.exact import columns, undeclared
from tiered._values.exact.columns import LEAST_INT, MOST_INT, STR_SIZE, is_name
from tiered._values.exact.copying import FLAT_DICT, FLAT_LIST, KIND, SHARE, Plan, container_plan
from tiered._values.exact.kind import OVERFLOW, Kind
from tiered._values.exact.standard import ForeignZone, is_foreign_zone
from tiered._values.limits import MAX_DEPTH, MAX_MEMORY, too_deep, too_large
from tiered._values.memory import dict_size
from tiered._values.refusal import Refusal, key_step, name_of

encode = Encoder().encode

_BYTES = getsizeof(b"")
_SCALARS = frozenset({str, bytes, datetime, float, int, bool, NoneType})
_DICT_SIZES = [dict_size(length) for length in range(64)]
_WORTH_REMEMBERING = 2048
_MOST_NAMES = 256

Trail = tuple[int, ...]  # the ids of the enclosing objects


class Walk:
    """`visit` gives what to hand to msgspec, and the plan. Plain containers are not rebuilt."""

    __slots__ = ("_kinds", "_names", "_visited", "ascii", "size")

    def __init__(self, kinds: Mapping[type, tuple[int, Kind]], names: set[str]) -> None:
        self._kinds = kinds
        self._names = names
        self._visited: dict[int, tuple[Any, Plan, int, int, object]] = {}
        self.size = 0  # of the decoded value, in memory
        self.ascii = True

    def visit(self, value: Any, trail: Trail) -> tuple[Any, Plan]:
        before = self.size
        # Large parts are remembered, so x = [x, x] fifty times over meets the limit at once.
        known = self._visited.get(id(value)) if self._visited else None
        if known is not None and len(trail) <= known[3]:
            wire, plan, size = known[:3]
            self.size += size
        else:
            cls = type(value)
            if cls is dict:
                wire, plan = self._dict(value, value, trail, None)
                length = len(value)
                self.size += _DICT_SIZES[length] if length < 64 else dict_size(length)
            elif cls is list:
                wire, plan = self._list(value, value, trail, None)
                self.size += 56 + 8 * len(value)
            else:
                wire, plan = self._other(value, trail)
            if self.size - before > _WORTH_REMEMBERING:
                self._visited[id(value)] = wire, plan, self.size - before, len(trail), value
        if self.size > MAX_MEMORY:
            raise too_large()
        return wire, plan

    def _members(
        self, pairs: Iterable[tuple[Any, Any]], owner: Any, trail: Trail, kind: Kind | None
    ) -> tuple[dict[Any, Any], dict[Any, Plan]]:
        """By place: the members that need another spelling, and the plans of the mutable ones."""
        if len(trail) >= MAX_DEPTH:
            raise too_deep()
        respelled, mutable = {}, {}
        size = 0
        inner: Trail = ()
        for place, item in pairs:
            cls = type(item)
            if cls is str and item.isascii():
                if len(item) > 1:  # shorter ones exist once, as do small integers
                    size += STR_SIZE + len(item)
            elif cls is int and LEAST_INT <= item <= MOST_INT:
                if not -5 <= item <= 256:
                    size += 32
            elif cls is float:
                size += 24
            elif item is not None and cls is not bool:
                if not inner:
                    if id(owner) in trail:
                        raise Refusal("contains itself. Break the cycle, say with an id.")
                    inner = (*trail, id(owner))
                try:
                    wire, plan = self.visit(item, inner)
                except Refusal as refusal:
                    refusal.steps.append(_step(owner, kind, place))
                    raise
                if wire is not item:
                    respelled[place] = wire
                if plan != SHARE:
                    mutable[place] = plan
        self.size += size
        return respelled, mutable

    def _list(
        self, items: list[Any], owner: Any, trail: Trail, kind: Kind | None
    ) -> tuple[Any, Plan]:
        if len(items) >= columns.WORTH_TRYING and len(trail) < MAX_DEPTH - 1:
            surveyed = columns.survey(items)
            if surveyed is not None:
                self.size += surveyed[0]
                # A survey does not tell what text it saw.
                self.ascii = False
                return items, surveyed[1]
        respelled, mutable = self._members(enumerate(items), owner, trail, kind)
        if respelled:
            items = items.copy()
            for index, wire in respelled.items():
                items[index] = wire
        return items, container_plan(False, len(items), mutable) if mutable else FLAT_LIST

    def _dict(
        self, mapping: dict[Any, Any], owner: Any, trail: Trail, kind: Kind | None
    ) -> tuple[Any, Plan]:
        respelled, mutable = self._members(mapping.items(), owner, trail, kind)
        plan = container_plan(True, len(mapping), mutable) if mutable else FLAT_DICT
        if respelled:
            mapping = mapping | respelled
        names = self._names
        for key in mapping:
            if type(key) is not str or key not in names:
                return self._with_new_keys(mapping, plan, owner, trail)
        return mapping, plan

    def _with_new_keys(
        self, mapping: dict[Any, Any], plan: Plan, owner: Any, trail: Trail
    ) -> tuple[Any, Plan]:
        """Checks and weighs the keys. Field names recur and are shared, so they count once."""
        keys = list(mapping)
        if len(keys) <= _MOST_NAMES // 2 and all(map(is_name, keys)):
            if len(self._names) >= _MOST_NAMES:
                self._names.clear()
            new = mapping.keys() - self._names
            self.size += STR_SIZE * len(new) + sum(map(len, new))
            self._names.update(new)
            return mapping, plan
        if type(keys[0]) is not str:
            self.size += dict_size(len(keys), 24) - dict_size(len(keys))
        try:
            wire, key_plan = self._list(keys, owner, trail, None)
        except Refusal as refusal:
            refusal.steps[-1:] = ["[a key]"]
            raise
        if wire is not keys:
            mapping = _extension(self._kinds[dict][0], [wire, list(mapping.values())])
        return mapping, plan if key_plan == FLAT_LIST else None

    def _other(self, value: Any, trail: Trail) -> tuple[Any, Plan]:
        cls = type(value)
        if cls in _SCALARS and self._is_native(value, cls):
            return value, SHARE
        number, kind = self._kinds.get(cls) or self._unlisted(cls)
        parts = kind.split(value)
        if kind.atom:
            before = self.size
            plain = type(parts) is bytes or (type(parts) is str and parts.isascii())
            wire = parts if plain else self.visit(parts, ())[0]
            self.size = before + kind.weigh(value)
            return _extension(number, wire), SHARE if kind.frozen else (KIND, number, FLAT_LIST)
        visit = self._dict if type(parts) is dict else self._list
        wire, plan = visit(parts, value, trail, kind)
        self.size += kind.weigh(value)
        if self.size > MAX_MEMORY:
            raise too_large()
        flat = plan in (FLAT_DICT, FLAT_LIST)
        if flat and kind.frozen:
            plan = SHARE
        elif plan is None or (not flat and cls in (set, frozenset)):
            plan = None  # a set's order differs from one process to the next
        else:
            plan = KIND, number, plan
        return _extension(number, wire), plan

    def _is_native(self, value: Any, cls: type) -> bool:
        """Whether MessagePack has this scalar as it is. If so, it is weighed."""
        if cls is str:
            if not value.isascii():
                self.ascii = False
                try:
                    value.encode()
                except UnicodeEncodeError:
                    return False
                self.size += (value + " ").__sizeof__()  # a new str has no UTF-8 form cached
                return True
            self.size += STR_SIZE + len(value)
        elif cls is bytes:
            self.size += _BYTES + len(value)
        elif cls is datetime and value.tzinfo is UTC and not value.fold:
            self.size += 48
        elif cls is float or (cls is int and LEAST_INT <= value <= MOST_INT):
            self.size += value.__sizeof__()
        else:
            return value is None or cls is bool
        return True

    def _unlisted(self, cls: type) -> tuple[int, Kind]:
        if is_foreign_zone(cls):
            return self._kinds[ForeignZone]
        if stand_in := undeclared.stand_in(cls):
            return self._kinds[stand_in]
        name = name_of(cls)
        base = next((base for base in cls.__mro__ if base in self._kinds), None)
        base = base or next((base for base in (list, float, bytes) if issubclass(cls, base)), None)
        if classes.is_secret(cls):
            fix = 'Secrets are never serialized: leave it out, or use tiers="local" with copy=False'
        elif classes.is_orm(cls):
            fix = "Copy what you need from the ORM object into a dataclass or a dict"
        elif classes.is_model(cls):
            fix = f"Name {cls.__name__} in the return annotation or in type=, in a union if need be"
        elif base is not None:
            fix = f"It would come back as its base class: convert it to {base.__name__}"
        else:
            fix = "Convert it to a supported type, or use codec=tiered.SignedPickle(secret)"
        raise Refusal(f"is of type {name}, which would not come back the same. {fix}.")


def _extension(number: int, parts: Any) -> Any:
    if number >= OVERFLOW:
        number, parts = OVERFLOW, [number, parts]
    return Ext(number, encode(parts))


def _step(owner: Any, kind: Kind | None, place: Any) -> str:
    if kind is not None and kind.fields is not None:
        return f".{kind.fields[place] if type(place) is int else place}"
    if type(owner) in (list, tuple):
        return f"[{place}]"
    return key_step(place) if type(place) is str else "[...]"
