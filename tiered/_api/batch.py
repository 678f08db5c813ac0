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
    keys = _distinct(space, list(each_key(keys)))
    aliases = aliases_of(keys)
    answers: dict[Any, Any] = {}
    if not space.local.index.keys().isdisjoint(aliases):
        values = list(map(space.local.hit, aliases))
        answers.update(zip(keys, values, strict=True))
        missed = [value is MISS for value in values]
        keys, aliases = list(compress(keys, missed)), list(compress(aliases, missed))
    if keys:
        texts = texts_of(space, keys)
        by_text = dict(zip(texts, keys, strict=True))
        if len(by_text) < len(texts):  # 7 and "7" are one entry, and the loader gets the first.
            by_text.update(zip(texts[::-1], keys[::-1], strict=True))
        alias_by_text = dict(zip(texts, aliases, strict=True))
        found = await reader.get(runtime, Query(by_text, alias_by_text, loader, mode, True))
        answers.update(zip(keys, map(found.__getitem__, texts), strict=True))
    if _ABSENT.isdisjoint(map(type, answers.values())):
        return answers
    return {key: value for key, value in answers.items() if type(value) not in _ABSENT}


def _distinct(space: Space, keys: list[Any]) -> list[Any]:
    try:
        distinct = dict.fromkeys(keys)
    except TypeError:
        texts_of(space, keys)  # Says better than a dict does what is wrong with the key.
        raise
    if len(distinct) == len(keys):
        return keys
    seen: dict[Any, str] = {}
    for key, text in zip(keys, texts_of(space, keys), strict=True):
        if seen.setdefault(key, text) != text:
            raise TypeError(f"{key!r} and an earlier key are two entries but one dict key")
    return list(distinct)
