"""Invalidates all the local entries with a tag in constant time, at almost no cost to a hit."""

import weakref
from collections import Counter
from types import MethodType

import msgspec

from tiered._core.targets import covering_tags, tag_of
from tiered._store.events import Change, Kind, Target


class _Group(msgspec.Struct, gc=False, eq=False):
    """All the inputs from one namespace, or all the users' tags."""

    gone: bool = False


class _Cell(msgspec.Struct, eq=False, weakref=True):
    """Shared by the entries with one tag, and alive only as long as they are."""

    group: _Group
    gone: bool = False


class Tags(msgspec.Struct, gc=False, eq=False):
    """One entry's tags. It gets its cells when it is kept."""

    names: tuple[str, ...]
    cells: tuple[_Cell, ...] = ()
    # While the index is at this version, none of them is gone or held.
    checked: int = -1

    def gone(self) -> bool:
        return any(cell.gone or cell.group.gone for cell in self.cells)


class TagIndex:
    """Changed under the node's lock."""

    __slots__ = ("_cells", "_forget", "_groups", "held", "version")

    def __init__(self) -> None:
        # A `WeakValueDictionary` would do the same at several times the cost.
        self._cells: dict[str, weakref.ref[_Cell]] = {}
        self._forget = self._cells.pop
        # By namespace, or "" for the users' tags.
        self._groups: dict[str, _Group] = {}
        # What open transactions will invalidate. The entries that it ends need a closer look.
        self.held: Counter[Target] = Counter()
        self.version = 0

    def attach(self, tags: Tags) -> None:
        cells, groups, attached = self._cells, self._groups, []
        for name in tags.names:
            cell = cells[name]() if name in cells else None
            if cell is None or cell.group.gone:
                namespace = name[1 : name.rfind("}")] if name[0] == "{" else ""
                cell = _Cell(groups.get(namespace) or groups.setdefault(namespace, _Group()))
                cells[name] = weakref.ref(cell, MethodType(self._forget, name))
            attached.append(cell)
        tags.cells = tuple(attached)

    def invalidate(self, change: Change) -> None:
        kind, namespace, groups = change.kind, change.namespace, self._groups
        if kind > Kind.TAG:
            for each in [namespace] if namespace else list(groups):
                if group := groups.pop(each, None):
                    group.gone = True
                    self.version += 1
        elif namespace in groups:
            for name in (*change.names, ""):
                reference = self._cells.pop(tag_of((kind, namespace, name)), None)
                if cell := reference and reference():
                    cell.gone = True
                    self.version += 1

    def hold(self, target: Target, change: int) -> None:
        for each in {target, (*target[:2], "")}:
            self.held[each] += change
            if not self.held[each]:
                del self.held[each]
            elif change > 0 and (each[0] > Kind.TAG or tag_of(each) in self._cells):
                self.version += 1

    def check(self, tags: Tags) -> bool:
        """Whether a hit may answer. Needs no lock."""
        version, held = self.version, self.held
        for cell in tags.cells:
            if cell.gone or cell.group.gone:
                return False
        if held and any(target in held for target in covering_tags(tags.names)):
            return False
        tags.checked = version
        return True
