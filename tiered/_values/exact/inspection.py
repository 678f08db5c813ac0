"""A look at a large body before it is decoded: one byte can stand for a hundred in memory."""

from tiered._values.limits import MAX_DEPTH, MAX_MEMORY, stack_is_guarded, too_deep, too_large
from tiered._values.memory import dict_size

_PER_BYTE, _PER_CONTAINER = 40, 200  # about the most memory that each can stand for
_OPENERS = {*range(0x80, 0xA0), 0xC7, 0xC8, 0xC9, *range(0xD4, 0xD9), *range(0xDC, 0xE0)}
_OTHERS = bytes(sorted(set(range(256)) - _OPENERS))
_NEW_INTEGERS = {0xD0, *range(0xE0, 0xFB)}  # one byte long, yet below the -5 that Python shares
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
    """Adds up the memory that the items would take, without building any."""
    at = memory = 0
    inside, left = _ARRAY, 1  # the innermost open container, and the items that it still expects
    outer: list[tuple[int, int]] = []
    while left or outer:
        if not left:
            inside, left = outer.pop()
            continue
        left -= 1
        first = body[at]
        sort, width, length = _ITEMS[first]
        at += 1
        if width:
            length = int.from_bytes(body[at : at + width])
            at += width
        if sort == _SCALAR:
            at += length
            if length > 1 or first in _NEW_INTEGERS:
                memory += 24
        elif sort == _TEXT:
            at += length
            # Keys are mostly shared, and an extension's text is gone once it is parsed.
            if length > 1 and (inside == _ARRAY or (inside == _MAP and not left % 2)):
                memory += 33 + length
        elif sort == _EXT and body[at] == 0xFF:  # a timestamp
            at += 1 + length
            memory += 48
        else:
            outer.append((inside, left))
            inside = sort
            if sort == _EXT:  # ours hold one item
                at, left = at + 1, 1
                memory += 16
            elif sort == _ARRAY:
                left = length
                memory += 40 + 8 * length
            else:
                left = 2 * length
                memory += dict_size(length)
            if len(outer) > _WIRE_DEPTH:
                raise too_deep()
        if memory > MAX_MEMORY:
            raise too_large()
