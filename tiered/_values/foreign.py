"""The format that wraps a plain `Codec`: SignedPickle, or the user's own."""

from collections.abc import Callable
from sys import getsizeof
from typing import Any

from tiered._base.interrupts import reraise_interrupt
from tiered._values.codecs import Codec, SignedPickle
from tiered._values.comparison import check_same, is_immutable
from tiered._values.declared import Declared
from tiered._values.format import Converted, Data, Opener, Packed, Thaw, Unpacked, header, same
from tiered._values.limits import MAX_BYTES, too_large
from tiered._values.memory import footprint
from tiered._values.refusal import Refusal, Unreadable, name_of


class CodecFormat:
    """The recipe is the codec's name."""

    def __init__(self, codec: Codec, declared: Declared, *, copy: bool) -> None:
        self._codec = codec
        self._copy = copy
        self.code = 2 if isinstance(codec, SignedPickle) else 3
        self._name = getattr(codec, "__name__", type(codec).__name__)
        self._recipe = ascii(self._name).encode()[:64]
        self._header = header(self.code, declared.fingerprint, self._recipe)
        # The backends' codec takes only scalars, and gives them back exactly.
        self._proven = getattr(codec, "_exact_for_scalars", False)

    def write(self, value: Any) -> Packed:
        body = encoded(value, self._codec.encode, self._name)
        if self._proven:
            return self._header + body, value, None, getsizeof(value)
        fix = "Change the value or the codec"
        held = verify(value, body, self._codec.decode, self._copy, self._name, fix)
        return self._header + body, *held

    def opener(self, recipe: bytes, same_type: bool) -> Opener:
        if recipe != self._recipe:
            raise Unreadable("another codec")
        return opener_for(self._codec.decode, self._copy)


def encoded(value: Any, encode: Callable[[Any], Any], codec: str) -> bytes:
    body = _attempt(encode, value, "could not be encoded", codec)
    if type(body) is not bytes:
        raise Refusal(f"was encoded by {codec} as {name_of(type(body))}, not as bytes")
    if len(body) > MAX_BYTES:
        raise too_large()
    return body


def verify(
    value: Any, body: bytes, decode: Thaw, copy: bool, codec: str, fix: str
) -> tuple[object, Thaw | None, int]:
    """Such a codec promises nothing, so each value is decoded and compared before it is held."""
    back = _attempt(decode, body, "could not be read back", codec)
    try:
        converted = check_same(value, back)
    except Refusal as refusal:
        refusal.reason += f" from {codec}"
        refusal.fix = fix
        raise
    if not converted:
        return _hold(value, body, decode, copy)
    held, thaw, size = _hold(back, body, decode, copy)
    return held, Converted(thaw or same), size


def _hold(value: Any, body: bytes, decode: Thaw, copy: bool) -> tuple[object, Thaw | None, int]:
    if copy and not is_immutable(value, set()):
        return body, decode, getsizeof(body)
    return value, None, getsizeof(value) if type(value) in (str, bytes) else footprint(value)


def opener_for(decode: Thaw, copy: bool) -> Opener:
    def open_body(payload: Data, start: int) -> Unpacked:
        body = bytes(payload[start:])
        value = decode(body)
        return value, *_hold(value, body, decode, copy)

    return open_body


def _attempt(step: Callable[[Any], Any], given: Any, failure: str, codec: str) -> Any:
    try:
        return step(given)
    except (Refusal, RecursionError):
        raise
    except Exception as error:
        reraise_interrupt(error)
        # The message may quote the value, so only its class is passed on.
        raise Refusal(
            f"{failure}: {codec} raised {name_of(type(error))}",
            "Change the value, its declared type or the codec",
        ) from None
