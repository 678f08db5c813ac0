"""Reads of many keys: from the caller's keys to wants, and from the answers to a dict."""

from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any

from tiered._base.runtime import Runtime
from tiered._engine.flows.read import read
from tiered._engine.flows.request import Request, Want
from tiered._engine.space import Space
from tiered._keys.alias import aliases_of
from tiered._keys.text import each_key, key_text, key_texts
from tiered._local.tier import MISS

# Gets the missing keys, and returns a dict of those that exist.
BatchLoader = Callable[[list[Any]], Any]


def texts_of(space: Space, keys: Iterable[Any]) -> list[str]:
    if space.key_text is key_text:
        return key_texts(each_key(keys))
    return list(map(space.key_text, each_key(keys)))


async def read_many(
    space: Space,
    runtime: Runtime,
    keys: Iterable[Any],
    loader: BatchLoader | None,
    *,
    warming: bool = False,
) -> dict[Any, Any]:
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
        # 7 and "7" share a want.
        wants: dict[str, Want] = {}
        each = list(map(wants.setdefault, texts, map(Want, texts, aliases, keys)))
        request = Request(space, space.node.call(runtime), loader)
        request.batch, request.unexpired = True, loader is None
        request.fresh = request.no_fallback = warming
        await read(request, list(wants.values()))
        answers.update(zip(keys, [want.value for want in each], strict=True))
    return {key: value for key, value in answers.items() if value is not None}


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
