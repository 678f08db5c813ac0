"""What a node remembers of past invalidations, in bounded memory."""

from collections.abc import Hashable, Iterable
from itertools import repeat

from tiered._core.targets import covering, covering_tags
from tiered._store.events import Kind, Target

GENERATION = 32_768


class HighWater:
    """The highest number noted for each recent name. Older names merge into `horizon`."""

    def __init__(self, horizon: int = 0) -> None:
        self.horizon = horizon
        self._highest = 0
        self._young: dict[Hashable, int] = {}
        self._old: dict[Hashable, int] = {}

    def note(self, name: Hashable, number: int) -> None:
        self.note_all((name,), number)

    def note_all(self, names: Iterable[Hashable], number: int) -> None:
        if number >= self._highest:
            self._highest = number
            self._young.update(zip(names, repeat(number)))
        else:
            self._young.update({name: max(number, self.exact(name) or 0) for name in names})
        if len(self._young) >= GENERATION:
            # In this order, a reader without the lock never sees too low a number.
            self.horizon = max(self.horizon, max(self._old.values(), default=0))
            self._old = self._young
            self._young = {}

    def exact(self, name: Hashable) -> int | None:
        number = self._young.get(name)
        return self._old.get(name) if number is None else number

    def above_horizon(self) -> dict[Hashable, int]:
        return {name: at for name, at in (self._old | self._young).items() if at > self.horizon}

    def at_most(self, name: Hashable) -> int:
        number = self.exact(name)
        return self.horizon if number is None else number


class History:
    """When this node applied each invalidation, on a counter of its own: the *tick*.

    A load notes the tick when it begins, and asks afterwards whether its key was invalidated since.
    Unlike log positions, ticks also cover writes that Redis has not received yet.
    """

    def __init__(self) -> None:
        self.tick = 0
        self._lost_at = 0
        # Separate, so that a flood of keys does not make the node forget tags, or the reverse.
        self._named = {Kind.KEY: HighWater(), Kind.TAG: HighWater()}
        self._groups: dict[Target, int] = {}

    def note(self, kind: Kind, namespace: str, names: Iterable[str]) -> None:
        self.tick += 1
        self._groups[kind, namespace, ""] = self.tick
        if ticks := self._named.get(kind):
            ticks.note_all(zip(repeat(namespace), names), self.tick)

    def note_loss(self) -> None:
        self.tick += 1
        self._lost_at = self.tick

    def key_changed(self, namespace: str, text: str, since: int) -> bool:
        """Whether it was invalidated, or may have been while the node had lost its place."""
        return since < self._lost_at or self.key_invalidated(namespace, text, since)

    def key_invalidated(self, namespace: str, text: str, since: int) -> bool:
        return since < self.tick and self._any_after(covering(namespace, text, ()), since)

    def tags_changed(self, tags: Iterable[str], since: int) -> bool:
        return since < self.tick and self._any_after(covering_tags(tags), since)

    def _any_after(self, targets: Iterable[Target], since: int) -> bool:
        return any(
            since < self._groups.get((kind, namespace, ""), 0)
            and (not name or since < self._named[kind].at_most((namespace, name)))
            for kind, namespace, name in targets
        )
