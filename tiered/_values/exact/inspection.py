"""A look at a large body before it is decoded: one byte can stand for a hundred in memory."""

from tiered._values.limits import MAX_DEPTH, MAX_MEMORY, stack_is_guarded, too_deep, too_large

_PER_BYTE, _PER_CONTAINER = 24, 200  # about the most memory that each can stand for
_OPENERS = {*range(0x80, 0xA0), 0xC7, 0xC8, 0xC9, *range(0xD4, 0xD9), *range(0xDC, 0xE0)}
_OTHERS = bytes(sorted(set(range(256)) - _OPENERS))
_WIRE_DEPTH = 4 * MAX_DEPTH + 16  # a level of the value takes up to four on the wire

_SCALAR, _TEXT, _ARRAY, _MAP, _EXT = range(5)
# By first byte: the sort of item, the width of its length field, and its length if it has none.
_ITEMS = [(_SCALAR, 0, 0)] * 256
_ITEMS[0x80:0x90] = [(_MAP, 0, length) for length in range(16)]
_ITEMS[0x90:0xA0] = [(_ARRAY, 0, length) for length in range(16)]
_ITEMS[0xA0:0xC0] = [(_TEXT, 0, length) for length in range(32)]
_ITEMS[0xC4:0xCA] = [(sort, width, 0) for sort in (_TEXT, _EXT) for width in (1, 2, 4)]
_ITEMS[0xCA:0xD4] = [(_SCALAR, 0, length) for length in (4, 8, 1, 2, 4, 8, 1, 2, 4, 8)]
_ITEMS[0xD4:0xD9] = [(_EXT, 0, length) for length in (1, 2, 4, 8, 16)]
_ITEMS[0xD9:0xDC] = [(_TEXT, width, 0) for width in (1, 2, 4)]
_ITEMS[0xDC:0xE0] = [(sort, width, 0) for sort in (_ARRAY, _MAP) for width in (2, 4)]


def inspect(body: bytes) -> None:
    """Raises if decoding would pass a limit. Most bodies are cleared by their length alone."""
    if stack_is_guarded():
        if len(body) * (_PER_BYTE + _PER_CONTAINER) <= MAX_MEMORY:
            return
        containers = len(body.translate(None, _OTHERS))
        if len(body) * _PER_BYTE + containers * _PER_CONTAINER <= MAX_MEMORY:
            return
    _scan(body)


def _scan(body: bytes) -> None:
    """Adds up the least memory that the items would take, without building any."""
    at = memory = 0
    left = 1  # items that the innermost open container still expects
    outer: list[int] = []
    while left or outer:
        if not left:
            left = outer.pop()
            continue
        left -= 1
        sort, width, length = _ITEMS[body[at]]
        at += 1
        if width:
            length = int.from_bytes(body[at : at + width])
            at += width
        if sort == _SCALAR:
            at += length
        elif sort == _TEXT:
            at += length
            memory += 8 if length else 0  # keys are shared
        elif sort == _EXT and body[at] == 0xFF:  # a timestamp
            at += 1 + length
            memory += 48
        else:
            outer.append(left)
            if sort == _EXT:  # ours hold one item
                at, left = at + 1, 1
            elif sort == _ARRAY:
                left = length
                memory += 40 + 8 * length
            else:
                left = 2 * length
                memory += 64 + max(16 * length, 120) if length else 64
            if len(outer) > _WIRE_DEPTH:
                raise too_deep()
        if memory > MAX_MEMORY:
            raise too_large()
