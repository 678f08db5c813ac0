"""zlib, for the bodies where it pays."""

import zlib

from tiered._values.limits import MAX_BYTES
from tiered._values.refusal import Unreadable

_WORTH_TRYING = 32 << 10
_SAMPLE = 4 << 10


def compress(body: bytes) -> bytes | None:
    """The compressed body, or None unless it saves two thirds. A sample tells early."""
    if len(body) < _WORTH_TRYING:
        return None
    middle = len(body) // 2
    if len(zlib.compress(body[middle : middle + _SAMPLE], 1)) > _SAMPLE * 0.4:
        return None
    packed = zlib.compress(body, 1)
    return packed if len(packed) * 3 <= len(body) else None


def decompress(packed: bytes) -> bytes:
    stream = zlib.decompressobj()
    body = stream.decompress(packed, MAX_BYTES + 1)
    if len(body) > MAX_BYTES or not stream.eof or stream.unused_data:
        raise Unreadable("the compressed body is cut short or too large")
    return body
