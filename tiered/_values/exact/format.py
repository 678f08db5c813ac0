"""The default format. The recipe is the copy plan; the body is the size, then MessagePack."""

import struct
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from sys import getsizeof
from typing import Any

from msgspec.msgpack import decode

from tiered._values import classes, registry
from tiered._values.declared import Declared
from tiered._values.exact import inspection, legend, models, standard
from tiered._values.exact.columns import ColumnWalk
from tiered._values.exact.copying import SHARE, Deferred, Plan, compile_plan
from tiered._values.exact.walk import Walk
from tiered._values.format import (
    LONGEST_RECIPE,
    Converted,
    Data,
    Opener,
    Packed,
    Thaw,
    Unpacked,
    header,
    same,
)
from tiered._values.kind import FIRST_MODEL, LARGE, Kind, decoder, encode
from tiered._values.limits import HARMLESS, MAX_BYTES, MAX_MEMORY, too_large
from tiered._values.refusal import Refusal

SIZE = struct.Struct(">I")
_MOST_PLANS = 512


class ExactFormat:
    code = 0

    def __init__(self, declared: Declared, *, copy: bool) -> None:
        self._copy = copy
        self._kinds = _kinds_for(declared)
        self._by_class = {kind.cls: (number, kind) for number, kind in self._kinds.items()}
        self._declared = declared.models
        self._header = partial(header, self.code, declared.fingerprint)
        self._decode = decoder({number: kind.build for number, kind in self._kinds.items()})
        self._planned = lru_cache(_MOST_PLANS)(self._header_and_copier)
        self._legend = lru_cache(_MOST_PLANS)(
            partial(legend.Legend, listed=self._kinds, declared=declared.models, copy=copy)
        )

    def write(self, value: Any) -> Packed:
        try:
            return self._write(value, ColumnWalk(self._by_class, self._declared))
        except (OverflowError, UnicodeEncodeError):  # A huge int or a lone surrogate.
            return self._write(value, Walk(self._by_class, self._declared))

    def _write(self, value: Any, walk: Walk) -> Packed:
        wire, plan = walk.visit(value, ())
        held: object
        if walk.named and walk.named.kinds:
            payload, held, thaw, size = self._write_with_legend(value, walk, wire, plan)
        else:
            start, thaw = self._planned(plan)
            data, size = encode(wire), walk.size
            if large := len(data) > HARMLESS:
                _check(data)
            payload = b"".join((start, SIZE.pack(size), data))
            if thaw is None and not walk.converted:
                # Encoding has left a UTF-8 copy inside each str that is not ASCII.
                held, size = value, size if walk.ascii else size + len(data)
            elif thaw is self._decode:
                held, size = data, getsizeof(data)
            elif thaw and large:
                held, thaw = (
                    Deferred(memoryview(payload)[-len(data) :], self._decode, thaw),
                    Deferred.thaw,
                )
                size = max(size, len(data))
            else:
                held = self._decode(data)
        return payload, held, Converted(thaw or same) if walk.converted else thaw, size

    def _header_and_copier(self, plan: Plan) -> tuple[bytes, Thaw | None]:
        if len(recipe := encode(plan)) > LONGEST_RECIPE:
            recipe, plan = encode(None), None
        return self._header(recipe), self._copier(plan)

    def _copier(self, plan: Plan) -> Thaw | None:
        if plan == SHARE or not self._copy:
            return None
        return self._decode if plan is None else compile_plan(plan, self._kinds)

    def decoder(self, recipe: bytes) -> tuple[Callable[[bytes], Any], int] | None:
        """For `Coder.readers`: what decodes a small body, and how many of its bytes to skip."""
        return None if recipe in legend.RECIPES else (self._decode, SIZE.size)

    def opener(self, recipe: bytes, same_type: bool) -> Opener:
        if recipe in legend.RECIPES:
            return partial(self._open_with_legend, recipe)
        read, read_size, thaw = self._decode, SIZE.unpack_from, self._copier(decode(recipe))

        def open_body(payload: Data, start: int) -> Unpacked:
            (size,) = read_size(payload, start)
            if size > MAX_MEMORY:
                raise too_large()
            if large := len(payload) > HARMLESS:
                data: Data = memoryview(payload)[start + 4 :]
                inspection.inspect(data)
                size = max(size, len(data))  # a false size must not hide a large value
            else:
                data = payload[start + 4 :]
            value = read(data)
            if thaw is None:
                return value, value, None, size
            if thaw is read:
                return value, data, read, getsizeof(b"") + len(data)
            if large:
                return value, Deferred(data, read, thaw), Deferred.thaw, size
            return thaw(value), value, thaw, size

        return open_body

    def _write_with_legend(self, value: Any, walk: Walk, wire: Any, plan: Plan) -> Packed:
        assert walk.named
        text, data = legend.write(walk.named, wire, plan, walk.states())
        recipe, chunks = legend.with_buffers(data, walk.buffers)
        _check(data, sum(map(len, chunks)))
        start, reader = self._header(recipe), self._legend(text)
        payload = b"".join((start, SIZE.pack(walk.size), *chunks))
        # A value is decoded once to prove that it can be, but a large one is only copied.
        if reader.copies_alone and len(payload) > LARGE and not walk.converted:
            return payload, reader.copy(value), reader.copy, walk.size
        _, body = legend.split(recipe, memoryview(payload)[len(start) + SIZE.size :])
        return payload, *reader.open(body, walk.size)[1:]

    def _open_with_legend(self, recipe: bytes, payload: Data, start: int) -> Unpacked:
        (size,) = SIZE.unpack_from(payload, start)
        if size > MAX_MEMORY:
            raise too_large()
        text, body = legend.split(recipe, memoryview(payload)[start + SIZE.size :])
        return self._legend(text).open(body, max(size, len(payload) // 8))


def _check(data: bytes, total: int = 0) -> None:
    if max(len(data), total) > MAX_BYTES - SIZE.size:
        raise too_large()
    inspection.inspect(data)


def _kinds_for(declared: Declared) -> dict[int, Kind]:
    kinds = dict(enumerate(standard.KINDS))
    for number, cls in enumerate(declared.models, FIRST_MODEL):
        with suppress(Refusal):  # Its instances are pickled.
            if not (cls in standard.LISTED or classes.is_orm(cls) or registry.kind_for(cls)):
                kinds[number] = models.kind_of(cls)
    return kinds
