"""One value in the local tier."""

import math
from collections.abc import Callable, Hashable
from types import EllipsisType
from typing import Any

import msgspec

from tiered._core.local.tags import Tags


class Generation(msgspec.Struct, gc=False, eq=False):
    """Shared by all entries kept between two gaps in the log, so that one write marks them all."""

    # Until this time the node heard every invalidation. Infinite for the current generation.
    vouched_until: float = math.inf
    # Until when its entries may still stand in while Redis can be reached.
    carried_until: float = -math.inf
    cleared: bool = False


# The generation of values that were made from stale ones. They are served only in an outage.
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
    # The context that its loader read, if any: see `context`.
    context: str = ""
    alias: Hashable = None
    # Whether it was read since eviction last looked. `...` also means: no tags, and no copy needed.
    used: bool | EllipsisType = False
    # Redis has no entry for it, as for a pickle that cannot be signed.
    local_only: bool = False

    def copy(self) -> Any:
        return self.value if self.thaw is None else self.thaw(self.value)

    def gone(self) -> bool:
        """Whether a clear or a tag has invalidated it."""
        return self.generation.cleared or (self.tags is not None and self.tags.gone())
