"""The format of the codecs that promise nothing: JSON, SignedPickle and the user's own.

Each value is decoded and compared with the original before it is stored.
"""

from collections.abc import Callable, Mapping
from sys import getsizeof
from typing import Any

from tiered._values.comparison import check_same, is_immutable
from tiered._values.format import Data, Opener, Packed, Thaw, Unpacked, converted, header
from tiered._values.limits import MAX_BYTES, MAX_MEMORY, too_large
from tiered._values.memory import footprint
from tiered._values.refusal import Refusal, Unreadable, name_of

TYPED = b"typed"  # The recipe of a body that needs the writer's declared type.


class CodecFormat:
    """`decoders` are by recipe. The first that gives a value back the same is used for it."""

    def __init__(
        self,
        code: int,
        name: str,
        encode: Callable[[Any], Any],
        decoders: Mapping[bytes, Thaw],
        fingerprint: bytes,
        *,
        copy: bool,
        proven: bool = False,
    ) -> None:
        self.code, self.name, self._encode, self._decoders = code, name, encode, decoders
        self._ways = [(header(code, fingerprint, at), each) for at, each in decoders.items()]
        self._copy, self._proven = copy, proven

    def write(self, value: Any) -> Packed:
        body = self._encode(value)
        if type(body) is not bytes:
            raise Refusal(f"was encoded by {self.name} as {name_of(type(body))}, not as bytes")
        if len(body) > MAX_BYTES:
            raise too_large()
        for start, decode in self._ways:
            if self._proven:
                return start + body, value, None, getsizeof(value)
            try:
                return start + body, *hold_checked(value, body, decode, self._copy)
            except Refusal as refusal:
                failure = refusal
        failure.fix = f"With {self.name}, change the value, its declared type or the codec"
        raise failure

    def opener(self, recipe: bytes, same_type: bool) -> Opener:
        if recipe not in self._decoders or (recipe == TYPED and not same_type):
            raise Unreadable("another codec or type")
        decode, copy = self._decoders[recipe], self._copy

        def open_body(payload: Data, start: int) -> Unpacked:
            value = decode(body := bytes(payload[start:]))
            return value, *hold(value, body, decode, copy)

        return open_body


def hold(value: Any, body: bytes, decode: Thaw, copy: bool) -> tuple[object, Thaw | None, int]:
    """What the local tier holds, how a hit copies that, and its memory."""
    if copy and not is_immutable(value, set()):
        return body, decode, getsizeof(body)
    if (size := getsizeof(value) if type(value) in (str, bytes) else footprint(value)) > MAX_MEMORY:
        raise too_large()
    return value, None, size


def hold_checked(
    value: Any, body: bytes, decode: Thaw, copy: bool, inexact: bool = False
) -> tuple[object, Thaw | None, int]:
    """As `hold`, but it raises Refusal unless the body decodes to the same value."""
    back = decode(body)
    if not (check_same(value, back) or inexact):
        return hold(value, body, decode, copy)
    held, thaw, size = hold(back, body, decode, copy)
    return held, converted(thaw), size
