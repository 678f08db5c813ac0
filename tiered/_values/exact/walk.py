"""One pass over a value: check its types, convert it for msgspec, plan its copies and size it."""

from collections.abc import Mapping
from datetime import UTC, datetime
from sys import getsizeof
from typing import Any

from tiered._values import classes
from tiered._values.exact import standard
from tiered._values.exact.copying import FLAT_DICT, FLAT_LIST, LINK, SHARE, Plan, plan_of, plan_with
from tiered._values.exact.legend import Legend
from tiered._values.kind import BUFFER, Cells, Kind, extension
from tiered._values.limits import MAX_DEPTH, MAX_MEMORY, too_deep, too_large
from tiered._values.memory import FLOAT, GC, INT, LONGEST_NAME, MOST_NAMES, STR, footprint
from tiered._values.refusal import Refusal, key_step, name_of

_LEAST_INT, _MOST_INT = -(1 << 63), (1 << 64) - 1
_WORTH_REMEMBERING = 2048  # bytes

Trail = tuple[int, ...]  # the ids of the enclosing objects
Walked = tuple[Any, Plan]  # a part's *wire* form, which msgspec can encode, and its copy plan


class Walk:
    """For one value. A plain container is its own wire form, and is not rebuilt."""

    size = 0  # of the value in memory, a shared part counted each time it appears
    # Class-level defaults, since most values change none of them.
    ascii = True
    converted = False  # whether the stored form differs from the loader's
    legend: Legend | None = None
    # Counts the parts that an opaque kind cannot copy: ORM instances, and mutable array cells.
    _uncopied = 0
    _buffers = 0

    def __init__(self, kinds: Mapping[type, tuple[int, Kind]], declared: list[type]) -> None:
        self._kinds = kinds
        self._declared = declared
        self._visited: dict[int, tuple[Walked, int, int, object]] = {}

    def state_of(self, entity: Any, kind: Kind) -> Walked:
        try:
            walked = self._container(kind.split(entity), entity, (), kind)
        except Refusal as refusal:
            raise refusal.inside(f"<{type(entity).__name__}>") from None
        self._weigh(0)
        return walked

    def visit(self, value: Any, trail: Trail) -> Walked:
        # Large parts are remembered, so x = [x, x] fifty times over meets the limit at once.
        if self._visited and (known := self._visited.get(id(value))) and len(trail) <= known[2]:
            self._weigh(known[1])
            self._uncopied += bool(self._uncopied)  # The part may hold one.
            return known[0]
        size, buffers, cls = self.size, self._buffers, type(value)
        if cls is dict or cls is list:
            walked = self._container(value, value, trail, None)
        elif self._is_native(value, cls):
            walked = value, SHARE
        else:
            walked = self._other(value, trail)
        # A reader uses each buffer only once.
        if self.size - size > _WORTH_REMEMBERING and self._buffers == buffers:
            self._visited[id(value)] = walked, self.size - size, len(trail), value
        if self.size > MAX_MEMORY:
            raise too_large()
        return walked

    def _container(self, parts: Any, owner: Any, trail: Trail, kind: Kind | None) -> Walked:
        """A dict or a list. `owner` is the same, or the instance of `kind` that has these parts."""
        if len(trail) >= MAX_DEPTH:
            raise too_deep()
        is_dict, size, wires, mutable = type(parts) is dict, GC + parts.__sizeof__(), parts, {}
        inner: Trail = ()
        for place, item in parts.items() if is_dict else enumerate(parts):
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
                    raise refusal.inside(_step(owner, kind, place)) from None
                if wire is not item:
                    wires = parts.copy() if wires is parts else wires
                    wires[place] = wire
                if plan != SHARE:
                    mutable[place] = plan
        self.size += size
        if not is_dict:
            return wires, plan_with(False, len(parts), mutable) if mutable else FLAT_LIST
        plan = plan_with(True, len(parts), mutable) if mutable else FLAT_DICT
        if len(parts) <= MOST_NAMES:
            for key in parts:
                if type(key) is not str or len(key) > LONGEST_NAME or not key.isascii():
                    break
            else:
                return wires, plan
        return self._with_keys(wires, plan, owner, trail)

    def _with_keys(self, mapping: dict[Any, Any], plan: Plan, owner: Any, trail: Trail) -> Walked:
        """Walks a dict's keys, which are more than field names."""
        keys = list(mapping)
        self.size -= getsizeof(keys)
        try:
            wire, key_plan = self._container(keys, owner, trail, None)
        except Refusal as refusal:
            refusal.steps[-1:] = ["[a key]"]
            raise
        plan = plan if key_plan == FLAT_LIST else None
        if wire is keys:
            return mapping, plan
        number, kind = self._kinds[dict]
        return extension(number, [wire, kind.split(mapping)[1]]), plan

    def _is_native(self, value: Any, cls: type) -> bool:
        """Whether MessagePack has this scalar as it is."""
        if cls is str and not value.isascii():
            self.ascii = False
            try:
                value.encode()
            except UnicodeEncodeError:
                return False
        if (
            cls is str
            or cls is bytes
            or (cls is datetime and value.tzinfo is UTC and not value.fold)
        ):
            self.size += value.__sizeof__()
            return True
        if cls is int:
            return bool(_LEAST_INT <= value <= _MOST_INT)
        return value is None or cls is float or cls is bool

    def _other(self, value: Any, trail: Trail) -> Walked:
        cls = type(value)
        if listed := self._kinds.get(cls) or self._kinds.get(standard.stand_in(cls)):
            return self._instance(value, trail, *listed)
        legend = self.legend = self.legend or Legend(self._declared)
        if cls is Cells:
            return self._cells(value.data, trail, legend.buffers)
        if not (kind := legend.kind_for(cls)):
            fix = f"Name {cls.__name__} in the return annotation or in type=, in a union if need be"
            raise Refusal(f"is of type {name_of(cls)}", fix if classes.is_model(cls) else "")
        if kind.convert and (plain := kind.convert(value)) is not value:
            self.converted = True
            return self.visit(plain, trail)
        self.converted |= kind.inexact
        if kind.blank:
            self._uncopied += 1
            return legend.link(value, kind), LINK
        return self._instance(value, trail, legend.number(kind), kind)

    def _instance(self, value: Any, trail: Trail, number: int, kind: Kind) -> Walked:
        size, uncopied, parts = self.size, self._uncopied, kind.split(value)
        if kind.atom:
            wire, plan = self.visit(parts, ())[0], FLAT_LIST
            if kind.frozen:
                self.size = size + footprint(value)
        else:
            wire, plan = self._container(parts, value, trail, kind)
            self._weigh(own_size(value, parts, kind))
        if self._uncopied != uncopied and (kind.atom or kind.opaque):
            return extension(number, wire), None
        return extension(number, wire), plan_of(number, kind, plan)

    def _cells(self, cells: Any, trail: Trail, buffers: list[memoryview]) -> Walked:
        if type(cells) is list:
            wire, plan = self.visit(cells, trail)
            self._uncopied += plan != FLAT_LIST
            return wire, plan
        self.size += cells.nbytes
        self._buffers += 1
        buffers.append(cells)
        return extension(BUFFER, len(buffers) - 1), SHARE

    def _weigh(self, size: int) -> None:
        self.size += size
        if self.size > MAX_MEMORY:
            raise too_large()


def enter(owner: Any, trail: Trail) -> Trail:
    if id(owner) in trail:
        raise Refusal("contains itself")
    return (*trail, id(owner))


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
    return f"[{place}]" if type(owner) in (list, tuple) else key_step(place)
