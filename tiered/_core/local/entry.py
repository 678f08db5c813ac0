"""One value in the local tier."""

import math
from collections.abc import Callable, Hashable
from types import EllipsisType
from typing import Any

import msgspec

from tiered._core.local.tags import Tags


class Generation(msgspec.Struct, gc=False, eq=False):
    """Shared by the entries kept between two breaks in the log, so that a break walks nothing."""

    # Finite once it has ended: until then, the node heard of every invalidation.
    vouched_until: float = math.inf
    # Until when its entries may still stand in while Redis can be reached.
    carried_until: float = -math.inf
    cleared: bool = False


# Of the values made from stale ones: stale from the start, and fit only for an outage.
STAND_IN = Generation(vouched_until=-math.inf)


class Entry(msgspec.Struct, gc=False, eq=False):
    """Times are on the node's clock."""

    # None means "absent".
    value: Any
    # Makes a caller's own copy of the value; None if the value can be shared.
    thaw: Callable[[Any], Any] | None
    size: int
    # When its load began.
    born: float
    # Until then a hit has nothing more to do. Before `expires` only with `refresh_ahead`.
    fresh_until: float
    expires: float
    generation: Generation
    tags: Tags | None = None
    # That which its loader read, if any: see `context`.
    context: str = ""
    alias: Hashable = None
    # Since eviction last looked. `...` also says that it has no tags and needs no copy.
    used: bool | EllipsisType = False
    # Redis has no entry for it, as for a pickle that cannot be signed.
    local_only: bool = False

    def copy(self) -> Any:
        return self.value if self.thaw is None else self.thaw(self.value)

    def gone(self) -> bool:
        """Whether it was invalidated, with others and at a stroke."""
        return self.generation.cleared or (self.tags is not None and self.tags.gone())
