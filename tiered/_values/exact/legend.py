"""Values that hold registered classes, or subclasses of declared ones.

Such a body is `[legend, sorts, states, value]`. The legend labels the classes, which take their
extension codes from its order, and holds the plans. Many values have the same legend, so a reader
works each one out once.

ORM instances are *entities*: they refer to each other, in cycles too. Each is written once, as a
state, and everywhere else as its index. Its *sort* is the number of a row in the legend, which
gives its class and its state's copy plan. The local tier holds the states and the value with those
indexes left in. A hit makes blank instances, then fills them with copies in which the indexes are
looked up.

The bytes of large arrays are *buffers*. A body that has any begins with the lengths of its
MessagePack and of each buffer, and the buffers come last.
"""

import struct
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Annotated, Any

from msgspec import Meta, Raw
from msgspec.msgpack import Decoder

from tiered._values import labels, limits, registry
from tiered._values.exact import inspection, models
from tiered._values.exact.copying import (
    EACH_ITEM,
    LINK,
    SHARE,
    Deferred,
    Plan,
    compile_plan,
    entities,
    entity_at,
)
from tiered._values.format import Data, Unpacked
from tiered._values.kind import (
    BUFFER,
    ENTITY,
    LARGE,
    Copy,
    Kind,
    decoder,
    encode,
    labelled_number,
)
from tiered._values.memory import footprint
from tiered._values.refusal import Refusal

# Not MessagePack, so a release that does not know one reads a miss.
RECIPES = _PLAIN, _BUFFERED = b"\xc1", b"\xc1\x01"
_LONGEST = 64 << 10
_MOST_REMEMBERED = 1000
_Sorts = Annotated[list[int], Meta(max_length=limits.MAX_ENTITIES)]
_split_body = Decoder(tuple[bytes, _Sorts, Raw, Raw]).decode
_split_states = Decoder(Annotated[list[Raw], Meta(max_length=limits.MAX_ENTITIES)]).decode
# The plans of one entity and of a list of them, which nearly all values with any are.
_ONLY_ENTITIES = (LINK, [EACH_ITEM, LINK])
_read_legend = Decoder(tuple[list[labels.Label], Plan, list[tuple[int, Plan]]]).decode
_model_kind = lru_cache(maxsize=1024)(models.kind_of)
_leads_back = lru_cache(maxsize=1024)(labels.leads_back)

Body = tuple[list[int], Raw, Raw, list[memoryview]]  # sorts, states, value, buffers


class NamedClasses:
    """The classes of one legend. Writers and readers admit them by this one rule."""

    def __init__(self, declared: Iterable[type]) -> None:
        self._bases = set(declared)
        self.kinds: dict[type, tuple[int, Kind]] = {}

    def admits(self, cls: type) -> bool:
        return bool(registry.kind_for(cls)) or not self._bases.isdisjoint(cls.__mro__)

    def kind_for(self, cls: type) -> Kind | None:
        if (kind := registry.kind_for(cls)) or not self.admits(cls):
            return kind
        self._bases.update(labels.declared_alone(cls).models)  # those of its own fields
        return _model_kind(cls)

    def number(self, kind: Kind) -> int:
        if kind.cls not in self.kinds:
            if not _leads_back(kind.cls):
                raise Refusal(
                    f"is of a class that has no name of its own: there are several called"
                    f" {kind.cls.__qualname__}",
                    "Define it once, at the top of a module",
                )
            self.kinds[kind.cls] = labelled_number(len(self.kinds)), kind
        return self.kinds[kind.cls][0]


def write(
    named: NamedClasses, wire: Any, plan: Plan, states: list[tuple[int, Any, Plan]]
) -> tuple[bytes, bytes]:
    """The legend and the MessagePack. `states` has each entity's kind, wire form and plan."""
    names = [labels.label_of(cls) for cls in named.kinds]
    for planned in True, False:
        sorts: dict[tuple[int, Plan], int] = {}
        order = [
            sorts.setdefault((n, own if planned else None), len(sorts)) for n, _, own in states
        ]
        legend = encode([names, plan if planned else None, list(sorts)])
        if len(legend) <= _LONGEST:
            break
    return legend, encode([legend, order, [state for _, state, _ in states], wire])


def with_buffers(data: bytes, buffers: list[memoryview]) -> tuple[bytes, list[Data]]:
    """The recipe, and the body in pieces."""
    if not buffers:
        return _PLAIN, [data]
    pieces: list[Data] = [data, *buffers]
    lengths = struct.pack(f">{len(pieces) + 1}I", len(pieces), *map(len, pieces))
    return _BUFFERED, [lengths, *pieces]


def split(recipe: bytes, body: memoryview) -> tuple[bytes, Body]:
    """The legend, and the rest."""
    buffers: list[memoryview] = []
    if recipe == _BUFFERED:
        count = int.from_bytes(body[:4])
        if count > limits.MAX_BYTES // LARGE + 1:
            raise limits.too_large()
        ends = list(accumulate(struct.unpack_from(f">{count}I", body, 4), initial=4 + 4 * count))
        body, *buffers = (body[start:end] for start, end in pairwise(ends))
    if len(body) > limits.HARMLESS:
        inspection.inspect(body)
    legend, sorts, states, value = _split_body(body)
    return legend, (sorts, states, value, buffers)


class Legend:
    def __init__(
        self, legend: bytes, listed: Mapping[int, Kind], declared: Iterable[type], copy: bool
    ) -> None:
        if len(legend) > _LONGEST:
            raise limits.too_large()
        inspection.inspect(legend)
        names, plan, sorts = _read_legend(legend)
        registry.load_adapters()
        named, kinds = NamedClasses(declared), dict(listed)
        for place, label in enumerate(names):
            kind = named.kind_for(labels.find(label, named.admits))
            assert kind
            kinds[labelled_number(place)] = kind
        self._builders = {ENTITY: entity_at} | {n: kind.build for n, kind in kinds.items()}
        self._read = decoder(self._builders)
        self._shared = plan == SHARE or not copy
        # With no plan to copy by, a hit decodes the parts instead.
        self._planned = not (self._shared or plan is None or any(p is None for _, p in sorts))
        self.copy: Any = compile_plan(plan, kinds) if self._planned else None
        # Whether `copy` takes a whole value.
        self.copies_alone = self._planned and not sorts
        self._only_entities = self._planned and plan in _ONLY_ENTITIES
        self._last: tuple[Raw, Any] = Raw(), None
        self._sorts = [
            (kinds[n].blank, kinds[n].fill, compile_plan(own, kinds) if self._planned else None)
            for n, own in sorts
        ]

    def open(self, body: Body, size: int) -> Unpacked:
        sorts, states, value, buffers = body
        held: Any
        if self._shared:
            made = self._thaw((sorts, _split_states(states), value, buffers))
            return made, made, None, footprint(made) if sorts else size
        if not self._planned:
            parts = sorts, list(map(bytes, _split_states(states))), bytes(value)
            held = *parts, buffers
            return self._thaw(held), held, self._thaw, footprint(parts) + sum(map(len, buffers))
        if not sorts:
            held = Deferred(body, self._decode, self.copy)
            return self._decode(body), held, Deferred.thaw, size
        read = self._reader(buffers)
        token = entities.set(range(len(sorts)))  # each index stands for itself
        try:
            # Each index costs a call to decode, and the next value is likely to have the same.
            last = self._last
            if value != last[0]:
                last = value.copy(), read(value)
                if self._only_entities and len(sorts) <= _MOST_REMEMBERED:
                    self._last = last
            held = sorts, read(states), last[1], []
        finally:
            entities.reset(token)
        return self._thaw(held), held, self._thaw, size

    def _decode(self, body: Body) -> Any:
        return self._reader(body[3])(body[2])

    def _reader(self, buffers: list[memoryview]) -> Copy:
        """For one reading of a body."""
        if not buffers:
            return self._read
        left = limits.MAX_MEMORY

        def buffer(index: int) -> memoryview:
            nonlocal left
            if (left := left - len(buffers[index])) < 0:
                raise limits.too_large()
            return buffers[index]

        return decoder(self._builders | {BUFFER: buffer})

    def _thaw(self, held: tuple[list[int], Any, Any, list[memoryview]]) -> Any:
        sorts, states, value, buffers = held
        read = self._reader(buffers)
        ways: list[Any] = self._sorts
        table: list[Any] = []
        for sort in sorts:
            table.append(ways[sort][0]())
        token = entities.set(table)
        try:
            unfinished, common = [], dict[Any, Any]()
            for index, sort in enumerate(sorts):
                _, fill, copy = ways[sort]
                if finish := fill(table[index], (copy or read)(states[index]), common):
                    unfinished.append(finish)
            for finish in unfinished:
                finish()
            if self._only_entities and type(value) is list:
                return [*map(table.__getitem__, value)]
            return (self.copy or read)(value)
        finally:
            entities.reset(token)
