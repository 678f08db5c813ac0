"""Which invalidations end an entry.

Beside a user's tags, an entry has those of its inputs: `{NAMESPACE}KEY` for a cached value that it
was made from, `{NAMESPACE}` for any key there, and `{}` for any tag. No key's text has a brace.
A target of a key or a tag with no name stands for any, and is never sent.
"""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from tiered._store.events import EVERY_TAG, KEY, Kind, Target

T = TypeVar("T")

ANY_TAG = "{}"
VERSION_MARK = "}%@"
# Begins the tag that names the database which a value was read from. Nothing invalidates it.
ORIGIN = f"sql:origin{VERSION_MARK}"


def input_tag(namespace: str, text: str) -> str:
    return f"{{{namespace}}}{text}"


def version_tag(namespace: str, version: bytes) -> str:
    """An input that names no key. It tells a later release which version was read."""
    return f"{{{namespace}{VERSION_MARK}{version.hex()}"


def target_of(tag: str) -> Target:
    if tag[:1] != "{":
        return Kind.TAG, "", tag
    namespace, _, text = tag[1:].rpartition("}")
    return Kind.KEY if namespace else Kind.TAG, namespace, text


def tag_of(target: Target) -> str:
    _, namespace, name = target
    return input_tag(namespace, name) if namespace or not name else name


def covering(namespace: str, text: str, tags: Iterable[str]) -> list[Target]:
    return covering_keys(namespace, (text,)) + covering_tags(tags)


def covering_keys(namespace: str, texts: Iterable[str]) -> list[Target]:
    clears = [(Kind.CLEAR, namespace, ""), (Kind.CLEAR_ABSENT, namespace, "")]
    return [(KEY, namespace, text) for text in texts] + clears


def covering_tags(tags: Iterable[str], *, stored: bool = False) -> list[Target]:
    """A `stored` value was made from no absent. Its only input is its own key."""
    targets = list(map(target_of, tags))
    for namespace in namespaces_of(targets):
        targets.append((Kind.CLEAR, namespace, ""))
        if not stored:
            targets.append((Kind.CLEAR_ABSENT, namespace, ""))
    if targets:
        targets.append(EVERY_TAG)
    return targets


def namespaces_of(targets: Iterable[Target]) -> list[str]:
    return list({target[1]: None for target in targets if target[1]})


def first_among(present: Mapping[Target, T], wanted: Iterable[Target]) -> T | None:
    """What `present` has for the first of the wanted targets. It may change meanwhile."""
    for target in wanted:
        if found := present.get(target):
            return found
        if not target[2] and target[0] <= Kind.TAG:
            for other in list(present):
                if other[:2] == target[:2] and (found := present.get(other)):
                    return found
    return None
