"""zlib, for the bodies where it pays."""

import zlib

from tiered._values.format import Data
from tiered._values.limits import MAX_BYTES
from tiered._values.refusal import Unreadable

_WORTH_TRYING = 32 << 10
_SAMPLE = 4 << 10


def compress(payload: bytes) -> bytes:
    """The same payload unless zlib saves two thirds of its body. A sample tells early."""
    if len(payload) < _WORTH_TRYING:
        return payload
    middle, end = len(payload) // 2, payload[1]
    if len(zlib.compress(payload[middle : middle + _SAMPLE], 1)) > _SAMPLE * 0.4:
        return payload
    packed = zlib.compress(memoryview(payload)[end:], 1)
    if len(packed) * 3 > len(payload):
        return payload
    return b"".join((payload[:3], b"\1", payload[4:end], packed))


def decompress(packed: Data) -> bytes:
    stream = zlib.decompressobj()
    body = stream.decompress(packed, MAX_BYTES + 1)
    if len(body) > MAX_BYTES or not stream.eof or stream.unused_data:
        raise Unreadable("the compressed body is cut short or too large")
    return body
