"""The public Bloom filter."""

import io
from collections.abc import Iterable, Iterator
from typing import Any, Self

from tiered._bloom import layout, sizing
from tiered._bloom.extension import Keyed, ffi, hash_into, lib
from tiered._keys.text import each_key

BATCH = 32_768  # Hashes per call into C: they fit the CPU's cache, and the lock is held briefly.
SAMPLE = 16_384  # Blocks that an estimate looks at.


class BloomFilter(Keyed):
    """A set that may claim a key that it never got, but never denies one that it did.

    With up to `capacity` keys, it claims at most `error_rate` of all others. A key is bytes or
    anything that a namespace takes as a key; `7`, `"7"` and `b"7"` are one key. Threads may share
    a filter.

    It does not grow: past `capacity` it claims more keys that it never got. It can be copied and
    pickled, and `from_bytes` raises a ValueError for truncated or corrupt bytes. Each key touches
    one cache line. The C code uses AVX2 or NEON where the CPU has it, and sets the same bits
    without.
    """

    __module__ = "tiered"
    __slots__ = ("__weakref__", "_c", "_header")

    def __init__(self, capacity: int, error_rate: float = 0.001) -> None:
        sizing.check(capacity, error_rate)
        self._open(layout.Header(capacity, error_rate, *sizing.shape_for(capacity, error_rate)))

    def _open(self, header: layout.Header) -> None:
        self._c = ffi.cast("bloom *", self._allocate(header.blocks, header.rounds))
        self._header = header

    def update(self, keys: Iterable[object]) -> None:
        """Add keys, streamed. After an error, those that came before it are in the filter."""
        iterator, hashes = each_key(keys), bytearray()
        while True:
            try:
                hash_into(hashes, iterator, BATCH)
            finally:
                with ffi.from_buffer("uint64_t[]", hashes) as batch:
                    lib.bloom_add_many(self._c, batch, len(batch))
            if len(hashes) < 8 * BATCH:
                return

    def contains_many(self, keys: Iterable[object]) -> list[bool]:
        """`key in self` for each key, in order."""
        iterator, hashes = each_key(keys), bytearray()
        answers: list[bool] = []
        while True:
            hash_into(hashes, iterator, BATCH)
            count = len(hashes) // 8
            found = ffi.new("bool[]", count)
            with ffi.from_buffer("uint64_t[]", hashes) as batch:
                lib.bloom_test_many(self._c, batch, count, found)
            answers += ffi.unpack(found, count)
            if count < BATCH:
                return answers

    @property
    def capacity(self) -> int:
        """How many keys it is sized for."""
        return self._header.capacity

    @property
    def error_rate(self) -> float:
        """The share of other keys that it may claim, at `capacity`."""
        return self._header.error_rate

    @property
    def nbytes(self) -> int:
        """The memory that the bits take."""
        return self._header.nbytes

    @property
    def fill(self) -> float:
        """The share of bits that are set."""
        return float(lib.bloom_survey(self._c, SAMPLE).fill)

    @property
    def estimated_error_rate(self) -> float:
        """The share of other keys that the filter claims now, judged from its bits."""
        return float(lib.bloom_survey(self._c, SAMPLE).error_rate)

    def to_bytes(self) -> bytes:
        """The filter in a form that `from_bytes` reads on any platform."""
        whole = io.BytesIO()
        whole.writelines(pieces(self, 1 << 20))
        return whole.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> Self:
        """The filter that `to_bytes` wrote. Raises `ValueError` if the bytes are damaged."""
        with memoryview(data).cast("B") as view:
            # Before any memory is taken on the header's word.
            layout.Header.unpack(view).check_size(len(view))
            assembly = Assembly(view, cls)
        return assembly.finish()  # type: ignore[return-value]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_bytes, (self.to_bytes(),)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(capacity={self.capacity}, error_rate={self.error_rate})"


def pieces(bloom: BloomFilter, size: int) -> Iterator[bytes]:
    """A filter's bytes, about `size` at a time, so that they never exist all at once."""
    bits = ffi.buffer(bloom._c.bits, bloom.nbytes)
    checksum = layout.checksum()
    for start in range(0, len(bits), size):
        # A copy, so that the checksum is of what is written even while other threads add keys.
        piece = bits[start : start + size]
        if start == 0:
            piece = bloom._header.pack() + piece
        checksum.update(piece)
        yield piece + checksum.digest() if start + size >= len(bits) else piece


class Assembly:
    """Puts a filter together from its `pieces`."""

    def __init__(self, first: bytes | memoryview, kind: type[BloomFilter] = BloomFilter) -> None:
        self._header = layout.Header.unpack(first)
        self._bloom = kind.__new__(kind)
        self._bloom._open(self._header)
        self._checksum = layout.checksum()
        self._checksum.update(first[: layout.HEADER.size])
        self._received = 0
        self._trailer = b""
        self.feed(first[layout.HEADER.size :])

    def feed(self, piece: bytes | memoryview) -> None:
        room = max(self._header.nbytes - self._received, 0)
        if bits := piece[:room]:
            ffi.memmove(self._bloom._c.bits + self._received, bits, len(bits))
            self._checksum.update(bits)
        self._trailer += piece[room:]
        self._received += len(piece)

    def finish(self) -> BloomFilter:
        self._header.check_size(layout.HEADER.size + self._received)
        if self._trailer != self._checksum.digest():
            raise layout.BadBytes("the Bloom filter is corrupt: its checksum does not match")
        return self._bloom
