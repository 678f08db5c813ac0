"""Which entries in Redis a clear, or the invalidation of a tag or an input, has ended."""

from collections.abc import Iterable, Mapping

from tiered._core.history import HighWater
from tiered._core.space import Space
from tiered._core.targets import ANY_TAG, covering_tags, tag_of, target_of
from tiered._store.events import KEY, POSITIONS_A_SECOND, Change, Kind
from tiered._store.floors import Floor, floor_of_clear, group_of, note_clear
from tiered._store.protocol import FIRST_TIMED_POSITION, WITNESS_SECONDS, Era, Testimony
from tiered._store.record import Record


class Floors:
    """The floors of one epoch. An entry whose position is below a floor of its own is invalid.

    The node knows the floors of all namespaces. Tags may be too many, so it knows only those raised
    since it joined, and asks Redis about older entries. The same goes for keys that are inputs.
    Only Redis knows which stored values a late change of a tag or an input has spared.
    """

    def __init__(self, epoch: bytes, position: int, groups: dict[str, int], era: Era) -> None:
        self.epoch = epoch
        self.start, self.base, self.root, self.intact = era[:4]
        self.joined = position
        # The highest position known to exist: a load that begins now comes after it.
        self.top = position
        self.groups = groups
        # By namespace, or "" for the tags.
        self._named = {"": HighWater(position)}
        # No late change has raised one of those floors above this.
        self._last_late = position
        # The namespaces whose keys Redis keeps floors for, as this node has asked it to.
        self.followed: set[str] = set()

    def admits(self, epoch: bytes, position: int, unvouched: bool = False) -> bool:
        """Whether entries of that epoch can be valid. With `unvouched`, they need no witness."""
        return epoch == self.epoch or (
            (self.base <= position or (unvouched and self.intact <= position))
            and position < self.start
            and (position >= FIRST_TIMED_POSITION or epoch == self.root)
        )

    def keeps(self, space: Space, text: str, entry: Record) -> bool:
        """Whether neither a new epoch nor a clear has ended the entry. Its tags still may."""
        durable = entry.durable or space.is_session(text)
        if not self.admits(entry.epoch, entry.position, durable or space.needs_no_witness):
            return False
        floor = self.groups.get(space.cleared, 0)
        if not entry.kind & 1:  # An absent, or a lease whose load may return None.
            return entry.position >= max(floor, self.groups.get(space.absents_cleared, 0))
        stored_at = entry.stored_at or durable * entry.born
        return entry.position >= floor or not (
            floor_of_clear(self.groups, Kind.CLEAR, space.name).ends(
                entry.position, stored_at, durable
            )
        )

    def awaits_witness(self, space: Space, entry: Record, now: float) -> bool:
        """Whether the entry is from the last epoch, and a witness may yet declare it valid."""
        if self.base < self.start or now > self.start / POSITIONS_A_SECOND + WITNESS_SECONDS:
            return False
        unvouched = entry.durable or space.needs_no_witness
        return not self.admits(entry.epoch, entry.position, unvouched)

    def carried_into(self, epoch: bytes, start: int) -> "Floors":
        """The next epoch's floors, for a node that has missed no event up to its start."""
        root = self.root if self.start else self.epoch
        floors = Floors(epoch, self.joined, self.groups, Era(start, self.base, root, self.intact))
        floors.top, floors._named, floors._last_late = start, dict(self._named), self._last_late
        return floors

    def forget_below(self, base: int) -> None:
        """Redis has pruned its floors, and no entry below that position counts any more."""
        self.base = max(base, self.base)
        self.intact = max(self.base, self.intact)
        self.groups = {group: at for group, at in self.groups.items() if at > self.base}

    @property
    def horizon(self) -> int:
        """The node knows every tag's floor that is above this position."""
        return self._named[""].horizon

    def testimony(self, *, with_tags: bool) -> Testimony:
        tags = self._named[""]
        horizon, known = (tags.horizon, tags.above_horizon()) if with_tags else (None, {})
        named = {str(name) or ANY_TAG: floor for name, floor in known.items()}
        return Testimony(self.epoch, self.base, self.root, {**self.groups}, horizon, named)

    def note(self, change: Change, position: int) -> None:
        """Raise the floors for a logged change. This and the methods below need the node's lock."""
        if position <= self.joined:
            return
        if position > self.top:
            self.top = position
        if change.kind is KEY or change.kind is Kind.TAG:
            if floors := self._named.get(change.namespace):
                floors.note_all((*change.names, ""), position)
                if change.late:
                    self._last_late = max(self._last_late, position)
        elif change.kind is not Kind.NOTICE:
            note_clear(self.groups, change, position)

    def at_most(self, tags: Iterable[str]) -> int:
        """An upper bound on the floors of these tags."""
        floors = [0]
        for kind, namespace, name in covering_tags(tags):
            if kind > Kind.TAG:
                floors.append(self.groups.get(group_of(kind, namespace), 0))
            else:
                floors.append(
                    self._named[namespace].at_most(name) if namespace in self._named else self.top
                )
        return max(floors)

    def heard(self, tag: str) -> int:
        """The tag's floor if the node knows of one in this epoch, or else 0."""
        _, namespace, name = target_of(tag)
        position = self._named[namespace].exact(name) or 0
        return position if position > self.start else 0

    def learn(self, told: Mapping[str, Floor]) -> None:
        for tag, floor in told.items():
            _, namespace, name = target_of(tag)
            self._named[namespace].note(name, floor.position)
            if floor.prompt < floor.position:
                self._last_late = max(self._last_late, floor.position)

    def judge(
        self,
        tags: Iterable[str],
        position: int,
        stored_at: float = 0.0,
        durable: bool = False,
        told: Mapping[str, Floor] = {},
    ) -> list[str] | None:
        """None if a floor ends the entry. Otherwise the tags to ask Redis about, to be `told`."""
        unknown = []
        for kind, namespace, name in covering_tags(tags, stored=bool(stored_at)):
            if kind > Kind.TAG:
                if position < self.groups.get(group_of(kind, namespace), 0) and (
                    floor_of_clear(self.groups, kind, namespace).ends(position, stored_at, durable)
                ):
                    return None
                continue
            floors = self._named.get(namespace)
            floors = floors or self._named.setdefault(namespace, HighWater(self.top))
            if position >= floors.at_most(name):
                continue
            if (floors.exact(name) or 0) > (self._last_late if stored_at else 0):
                return None
            floor = told.get(tag := tag_of((kind, namespace, name)))
            if floor and floor.ends(position, stored_at, durable):
                return None
            if floor is None or floor.position < self.heard(tag):  # It has risen meanwhile.
                unknown.append(tag)
        return unknown
