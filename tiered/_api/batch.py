"""Reads of many keys: from the caller's keys to their texts, and from the answers to a dict."""

from collections.abc import Callable, Iterable, Mapping
from itertools import compress
from typing import Any

from tiered._base.runtime import Runtime
from tiered._core.local.tier import MISS
from tiered._core.reading.freshness import Mode
from tiered._core.reading.read import Reader
from tiered._core.reading.request import Query
from tiered._core.space import Space
from tiered._keys.alias import aliases_of
from tiered._keys.text import each_key
from tiered._values.coder import Raised

# Gets the missing keys, and returns a dict of those that exist.
BatchLoader = Callable[[list[Any]], Any]
_ABSENT = frozenset({type(None), Raised})


def texts_of(space: Space, keys: Iterable[Any]) -> list[str]:
    return space.key_texts(each_key(keys))


def items_of(values: Mapping[Any, Any]) -> Iterable[tuple[Any, Any]]:
    if not isinstance(values, Mapping):
        raise TypeError(f"expected a dict of values by key, not a {type(values).__qualname__}")
    return values.items()


async def read_many(
    reader: Reader,
    runtime: Runtime,
    keys: Iterable[Any],
    loader: BatchLoader | None,
    mode: Mode,
) -> dict[Any, Any]:
    space = reader.space
    keys = list(each_key(keys))
    # All ints or all strings are their own aliases.
    if not (are_plain := (aliases := aliases_of(keys)) is keys):
        _refuse_equal_keys(space, keys)
    answers: dict[Any, Any] = {}
    if not space.local.index.keys().isdisjoint(aliases):
        by_key = dict(zip(keys, aliases, strict=True))
        answers.update(zip(by_key, map(space.local.hit, by_key.values()), strict=True))
        missed = [value is MISS for value in answers.values()]
        keys, aliases = list(compress(by_key, missed)), list(compress(by_key.values(), missed))
    if keys:
        texts = texts_of(space, keys)
        by_text = dict(zip(texts, keys, strict=True))
        if len(by_text) < len(texts):  # 7 and "7" are one entry, and the loader gets the first.
            by_text.update(zip(texts[::-1], keys[::-1], strict=True))
        alias_by_text = by_text.copy() if are_plain else dict(zip(texts, aliases, strict=True))
        found = await reader.get(runtime, Query(by_text, alias_by_text, loader, mode, True))
        if answers or not are_plain or [*found] != keys:
            answers.update(zip(keys, map(found.__getitem__, texts), strict=True))
        else:  # Its texts are the keys, in their order.
            answers = found
    if _ABSENT.isdisjoint(map(type, answers.values())):
        return answers
    return {key: value for key, value in answers.items() if type(value) not in _ABSENT}


def _refuse_equal_keys(space: Space, keys: list[Any]) -> None:
    """Such as 1 and True, which the result could not tell apart."""
    try:
        if len(set(keys)) == len(keys):
            return
    except TypeError:
        texts_of(space, keys)  # Says better than a set does what is wrong with the key.
        raise
    seen: dict[Any, str] = {}
    for key, text in zip(keys, texts_of(space, keys), strict=True):
        if seen.setdefault(key, text) != text:
            raise TypeError(f"{key!r} and an earlier key are two entries but one dict key")
