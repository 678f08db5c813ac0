"""Plans: the least work that isolates one caller's value from the next one's.

The writer sees the whole value, so it notes where the mutable parts are, and the plan travels in
the payload. A reader turns each distinct plan into a function once. A plan is one of:

    SHARE                           nothing in it can change
    FLAT_DICT, FLAT_LIST            a container of such things
    (EACH_VALUE, plan)              a dict whose values all follow one plan
    (EACH_ITEM, plan)               the same for a list
    (AT_KEYS, key, plan, ...)       a dict with a few mutable values
    (AT_INDEXES, index, plan, ...)  the same for a list
    (KIND, number, plan)            another class, and the plan for its parts
    LINK                            an entity's index: see legend.py
    None                            too irregular for a short plan: decode it afresh each time

Plans come from Redis, so each step fails on a value of the wrong type, and never iterates it.
"""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from tiered._base.interrupts import suppress_failure
from tiered._values.kind import Copy, Kind

Plan = Any
SHARE, FLAT_DICT, FLAT_LIST, EACH_VALUE, EACH_ITEM, AT_KEYS, AT_INDEXES, KIND, LINK = range(9)
_MOST_PLACES = 24

entities: ContextVar[Sequence[Any]] = ContextVar("entities")  # of the value that is being built
_SIMPLE: dict[int, Copy] = {
    FLAT_DICT: dict.copy,
    FLAT_LIST: list.copy,
    LINK: lambda index: entities.get()[index],
}


class Deferred:
    """A value that is held as its bytes until its first local hit, which may never come."""

    __slots__ = ("_copy", "_held")

    def __init__(self, data: Any, decode: Copy, copy: Copy) -> None:
        self._held = decode, data
        self._copy: Copy | None = copy

    def thaw(self) -> Any:
        make, source = self._held
        copy, self._copy = self._copy, None
        if copy is not None:
            value = make(source)
            with suppress_failure():  # If its plan does not fit, each hit decodes it.
                twin = copy(value)
                self._held = copy, value
                return twin
        return make(source)


def plan_with(is_dict: bool, length: int, mutable: dict[Any, Plan]) -> Plan:
    """The plan for a dict or list, from those of its mutable members by key or index."""
    if not mutable:
        return FLAT_DICT if is_dict else FLAT_LIST
    if length == len(mutable) and len(plans := set(mutable.values())) == 1:
        return plan_for_each(is_dict, plans.pop())
    plan: Plan = (AT_KEYS if is_dict else AT_INDEXES,)
    for place, inner in mutable.items():
        is_named = not is_dict or (type(place) is str and place.isascii())
        if inner is None or not is_named or len(plan) > 2 * _MOST_PLACES:
            return None
        plan += place, inner
    return plan


def plan_for_each(is_dict: bool, plan: Plan) -> Plan:
    """The plan for a container whose members all follow this one."""
    if plan == SHARE:
        return FLAT_DICT if is_dict else FLAT_LIST
    return plan and (EACH_VALUE if is_dict else EACH_ITEM, plan)


def plan_of(number: int, kind: Kind, parts: Plan) -> Plan:
    """The plan for an instance, from that for its parts."""
    flat = parts in (FLAT_DICT, FLAT_LIST)
    if flat and kind.frozen:
        return SHARE
    # A set's order differs from one process to the next.
    if parts is None or (not flat and kind.cls in (set, frozenset)):
        return None
    return KIND, number, parts


def compile_plan(plan: Plan, kinds: Mapping[int, Kind]) -> Copy:
    if type(plan) is int:
        return _SIMPLE[plan]
    step, *rest = plan
    if step in (AT_KEYS, AT_INDEXES):
        copies = (compile_plan(inner, kinds) for inner in rest[1::2])
        shallow = _SIMPLE[FLAT_DICT if step == AT_KEYS else FLAT_LIST]
        return _at_places(shallow, list(zip(rest[::2], copies, strict=True)))
    copy, iterate, pairs = compile_plan(rest[-1], kinds), list.__iter__, dict.items
    if step == KIND:
        return _kind_copier(kinds[rest[0]], copy)
    if step == EACH_VALUE:
        return lambda mapping: {key: copy(item) for key, item in pairs(mapping)}
    if rest == [LINK]:
        return lambda items: [*map(entities.get().__getitem__, iterate(items))]
    return lambda items: [*map(copy, iterate(items))]


def _at_places(shallow: Copy, places: list[tuple[Any, Copy]]) -> Copy:
    first, copy_first = places[0]

    def copy_one(container: Any) -> Any:
        twin = shallow(container)
        twin[first] = copy_first(twin[first])
        return twin

    def copy_several(container: Any) -> Any:
        twin = shallow(container)
        for place, copy in places:
            twin[place] = copy(twin[place])
        return twin

    return copy_one if len(places) == 1 else copy_several


def _kind_copier(kind: Kind, copy_parts: Copy) -> Copy:
    cls, split, build = kind.cls, kind.split, kind.build

    def copy(value: Any) -> Any:
        if type(value) is not cls:
            raise TypeError
        return build(copy_parts(split(value)))

    return (kind.copier and kind.copier(copy_parts)) or copy
