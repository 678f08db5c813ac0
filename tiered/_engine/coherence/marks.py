"""What a node remembers of past invalidations, in bounded memory."""

from collections.abc import Hashable, Iterable

from tiered._shared.events import EVERY_TAG, Kind, Target, group_of

GENERATION = 32_768
_EVERY_TAG_GROUP = group_of(Kind.ALL_TAGS, "")


class Marks:
    """The highest number noted for each recent name. Older names merge into `horizon`."""

    def __init__(self, horizon: int = 0) -> None:
        self.horizon = horizon
        self._young: dict[Hashable, int] = {}
        self._old: dict[Hashable, int] = {}

    def note(self, name: Hashable, number: int) -> None:
        self._young[name] = max(number, self.exact(name) or 0)
        if len(self._young) >= GENERATION:
            # In this order, a reader without the lock never sees too low a number.
            self.horizon = max(self.horizon, max(self._old.values(), default=0))
            self._old = self._young
            self._young = {}

    def exact(self, name: Hashable) -> int | None:
        number = self._young.get(name)
        return self._old.get(name) if number is None else number

    def at_most(self, name: Hashable) -> int:
        number = self.exact(name)
        return self.horizon if number is None else number


class History:
    """When this node applied each invalidation, in ticks of its own.

    Work that began at a tick asks afterwards whether it was overtaken. Ticks, unlike log
    positions, also cover what has not been delivered yet.
    """

    def __init__(self) -> None:
        self.tick = 0
        self._lost_at = 0
        # Apart, so that a flood of one kind does not blur the others.
        self._keys = Marks()
        self._tags = Marks()
        self._groups: dict[Target, int] = {}

    def note(self, kind: Kind, namespace: str, names: Iterable[str]) -> None:
        self.tick += 1
        if kind is Kind.KEY:
            for name in names:
                self._keys.note((namespace, name), self.tick)
        elif kind is Kind.TAG:
            for name in names:
                self._tags.note(name, self.tick)
        else:
            self._groups[kind, namespace, ""] = self.tick

    def note_loss(self) -> None:
        self.tick += 1
        self._lost_at = self.tick

    def key_changed(self, namespace: str, text: str, since: int) -> bool:
        """Whether it was invalidated, or may have been while the node had lost its place."""
        return since < self._lost_at or self.key_invalidated(namespace, text, since)

    def key_invalidated(self, namespace: str, text: str, since: int) -> bool:
        return since < self.tick and since < max(
            self._keys.at_most((namespace, text)),
            self._groups.get((Kind.CLEAR, namespace, ""), 0),
            self._groups.get((Kind.CLEAR_ABSENT, namespace, ""), 0),
        )

    def tags_changed(self, tags: tuple[str, ...], since: int) -> bool:
        if not tags or since == self.tick:
            return False
        return since < max(self._groups.get(EVERY_TAG, 0), *map(self._tags.at_most, tags))


class Floors:
    """For one epoch: the log position below which entries in Redis are gone.

    The floors of whole groups are all here. Those of tags may be too many, so a node knows the
    ones raised since it joined, and asks Redis about an entry older than that.
    """

    def __init__(self, epoch: bytes, position: int, groups: dict[str, int]) -> None:
        self.epoch = epoch
        self.joined = position
        # The highest position known to exist: a load that begins now comes after it.
        self.top = position
        self.groups = groups
        self.tags = Marks(position)

    def note(self, kind: Kind, namespace: str, names: Iterable[str], position: int) -> None:
        if position <= self.joined:
            return
        self.top = max(self.top, position)
        if kind is Kind.TAG:
            for name in names:
                self.tags.note(name, position)
        elif kind is not Kind.KEY and kind is not Kind.NOTICE:
            group = group_of(kind, namespace)
            self.groups[group] = max(position, self.groups.get(group, 0))

    def known_for(self, tags: Iterable[str]) -> int:
        """The highest of the tags' floors that this node knows."""
        known = (self.tags.exact(tag) or 0 for tag in tags)
        return max(self.groups.get(_EVERY_TAG_GROUP, 0), *known)

    def unknown_for(self, tags: Iterable[str], position: int) -> list[str]:
        """The tags whose floors may be above the position without this node knowing."""
        if position >= self.tags.horizon:
            return []
        return [tag for tag in tags if self.tags.exact(tag) is None]
