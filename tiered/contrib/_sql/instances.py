"""A model's instance that a loader is given: it was read before the load, maybe long before."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

from tiered._integration import Load, Node, Transaction
from tiered.contrib._sql.tables import Table
from tiered.contrib._sql.tracker import Tracker

# A load follows the rows of so many related instances, and the whole tables of any more.
MOST_RELATED = 200
# A larger collection or object is looked through only if it starts with an instance.
_MOST_MIXED = 32
_SCALARS = frozenset({int, str, bool, float, bytes, type(None)})


class Age(NamedTuple):
    """When an instance was read, in the ticks of a node's history, and in which transaction."""

    tick: int
    transaction: Transaction | None = None


# The age of an instance that has unsaved changes or was never read. No value made of it is cached.
UNKNOWN = Age(-1)


class Instance(NamedTuple):
    """An instance's row in one tracked table. With no `primary`, any rows of that table."""

    table: Table
    primary: Sequence[Any] | None = None
    # None: it came from the cache, and is as old as this node's memory.
    age: Age | None = None

    def tags(self) -> list[str]:
        tags = self.table.tags
        return (self.primary is not None and tags.of_rows([self.primary], None)) or [tags.any]


def note_instances(tracker: Tracker, load: Load, instances: Iterable[Instance]) -> None:
    for each in instances:
        tracker.sources.note_the_origin(load)
        load.depends_on(each.tags(), each.table.tags.any)


def given_to(load: Load, is_row: Callable[[object], bool]) -> list[Any]:
    """The instances that its loader holds: by themselves, as attributes, or in collections."""
    found: list[Any] = []
    waiting = list(load.held())
    for last in (False, False, True):
        held, waiting = waiting, []
        for each in held:
            if type(each) in _SCALARS:
                continue
            if is_row(each):
                found.append(each)
            elif not last:
                waiting += _parts_of(each, is_row)
    return found


def _parts_of(held: Any, is_row: Callable[[object], bool]) -> Iterable[Any]:
    kind = type(held)  # `isinstance` would wake a lazy object.
    if issubclass(kind, dict):
        parts: Any = dict.values(held)
    elif issubclass(kind, list | tuple | set | frozenset):
        parts = held
    elif kind.__dictoffset__ and not issubclass(kind, type | ModuleType):
        parts = object.__getattribute__(held, "__dict__").values()
    else:
        return ()
    return parts if len(parts) <= _MOST_MIXED or any(map(is_row, [*islice(parts, 1)])) else ()


def check_age(node: Node, load: Load, instances: Callable[[], Iterable[Instance]]) -> None:
    """Neither this load nor those around it may cache what they make of an outdated instance."""
    load.veto_if(lambda: any(_is_outdated(node, each) for each in instances()))


def _is_outdated(node: Node, instance: Instance) -> bool:
    age = instance.age
    if age == UNKNOWN or (age and age.transaction and age.transaction.writing):
        return True
    if age and node.lost_since(age.tick):
        return True
    return node.tags_changed(instance.tags(), age.tick if age else 0)
