"""How large and how deep a value may be."""

import sys

from tiered._values.refusal import OverLimit

MAX_BYTES = 64 << 20  # encoded, before compression
MAX_MEMORY = 256 << 20  # as Python objects, a shared part counted each time it appears
MAX_DEPTH = 100
# A reader counts a body's items before it builds them. Each takes at least a pointer, so a value
# within MAX_MEMORY is within MAX_ITEMS too.
MAX_ITEMS = MAX_MEMORY // 8
CONTAINER = 4  # what a container counts for, beside its members
MAX_ENTITIES = 500_000  # ORM instances
LARGE = 64 << 10  # from here on, bytes are worth the work to avoid a copy
HARMLESS = 4096  # a body this short can neither fill the memory nor overflow the C stack


def stack_is_guarded() -> bool:
    """msgspec stops at the recursion limit, which protects the stack unless it was raised far."""
    return sys.getrecursionlimit() <= HARMLESS


def too_large() -> OverLimit:
    return OverLimit(
        f"is too large: the limits are {MAX_BYTES >> 20} MiB encoded and {MAX_MEMORY >> 20} MiB in"
        " memory, and a part that appears twice counts twice",
        "Cache it in smaller pieces",
    )


def too_deep() -> OverLimit:
    return OverLimit(f"is nested more than {MAX_DEPTH} levels deep", "Flatten it")
