"""Checks a large body's size and depth before it is decoded, since each byte can become a dict."""

from tiered._values import limits
from tiered._values.limits import CONTAINER, HARMLESS, MAX_DEPTH, MAX_ITEMS, too_deep, too_large

_OTHERS = bytes(sorted(set(range(256)) - {*range(0x80, 0xA0), *range(0xDC, 0xE0)}))
_WIRE_DEPTH = 4 * MAX_DEPTH + 16  # a level of the value takes up to four on the wire
_FEW_STEPS = 1000

_SCALAR, _ARRAY, _MAP, _EXT = range(4)
# By first byte: the sort of item, the width of its length field, and its length if it has none.
_ITEMS = [(_SCALAR, 0, 0)] * 256
_ITEMS[0x80:0x90] = [(_MAP, 0, length) for length in range(16)]
_ITEMS[0x90:0xA0] = [(_ARRAY, 0, length) for length in range(16)]
_ITEMS[0xA0:0xC0] = [(_SCALAR, 0, length) for length in range(32)]
_ITEMS[0xC4:0xCA] = [(sort, width, 0) for sort in (_SCALAR, _EXT) for width in (1, 2, 4)]
_ITEMS[0xCA:0xD4] = [(_SCALAR, 0, length) for length in (4, 8, 1, 2, 4, 8, 1, 2, 4, 8)]
_ITEMS[0xD4:0xD9] = [(_EXT, 0, length) for length in (1, 2, 4, 8, 16)]
_ITEMS[0xD9:0xDC] = [(_SCALAR, width, 0) for width in (1, 2, 4)]
_ITEMS[0xDC:0xE0] = [(sort, width, 0) for sort in (_ARRAY, _MAP) for width in (2, 4)]


def inspect(body: bytes | memoryview) -> None:
    """Raises if the items are too many or too deep. The quickest proof is tried first."""
    if len(body) <= HARMLESS:
        return
    if limits.stack_is_guarded() and (
        len(body) * (1 + CONTAINER) <= MAX_ITEMS
        or _scan(body, _FEW_STEPS)
        or len(body) + CONTAINER * len(bytes(body).translate(None, _OTHERS)) <= MAX_ITEMS
    ):
        return
    _scan(body, len(body) + 1)


def _scan(body: bytes | memoryview, steps: int) -> bool:
    """Counts the items without building any. Tells whether these steps reached the end."""
    at = count = 0
    left = [1]  # for each open container, the items that it still expects
    for _ in range(steps):
        left[-1] -= 1
        sort, width, length = _ITEMS[body[at]]
        at += 1
        if width:
            length = int.from_bytes(body[at : at + width])
            at += width
        if sort == _SCALAR:
            at += length
        elif sort == _EXT and body[at] == 0xFF:  # a timestamp
            at += 1 + length
        else:
            if sort == _EXT:  # ours hold one item
                at, length = at + 1, 1
            else:
                count += CONTAINER + length
            left.append(2 * length if sort == _MAP else length)
            if count > MAX_ITEMS:
                raise too_large()
            if len(left) > _WIRE_DEPTH:
                raise too_deep()
        while not left[-1]:
            left.pop()
            if not left:
                return True
    return False
