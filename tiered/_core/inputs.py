"""A load's *inputs*: what it has read. They become tags of its entry, which goes when they do.

A read inside a loader gives it its keys, and the tags of the entries that answer them. Those hold
their own inputs, so every depth is covered.

The value is as old as its oldest input. Each of those is right up to the node's cursor, so the
entry takes that position: an invalidation that the node has not heard yet is above it, and ends it.

Past 256 keys of one namespace a value goes with any key of it, and past 256 tags with any tag. Each
value of a batch gets the inputs of all, which widen once keys times inputs pass 10,000. With
`follow_reads=False` a load that read other values costs one more round trip, so that a node which
is behind stores nothing old.
"""

from collections.abc import Collection, Iterable

from tiered._core.space import Space
from tiered._core.spaces import Spaces
from tiered._core.targets import ANY_TAG, ORIGIN, VERSION_MARK, version_tag

# An entry with more inputs than this from one group depends on the whole group instead.
MOST_OF_A_GROUP = 256
# Each entry of a batch gets the inputs of all, so a batch widens sooner.
_MOST_FOR_A_BATCH = 10_000
_FEWEST_TO_WIDEN = 8

# Tags, by the wider tag that can stand for them.
Groups = dict[str, dict[str, None]]


def add(groups: Groups, tags: Iterable[str], group: str | None) -> None:
    for tag in tags:
        wide = group or (tag[: tag.rindex("}") + 1] if tag[:1] == "{" else ANY_TAG)
        if VERSION_MARK in tag:  # No invalidation stands for it.
            wide = tag
        members = groups.setdefault(wide, {})
        if wide not in members:
            members[tag] = None
            if len(members) > MOST_OF_A_GROUP:
                members[wide] = None


def tags_of(groups: Groups, keys: int) -> tuple[str, ...]:
    """For each entry of a load of so many keys."""
    most = max(_MOST_FOR_A_BATCH // keys, _FEWEST_TO_WIDEN)
    tags: list[str] = []
    for wide, members in list(groups.items()):
        tags += (wide,) if wide in members or len(members) > most else members
    return tuple(tags)


def is_of_another_version(spaces: Spaces, own: Space, tags: Collection[str]) -> bool:
    """Whether an input came from a database, or a version of its namespace, not this node's."""
    for tag in tags if spaces.read_hooks else ():
        if tag.startswith(ORIGIN) and not any(each.is_origin(tag) for each in spaces.read_hooks):
            return True
    for name in {tag[1 : tag.rfind("}")] for tag in tags if tag[:1] == "{"}:
        if (space := spaces.get(name)) and space is not own:
            begins = version_tag(name, b"")
            wanted = {version_tag(name, space.version)} if space.version else set()
            if {tag for tag in tags if tag.startswith(begins)} != wanted:
                return True
    return False
