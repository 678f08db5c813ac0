"""What a clear, or the invalidation of a tag or an input, leaves behind in place of deletes."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from tiered._store.events import POSITIONS_A_SECOND, Change, Kind

_TAG_GROUP = re.compile("sql:[^:]*|[^:,]*[:,]")
# The floors in `groups` that can end a stored value, and so keep the times of their late changes.
_DATED = Kind.CLEAR, Kind.ALL_TAGS


class Floor(NamedTuple):
    """It ends the entries below `position`, except stored values that only late changes reach."""

    position: int
    # The position of the last change that was not late.
    prompt: int
    # When the last late change's call began, in the units of positions; and the same for those
    # changes that spare durable values.
    began: int = 0
    began_sparing: int = 0

    def ends(self, position: int, stored_at: float = 0.0, durable: bool = False) -> bool:
        began = max(self.began, 0 if durable else self.began_sparing)
        return position < (self.prompt if stored_at * POSITIONS_A_SECOND > began else self.position)

    def raised(self, change: Change, position: int) -> "Floor":
        if not change.late:
            return Floor(position, position)
        field = "began_sparing" if change.spares_durable else "began"
        began = max(getattr(self, field), _as_position(change.latest))
        return self._replace(position=position, **{field: began})


def group_of(kind: Kind, namespace: str) -> str:
    """The name of the floor that a CLEAR, CLEAR_ABSENT or ALL_TAGS raises."""
    return f"{kind:d}{namespace}"


def group_of_tag(tag: str) -> str:
    """Its table, or its text up to the first colon or comma. A flood ends only its own group."""
    return found[0] if (found := _TAG_GROUP.match(tag)) else ""


def note_clear(groups: dict[str, int], change: Change, position: int) -> None:
    """Raise a group's floor, in whichever order its events come.

    The rest of its `Floor` is kept under a letter and the namespace: `P`, `A` and `S`. These count
    only while `L`, the position of the last late change, is the floor itself.
    """
    namespace, group = change.namespace, group_of(change.kind, change.namespace)
    raised = {group: position}
    if change.kind in _DATED:
        last_late = groups.get("L" + namespace, 0)
        if change.late:
            if last_late < groups.get(group, 0):
                raised["P" + namespace] = groups[group]
            time = ("S" if change.spares_durable else "A") + namespace
            raised |= {"L" + namespace: position, time: _as_position(change.latest)}
        elif last_late > position:
            raised["P" + namespace] = position
    groups.update({name: max(at, groups.get(name, 0)) for name, at in raised.items()})


def floor_of_clear(groups: Mapping[str, int], kind: Kind, namespace: str) -> Floor:
    position = groups.get(group_of(kind, namespace), 0)
    if kind not in _DATED or groups.get("L" + namespace, 0) < position:
        return Floor(position, position)
    return Floor(position, *(groups.get(letter + namespace, 0) for letter in "PAS"))


def _as_position(time: float) -> int:
    return math.ceil(time * POSITIONS_A_SECOND)
