"""The default format. The recipe is the copy plan; the body is the size, then MessagePack."""

import struct
from collections import abc
from inspect import isabstract
from sys import getsizeof
from types import NoneType
from typing import Any

from msgspec.msgpack import Decoder, decode

from tiered._values import classes
from tiered._values.declared import Declared
from tiered._values.exact import inspection, models, standard
from tiered._values.exact.copying import SHARE, compile_plan
from tiered._values.exact.kind import FIRST_MODEL, OVERFLOW, Kind
from tiered._values.exact.walk import Walk, encode
from tiered._values.format import LONGEST_RECIPE, Opener, Unpacked, Written
from tiered._values.limits import HARMLESS, MAX_BYTES, MAX_MEMORY, too_large
from tiered._values.refusal import Refusal, name_of

SIZE = struct.Struct(">I")
_NATIVE = (list, float, bytes, bool, NoneType)
_NO_PLAN = encode(None)
_MOST_OPENERS = 512


class ExactFormat:
    code = 0

    def __init__(self, declared: Declared, *, copy: bool) -> None:
        self._copy = copy
        self._kinds = _kinds_for(declared)
        self._by_class = {kind.cls: (number, kind) for number, kind in self._kinds.items()}
        self._names: set[str] = set()
        self._openers: dict[bytes, Opener] = {}
        builders = {number: kind.build for number, kind in self._kinds.items()}

        def build(code: int, data: memoryview) -> Any:
            if code == OVERFLOW:
                code, parts = read(data)
                return builders[code](parts)
            return builders[code](read(data))

        read = self._decode = Decoder(ext_hook=build).decode

    def write(self, value: Any) -> Written:
        walk = Walk(self._by_class, self._names)
        wire, plan = walk.visit(value, ())
        body = SIZE.pack(walk.size) + encode(wire)
        if len(body) > MAX_BYTES:
            raise too_large()
        recipe = encode(plan)
        if len(recipe) > LONGEST_RECIPE:
            recipe = _NO_PLAN
        opener = self._openers.get(recipe)
        if opener is None:
            if len(self._openers) >= _MOST_OPENERS:
                self._openers.clear()
            opener = self._openers[recipe] = self.opener(recipe, True)
        # The local tier holds what a reader would get, so the tiers cannot disagree.
        _, held, thaw, size = opener(body)
        # Encoding left a UTF-8 copy inside each str that is not ASCII: those are not worth holding.
        if not self._copy or (plan == SHARE and walk.ascii):
            held = value
        return recipe, body, held, thaw, size

    def opener(self, recipe: bytes, same_type: bool) -> Opener:
        plan = decode(recipe)
        read, read_size = self._decode, SIZE.unpack_from
        shared = plan == SHARE or not self._copy
        thaw = None if shared or plan is None else compile_plan(plan, self._kinds)

        def open_body(body: bytes) -> Unpacked:
            (size,) = read_size(body)
            if size > MAX_MEMORY:
                raise too_large()
            data = body[4:]
            if len(data) > HARMLESS:
                inspection.inspect(data)
                size = max(size, len(data) // 8)  # a false size must not hide a large value
            held = read(data)
            if thaw is not None:
                return thaw(held), held, thaw, size
            if shared:
                return held, held, None, size
            return held, data, read, getsizeof(data)

        return open_body


def _kinds_for(declared: Declared) -> dict[int, Kind]:
    """Raises Refusal, with the class as its place, for a type that can never be stored."""
    declared.refuse_orm_models()
    kinds = dict(enumerate(standard.KINDS))
    listed: set[type] = {*_NATIVE, *(kind.cls for kind in standard.KINDS)}
    for number, cls in enumerate(declared.models, FIRST_MODEL):
        try:
            if cls not in listed:
                kinds[number] = models.kind_of(cls)
        except Refusal as refusal:
            # A field of such a type may well be None: its values are judged one by one.
            if cls in declared.outermost:
                raise Refusal(refusal.reason, name_of(cls)) from None
    for cls in declared.outermost:
        if not (cls in declared.models or _may_hold(cls, listed)):
            raise Refusal("is not a type that the default codec knows", name_of(cls))
    return kinds


def _may_hold(cls: type, listed: set[type]) -> bool:
    """Whether a value that can be stored may stand under this annotation."""
    if cls is abc.Callable:  # type: ignore[comparison-overlap]
        return False
    if classes.is_typed_dict(cls) or classes.is_secret(cls) or getattr(cls, "_is_protocol", False):
        return True
    return isabstract(cls) or any(issubclass(known, cls) for known in listed)
