"""One value in the local tier."""

import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import msgspec


class TagCell:
    """Shared by the local entries with one tag, so that one write invalidates them all."""

    __slots__ = ("__weakref__", "gone", "name")

    def __init__(self, name: str) -> None:
        self.name = name
        self.gone = False


class TagCells:
    """A cell lives as long as an entry holds it, so unrelated tags cost nothing."""

    def __init__(self) -> None:
        self._cells: weakref.WeakValueDictionary[str, TagCell] = weakref.WeakValueDictionary()

    def attach(self, tags: Iterable[str]) -> tuple[TagCell, ...]:
        # No tag is spelled "": that cell stands for every tag.
        return tuple(self._cells.setdefault(tag, TagCell(tag)) for tag in ("", *tags))

    def invalidate(self, tag: str) -> None:
        if cell := self._cells.pop(tag, None):
            cell.gone = True


class Entry(msgspec.Struct, gc=False, eq=False):
    """Times are on the node's clock. A gone entry is removed, or has a gone tag."""

    # None means "absent".
    value: Any
    # Makes a caller's own copy of the value; None if the value can be shared.
    thaw: Callable[[Any], Any] | None
    size: int
    # When its load began.
    born: float
    # Until then a hit has nothing more to do. Before `expires` with `refresh_ahead` or a doubt.
    fresh_until: float
    expires: float
    tags: tuple[TagCell, ...] | None = None
    alias: Hashable = None
    # Set once the node may have missed its invalidation: until when it can still stand in
    # while Redis is reachable.
    doubted_until: float | None = None
    used: bool = False

    def copy(self) -> Any:
        return self.value if self.thaw is None else self.thaw(self.value)

    def gone(self) -> bool:
        for cell in self.tags or ():  # noqa: SIM110 - any() would triple the cost of a tagged hit.
            if cell.gone:
                return True
        return False
