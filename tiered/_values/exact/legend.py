"""Values that hold registered classes, or subclasses of declared ones.

Such a body is `[legend, sorts, states, value]`. The legend labels the classes, which take their
extension codes from its order, and holds the plans. Many values have the same legend, so a reader
works each one out once.

ORM instances are *entities*: they refer to each other, in cycles too. Each is written once, as a
state, and everywhere else as its index. Its *sort* is the number of a row in the legend, which
gives its class and its state's copy plan. The local tier holds the states and the value with those
indexes left in. A hit makes blank instances, then fills them with copies in which the indexes are
looked up.

The bytes of large arrays are *buffers*, which are kept apart so that they are copied only once. A
body that has any is a MessagePack list of bytes: the body described above, then the buffers.
"""

import struct
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Annotated, Any

from msgspec import Meta, Raw
from msgspec.msgpack import Decoder

from tiered._values import classes, labels, registry
from tiered._values.exact import inspection, models
from tiered._values.exact.copying import (
    EACH_ITEM,
    LINK,
    SHARE,
    Deferred,
    Plan,
    compile_plan,
    entities,
)
from tiered._values.format import Data, Unpacked
from tiered._values.kind import BUFFER, ENTITY, Kind, decoder, encode, extension, labelled_number
from tiered._values.limits import HARMLESS, LARGE, MAX_BYTES, MAX_ENTITIES, too_large
from tiered._values.memory import footprint
from tiered._values.refusal import Refusal

# Not MessagePack, so a release that does not know one reads a miss.
RECIPES = _PLAIN, _BUFFERED = b"\xc1", b"\xc1\x01"
_LONGEST = 64 << 10
_ARRAY32, _BIN32 = 0xDD, 0xC6  # MessagePack's tags. msgspec would copy the buffers once more.
_Sorts = Annotated[list[int], Meta(max_length=MAX_ENTITIES)]
_split_body = Decoder(tuple[bytes, _Sorts, Raw, Raw]).decode
_split_states = Decoder(Annotated[list[Raw], Meta(max_length=MAX_ENTITIES)]).decode
_split_buffers = Decoder(Annotated[list[memoryview], Meta(max_length=MAX_BYTES // LARGE)]).decode
_read_legend = Decoder(tuple[list[labels.Label], Plan, list[tuple[int, Plan]]]).decode
_model_kind = classes.by_class(models.kind_of)

Body = tuple[list[int], Raw, Raw, list[memoryview]]  # sorts, states, value, buffers


class Legend:
    """Collects the classes, entities and buffers of a value that is being written."""

    def __init__(self, declared: Iterable[type]) -> None:
        self._bases = set(declared)
        self.numbers: dict[type, int] = {}
        self.buffers: list[memoryview] = []
        self._entities: list[tuple[Any, Kind]] = []
        self._indexes: dict[int, int] = {}

    def admits(self, cls: type) -> bool:
        """Whether a legend may name the class. Readers apply the same rule."""
        return bool(registry.kind_for(cls)) or not self._bases.isdisjoint(cls.__mro__)

    def kind_for(self, cls: type) -> Kind | None:
        if (kind := registry.kind_for(cls)) or not self.admits(cls):
            return kind
        self._bases.update(labels.declared_alone(cls).models)  # those of its own fields
        return _model_kind(cls)

    def number(self, kind: Kind) -> int:
        if kind.cls not in self.numbers and not labels.leads_back(kind.cls):
            raise Refusal(
                "is of a class that has no name of its own: there are several called"
                f" {kind.cls.__qualname__}",
                "Define it once, at the top of a module",
            )
        return self.numbers.setdefault(kind.cls, labelled_number(len(self.numbers)))

    def link(self, entity: Any, kind: Kind) -> Any:
        """An entity's wire form."""
        if (index := self._indexes.setdefault(id(entity), len(self._indexes))) >= MAX_ENTITIES:
            raise too_large()
        if index == len(self._entities):
            self.number(kind)
            self._entities.append((entity, kind))
        return extension(ENTITY, index)

    def write(
        self, wire: Any, plan: Plan, state_of: Callable[[Any, Kind], tuple[Any, Plan]]
    ) -> tuple[bytes, list[Data]]:
        """The recipe, and the body in pieces."""
        # Walking a state adds the entities that it refers to, and the loop reaches those too.
        states = [(self.numbers[kind.cls], *state_of(each, kind)) for each, kind in self._entities]
        names = list(map(labels.label_of, self.numbers))
        for planned in True, False:
            rows: dict[tuple[int, Plan], int] = {}
            sorts = [rows.setdefault((n, p if planned else None), len(rows)) for n, _, p in states]
            if len(legend := encode([names, plan if planned else None, list(rows)])) <= _LONGEST:
                break
        data = encode([legend, sorts, [state for _, state, _ in states], wire])
        if not self.buffers:
            return _PLAIN, [data]
        pieces: list[Data] = [struct.pack(">BI", _ARRAY32, 1 + len(self.buffers))]
        for piece in memoryview(data), *self.buffers:
            pieces += struct.pack(">BI", _BIN32, len(piece)), piece
        return _BUFFERED, pieces


def split(recipe: bytes, data: memoryview) -> tuple[bytes, Body]:
    """The legend, and the rest."""
    data, *buffers = _split_buffers(data) if recipe == _BUFFERED else [data]
    inspection.inspect(data)
    legend, sorts, states, value = _split_body(data)
    return legend, (sorts, states, value, buffers)


class LegendReader:
    """Opens the bodies that have one legend."""

    def __init__(
        self, legend: bytes, listed: Mapping[int, Kind], declared: Iterable[type], copy: bool
    ) -> None:
        if len(legend) > _LONGEST:
            raise too_large()
        inspection.inspect(legend)
        names, plan, sorts = _read_legend(legend)
        registry.load_adapters()
        named, kinds = Legend(declared), dict[int, Any](listed)
        for place, label in enumerate(names):
            kinds[labelled_number(place)] = named.kind_for(labels.find(label, named.admits))
        self._builders = {n: kind.build for n, kind in kinds.items()}
        self._builders[ENTITY] = compile_plan(LINK, kinds)
        self._read = decoder(self._builders)
        self._shared = plan == SHARE or not copy
        planned = not (self._shared or plan is None or any(own is None for _, own in sorts))
        self.copy = compile_plan(plan, kinds) if planned else None
        self._sorts: list[Any] = [
            (kinds[n].blank, kinds[n].fill, planned and compile_plan(own, kinds))
            for n, own in sorts
        ]
        # Each index costs a call to decode, and lists of entities have the same ones.
        self._read_short = lru_cache(8 if plan == [EACH_ITEM, LINK] else 0)(self._read)

    def open(self, body: Body, length: int, size: int) -> Unpacked:
        sorts, states, value, buffers = body
        if self._shared:
            made = self._decode(body)
            return made, made, None, footprint(made) if sorts else size
        if not self.copy:
            return self._decode(body), body, self._decode, length
        if not sorts:
            return self._decode(body), Deferred(body, self._decode, self.copy), Deferred.thaw, size
        read = self._reader(buffers)
        token = entities.set(range(len(sorts)))  # each index stands for itself
        try:
            is_short = len(value) < HARMLESS and not buffers
            held = sorts, read(states), self._read_short(bytes(value)) if is_short else read(value)
        finally:
            entities.reset(token)
        return self._thaw(held), held, self._thaw, size

    def _reader(self, buffers: list[memoryview]) -> Callable[[Any], Any]:
        """For one reading of a body. Forged bytes cannot use a buffer twice to fill the memory."""
        if not buffers:
            return self._read
        return decoder(self._builders | {BUFFER: dict(enumerate(buffers)).pop})

    def _decode(self, body: Body) -> Any:
        sorts, states, value, buffers = body
        read = self._reader(buffers)
        return self._thaw((sorts, _split_states(states), value), read) if sorts else read(value)

    def _thaw(self, held: tuple[list[int], Any, Any], read: Any = None) -> Any:
        """Builds the entities and the value, by their plans or else by `read`."""
        sorts, states, value = held
        ways, unfinished, table = self._sorts, [], []
        for sort in sorts:
            table.append(ways[sort][0]())
        common: dict[Any, Any] = {}
        token = entities.set(table)
        try:
            for index, sort in enumerate(sorts):
                _, fill, copy = ways[sort]
                if finish := fill(table[index], (copy or read)(states[index]), common):
                    unfinished.append(finish)
            for finish in unfinished:
                finish()
            return (self.copy or read)(value)
        finally:
            entities.reset(token)
