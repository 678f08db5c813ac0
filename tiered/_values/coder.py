"""Turns a value into a payload for Redis and an object for the local tier, and back.

A payload is a header and a body:

    byte 0       the format version
    byte 1       the header's length
    byte 2       the codec, or RAISED for an error that stands for an absent
    byte 3       1 if the body is compressed
    bytes 4-11   the fingerprint of the declared type
    the rest     the format's recipe

Values of one shape have the same header, so a reader checks each header once and keeps the result.

An entry that was written under another declared type is a miss if the reader's type holds a model
or an enum. A reader with built-in types only takes it if the value fits, and one with no type if it
holds no instance of a class that the writer declared. A type's fingerprint covers the names of
classes, fields, their types and enum members, but not modules, methods, defaults or validators.
"""

from collections import abc
from types import NoneType
from typing import Any

from tiered._base.errors import ConfigError, EncodeError
from tiered._values import absence, compression
from tiered._values.absence import Raised
from tiered._values.codecs import Codec
from tiered._values.format import Format, Opener, Thaw, Unpacked
from tiered._values.limits import MAX_BYTES, too_deep
from tiered._values.memory import footprint
from tiered._values.refusal import Refusal, Unreadable, name_of

__all__ = ["Coder", "Raised", "Unreadable"]

VERSION = 1
FIXED_BYTES = 12
RAISED = 255
_RAISED_HEADER = bytes((VERSION, FIXED_BYTES, RAISED)).ljust(FIXED_BYTES, b"\0")
_MOST_HEADERS = 512
_SCALARS = frozenset({str, int, float, bytes, bool, NoneType})
_TEXT = frozenset({str})
_USED_UP = (abc.Iterator, abc.AsyncIterator, abc.Coroutine)
_ORDINARY = frozenset({dict, list, tuple, str, int, float, bytes, bool})
_WAYS_OUT = (
    "Return a dataclass, a msgspec, pydantic or attrs model, or built-in types; or use"
    " tiered.register_type; or set"
    ' codec=tiered.SignedPickle(secret); or keep it in the process with tiers="local", copy=False.'
)


class Coder:
    """One namespace's way with values. Safe to use from many threads."""

    def __init__(
        self,
        type: Any,
        codec: Codec | str | None,
        *,
        copy: bool,
        shared: bool,
        secrets: tuple[bytes, ...] = (),
        compress: bool = False,
        on_local_only: abc.Callable[[str], None] | None = None,
    ) -> None:
        # Imported here and below, not above, to keep `import tiered` quick.
        from tiered._values.declared import Declared

        self.declared = Declared(type)
        self._shared = shared
        self._compress = compress
        self._never_encoded = codec is None and copy and not shared
        self._ordinary = _ORDINARY.union(self.declared.models)  # spared the slower check
        self._openers: dict[bytes, Opener] = {}
        for cls in self.declared.outermost:
            if issubclass(cls, _USED_UP):
                raise ConfigError(
                    f"{name_of(cls)} cannot be cached, since its first caller uses it up."
                    " Return a list, or await the result."
                )
        try:
            self._format = self._choose_format(codec, copy) if shared or copy else None
        except Refusal as refusal:
            what = "".join(refusal.steps)
            raise ConfigError(f"Cannot cache {what}: it {refusal.reason}. {_WAYS_OUT}") from None

    def _choose_format(self, codec: Codec | str | None, copy: bool) -> Format:
        if codec is None:
            from tiered._values.exact.format import ExactFormat

            return ExactFormat(self.declared, copy=copy)
        from tiered._values.foreign import CodecFormat
        from tiered._values.json_format import JsonFormat

        if isinstance(codec, Codec) and not isinstance(codec, str):
            return CodecFormat(codec, copy=copy)
        if codec == "json":
            return JsonFormat(self.declared, copy=copy)
        raise ConfigError(
            'codec must be "json", tiered.SignedPickle(secret), or an object with'
            " encode(value) -> bytes and decode(bytes) -> value."
        )

    absence = staticmethod(absence.absence)

    def pack(self, value: Any) -> tuple[bytes, object, Thaw | None, int]:
        """The payload, what the local tier holds, how a hit copies that, and its memory."""
        cls = type(value)
        if self._never_encoded:  # and the commonest values need no walk either
            if cls in _SCALARS:
                if (size := value.__sizeof__()) < MAX_BYTES:
                    return b"", value, None, size
            elif (
                cls is dict
                and _SCALARS.issuperset(map(type, value.values()))
                and _TEXT.issuperset(map(type, value))
                and (size := footprint(value)) < MAX_BYTES
            ):
                return b"", value.copy(), dict.copy, size
        if cls not in self._ordinary:
            if cls is Raised:
                payload = _RAISED_HEADER + value.encode() if self._shared else b""
                return payload, value, Raised.throw, footprint(value)
            if isinstance(value, _USED_UP):
                fix = "Await it" if isinstance(value, abc.Coroutine) else "Collect it into a list"
                raise TypeError(
                    f"A {name_of(cls)} object cannot be cached, since its first caller uses it"
                    f" up. {fix} in the loader."
                )
        if self._format is None:
            return b"", value, None, footprint(value)
        try:
            recipe, body, held, thaw, size = self._format.write(value)
        except Refusal as refusal:
            raise refusal.error() from None
        except RecursionError:
            raise too_deep().error() from None
        except Exception as error:
            # Only the class is passed on: the message may quote the value.
            raise EncodeError(
                f"value of type {name_of(cls)} could not be encoded and read back"
                f" ({name_of(type(error))}). {_WAYS_OUT}"
            ) from None
        if not self._shared:
            return b"", held, thaw, size
        packed = compression.compress(body) if self._compress else None
        start = bytes((VERSION, FIXED_BYTES + len(recipe), self._format.code, packed is not None))
        return (
            b"".join((start, self.declared.fingerprint, recipe, packed or body)),
            held,
            thaw,
            size,
        )

    def unpack(self, payload: bytes) -> Unpacked:
        """The first caller's own value, then as for `pack`. Raises only Unreadable."""
        try:
            end = payload[1]
            opener = self._openers.get(payload[:end]) or self._admit(payload[:end])
            if len(payload) > MAX_BYTES + end:
                raise Unreadable("the payload is too large")
            return opener(payload, end)
        except Unreadable:
            raise
        except Exception as error:
            raise Unreadable(f"the payload is corrupt ({name_of(type(error))})") from None

    def _admit(self, header: bytes) -> Opener:
        """How to open the payloads that start with this header."""
        if header == _RAISED_HEADER:
            return absence.open_body
        if len(header) < FIXED_BYTES or header[0] != VERSION or header[3] > 1:
            raise Unreadable("another format version")
        if self._format is None or header[2] != self._format.code:
            raise Unreadable("another codec")
        declared = self.declared
        same_type = header[4:FIXED_BYTES] == declared.fingerprint
        if not same_type and declared.models:
            raise Unreadable("another type")
        open_body = self._format.opener(header[FIXED_BYTES:], same_type)
        compressed = header[3]
        trusted = same_type or declared.hint is Any

        def open_with_care(payload: bytes, start: int) -> Unpacked:
            if compressed:
                payload, start = compression.decompress(payload[start:]), 0
            unpacked = open_body(payload, start)
            if not (trusted or declared.admits(unpacked[0])):
                raise Unreadable("another type")
            return unpacked

        if len(self._openers) >= _MOST_HEADERS:
            self._openers.clear()
        self._openers[header] = opener = open_body if trusted and not compressed else open_with_care
        return opener
