"""Turns a value into a payload for Redis and an object for the local tier, and back.

With no codec named, a value is written in the exact format, or else pickled. Values of one shape
have the same header, so a reader checks each header once and keeps the result.

The header has a fingerprint of the writer's declared type. It covers the names of classes, fields,
their types and enum members, but not modules, methods, defaults or validators. If the reader's
fingerprint differs, the outcome depends on the reader's type:

    it holds a model or an enum     a miss
    it holds only built-in types    a hit if the value is of that type
    there is none                   a hit unless the value holds a class that the writer declared
"""

from collections import abc
from io import BytesIO, StringIO
from types import NoneType
from typing import Any

from tiered._base.errors import ConfigError, EncodeError
from tiered._base.interrupts import reraise_interrupt
from tiered._values import absence, compression
from tiered._values.absence import Raised
from tiered._values.codecs import Codec, SignedPickle
from tiered._values.format import FIXED_BYTES, VERSION, Data, Format, Opener, Packed, Unpacked
from tiered._values.limits import MAX_BYTES, too_deep
from tiered._values.memory import footprint
from tiered._values.refusal import WAYS_OUT, Refusal, Unreadable, name_of
from tiered._values.responses import refuse_personal_response

__all__ = ["Coder", "Raised", "Unreadable"]

_MOST_HEADERS = 512
_SCALARS = frozenset({str, int, float, bytes, bool, NoneType})
_TEXT = frozenset({str})
_USED_UP = (abc.Iterator, abc.AsyncIterator, abc.Coroutine)
_ORDINARY = frozenset({dict, list, tuple, str, int, float, bytes, bool})


class Coder:
    """Packs and unpacks one namespace's values. Safe to use from many threads.

    `on_local_only` is told why a value stays in the node. Without it, such a value is refused.
    """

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
        from tiered._values.exact.format import ExactFormat
        from tiered._values.fallback import Fallback

        self.declared = declared = Declared(type)
        self._shared = shared
        self._compress = compress
        self._never_encoded = codec is None and copy and not shared
        self._ordinary = _ORDINARY.union(declared.models)  # spared the slower checks
        self._files = (BytesIO, StringIO) if copy else ()  # iterators, but each copy is whole
        self._openers: dict[Data, Opener] = {}
        # By header, for small hits that need no local entry: a decoder, and the bytes to skip.
        self.readers: dict[bytes, tuple[abc.Callable[[bytes], Any], int]] = {}
        for cls in declared.outermost:
            if issubclass(cls, _USED_UP) and cls not in self._files:
                raise ConfigError(
                    f"{name_of(cls)} cannot be cached, since its first caller uses it up."
                    " Return a list, or await the result."
                )
        self._format: Format | None = None
        self._exact: ExactFormat | None = None
        self._fallback: Fallback | None = None
        if codec is None and (shared or copy):
            self._format = self._exact = ExactFormat(declared, copy=copy)
            self._fallback = Fallback(
                declared.fingerprint, secrets, on_local_only, copy=copy, shared=shared
            )
        elif codec is not None and (shared or copy):
            self._format = self._named_format(codec, copy)

    def _named_format(self, codec: Codec | str, copy: bool) -> Format:
        from tiered._values.foreign import CodecFormat
        from tiered._values.json_format import json_format

        if isinstance(codec, str):
            return json_format(self.declared, copy=copy)
        code = 2 if isinstance(codec, SignedPickle) else 3
        name = getattr(codec, "__name__", type(codec).__name__)
        # The backends' codec takes only scalars, and gives them back exactly.
        proven = getattr(codec, "_exact_for_scalars", False)
        decoders, fingerprint = {ascii(name).encode()[:64]: codec.decode}, self.declared.fingerprint
        return CodecFormat(
            code, name, codec.encode, decoders, fingerprint, copy=copy, proven=proven
        )

    absence = staticmethod(absence.absence)

    def pack(self, value: Any) -> Packed:
        """The payload, what the local tier holds, how a hit copies that, and its memory.

        The payload is empty for a value that must stay in the node.
        """
        cls = type(value)
        if self._never_encoded:  # Scalars and flat dicts then need no walk.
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
                payload = value.encode() if self._shared else b""
                return payload, value, Raised.throw, footprint(value)
            if isinstance(value, _USED_UP) and cls not in self._files:
                fix = "Await it" if isinstance(value, abc.Coroutine) else "Collect it into a list"
                raise TypeError(
                    f"A {name_of(cls)} object cannot be cached, since its first caller uses it"
                    f" up. {fix} in the loader."
                )
        try:
            if cls not in self._ordinary:
                refuse_personal_response(value)
            if self._format is None:
                return b"", value, None, footprint(value)
            try:
                payload, held, thaw, size = self._format.write(value)
            except Exception as error:
                if self._fallback is None:
                    raise
                payload, held, thaw, size = self._fallback.write(value, self._refusal(error))
        except Exception as error:
            raise EncodeError(str(self._refusal(error))) from None
        if not self._shared:
            return b"", held, thaw, size
        return compression.compress(payload) if self._compress else payload, held, thaw, size

    def unpack(self, payload: Data) -> Unpacked:
        """The caller's own value, then the last three results of `pack`. Raises only Unreadable."""
        try:
            end = payload[1]
            # As bytes, since hashing a memoryview hashes the whole underlying buffer.
            header = payload[:end] if type(payload) is bytes else bytes(payload[:end])
            opener = self._openers.get(header) or self._admit(header)
            if len(payload) > MAX_BYTES + end:
                raise Unreadable("the payload is too large")
            return opener(payload, end)
        except Unreadable:
            raise
        except Exception as error:
            reraise_interrupt(error)
            raise Unreadable(f"the payload is corrupt ({name_of(type(error))})") from None

    def _admit(self, header: bytes) -> Opener:
        """How to open the payloads that start with this header."""
        if header == absence.HEADER:
            return absence.open_body
        if len(header) < FIXED_BYTES or header[0] != VERSION or header[3] > 1:
            raise Unreadable("another format version")
        fallback = self._fallback
        reader = fallback if fallback and header[2] == fallback.code else self._format
        if reader is None or header[2] != reader.code:
            raise Unreadable("another codec")
        declared = self.declared
        same_type = header[4:FIXED_BYTES] == declared.fingerprint
        if not same_type and declared.models:
            raise Unreadable("another type")
        open_body = reader.opener(header[FIXED_BYTES:], same_type)
        compressed = header[3]
        trusted = same_type or declared.hint is Any

        def open_with_care(payload: Data, start: int) -> Unpacked:
            if compressed:
                payload, start = compression.decompress(payload[start:]), 0
            unpacked = open_body(payload, start)
            if not trusted:
                self._of_our_type(unpacked[0])
            return unpacked

        if len(self._openers) >= _MOST_HEADERS:
            self._openers.clear()
            self.readers.clear()
        self._openers[header] = opener = open_body if trusted and not compressed else open_with_care
        self.readers[header] = lambda payload: opener(payload, len(header))[0], 0
        exact = self._exact if reader is self._exact and not compressed else None
        if direct := exact and exact.decoder(header[FIXED_BYTES:]):
            decode, skipped = direct
            read = decode if trusted else lambda data: self._of_our_type(decode(data))
            self.readers[header] = read, len(header) + skipped
        return opener

    def _of_our_type(self, value: Any) -> Any:
        if not self.declared.admits(value):
            raise Unreadable("another type")
        return value

    def _refusal(self, error: Exception) -> Refusal:
        """What a failure to write a value means for it."""
        if isinstance(error, Refusal):
            return error
        reraise_interrupt(error)
        if isinstance(error, RecursionError):
            return too_deep()
        # Only the error's class is passed on: its message may quote the value.
        cause = f"{self._format.name if self._format else 'it'} raised {name_of(type(error))}"
        return Refusal(f"could not be encoded and read back: {cause}", WAYS_OUT)
