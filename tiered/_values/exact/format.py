"""The default format. The recipe is the copy plan; the body is the size, then MessagePack."""

import struct
from functools import lru_cache, partial
from sys import getsizeof
from typing import Any

from msgspec.msgpack import decode

from tiered._base.interrupts import suppress_failure
from tiered._values import classes, registry
from tiered._values.declared import Declared
from tiered._values.exact import inspection, legend, models, standard
from tiered._values.exact.columns import ColumnWalk
from tiered._values.exact.copying import SHARE, Deferred, Plan, compile_plan
from tiered._values.exact.walk import Walk
from tiered._values.format import Data, Opener, Packed, Thaw, Unpacked, converted, header
from tiered._values.kind import FIRST_MODEL, decoder, encode
from tiered._values.limits import HARMLESS, LARGE, MAX_BYTES, MAX_MEMORY, too_large

SIZE = struct.Struct(">I")
_MOST_PLANS = 512
_LONGEST_RECIPE = 240


class ExactFormat:
    code, name = 0, "the default codec"

    def __init__(self, declared: Declared, *, copy: bool) -> None:
        self._copy = copy
        self._kinds = kinds = dict(enumerate(standard.KINDS))
        for number, cls in enumerate(declared.models, FIRST_MODEL):
            with suppress_failure():  # Its instances are then pickled.
                if not (cls in standard.LISTED or classes.is_orm(cls) or registry.kind_for(cls)):
                    kinds[number] = models.kind_of(cls)
        self._by_class = {kind.cls: (number, kind) for number, kind in kinds.items()}
        self._declared = declared.models
        self._header = partial(header, self.code, declared.fingerprint)
        self._decode = decoder({number: kind.build for number, kind in kinds.items()})
        self._planned = lru_cache(_MOST_PLANS)(self._header_and_copier)
        self._legend = lru_cache(_MOST_PLANS)(
            partial(legend.LegendReader, listed=kinds, declared=declared.models, copy=copy)
        )

    def write(self, value: Any) -> Packed:
        try:
            return self._write(value, ColumnWalk(self._by_class, self._declared))
        except (OverflowError, UnicodeEncodeError):  # A huge int or a lone surrogate.
            return self._write(value, Walk(self._by_class, self._declared))

    def _write(self, value: Any, walk: Walk) -> Packed:
        wire, plan = walk.visit(value, ())
        held: object
        if walk.legend and walk.legend.numbers:
            recipe, pieces = walk.legend.write(wire, plan, walk.state_of)
            start, size = self._header(recipe), walk.size
            payload = b"".join((start, SIZE.pack(size), *pieces))
            text, body = legend.split(recipe, _body(payload, len(start)))
            reader = self._legend(text)
            # A value is decoded once to prove that it can be, but a large one is only copied.
            if reader.copy and len(payload) > LARGE and not (body[0] or walk.converted):
                return payload, reader.copy(value), reader.copy, size
            _, held, thaw, size = reader.open(body, len(payload), size)
        else:
            (start, thaw), data, size = self._planned(plan), encode(wire), walk.size
            payload = b"".join((start, SIZE.pack(size), data))
            if large := len(data) > HARMLESS:
                inspection.inspect(view := _body(payload, len(start)))
            if thaw is None and not walk.converted:
                # Encoding has left a UTF-8 copy inside each str that is not ASCII.
                held, size = value, size if walk.ascii else size + len(data)
            elif thaw is self._decode:
                held, size = data, getsizeof(data)
            elif thaw and large:
                held, thaw = Deferred(view, self._decode, thaw), Deferred.thaw
                size = max(size, len(data))
            else:
                held = self._decode(data)
        return payload, held, converted(thaw) if walk.converted else thaw, size

    def _header_and_copier(self, plan: Plan) -> tuple[bytes, Thaw | None]:
        if len(recipe := encode(plan)) > _LONGEST_RECIPE:
            recipe, plan = encode(None), None
        if plan == SHARE or not self._copy:
            return self._header(recipe), None
        return self._header(recipe), self._decode if plan is None else compile_plan(
            plan, self._kinds
        )

    def decoder(self, recipe: bytes) -> tuple[Thaw, int] | None:
        """For `Coder.readers`: what decodes a small body, and how many of its bytes to skip."""
        return None if recipe in legend.RECIPES else (self._decode, SIZE.size)

    def opener(self, recipe: bytes, same_type: bool) -> Opener:
        read, read_size, has_legend = self._decode, SIZE.unpack_from, recipe in legend.RECIPES
        thaw = None if has_legend else self._header_and_copier(decode(recipe))[1]

        def open_body(payload: Data, start: int) -> Unpacked:
            (size,), length = read_size(payload, start), len(payload) - start - 4
            if size > MAX_MEMORY:
                raise too_large()
            if has_legend:
                text, body = legend.split(recipe, _body(payload, start))
                return self._legend(text).open(body, length, max(size, length // 8))
            if large := length > HARMLESS:
                inspection.inspect(data := _body(payload, start))
                size = max(size, length)  # A false size must not hide a large value.
            value = read(source := data if large else payload[start + 4 :])
            if thaw is None:
                return value, value, None, size
            if thaw is read:
                return value, source, read, getsizeof(b"") + length
            if large:
                return value, Deferred(source, read, thaw), Deferred.thaw, size
            return thaw(value), value, thaw, size

        return open_body


def _body(payload: Data, start: int) -> memoryview:
    """What follows the header and the size."""
    if len(payload) - start > MAX_BYTES:
        raise too_large()
    return memoryview(payload)[start + SIZE.size :]
