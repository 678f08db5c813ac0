"""Read by mypy and pyright, never run. Exactly the lines marked `# wrong` have to be flagged."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any, assert_type

from tiered import Bloom, Cache, Namespace, NamespaceSettings

cache = Cache("memory://")
products = cache.namespace("products")
Cache.from_config("tiered.toml", url="memory://", prefix="shop", recovery="5s")


@products.cached
def bare(id: int, *, language: str = "en") -> str | None:
    return language * id


@products.cached(key=lambda id: id, tags=["all"], unless=lambda result: not result)
async def awaited(id: int) -> list[int]:
    return [id]


@cache.cached
async def bare_memo(rate: float) -> float:
    return rate


@cache.cached(name="memo", ttl="1m", ignore=["db"], tags=lambda ids: ids)
def memo(db: object, ids: list[int]) -> int:
    return len(ids)


class Shop:
    @products.cached(ignore=["self"])
    def method(self, id: int) -> str:
        return str(id)

    @cache.cached(ignore=["self"])
    async def async_method(self, id: int) -> str:
        return str(id)

    @classmethod
    @cache.cached
    def class_method(cls, id: int) -> str:
        return str(id)

    @staticmethod
    @cache.cached
    def static_method(id: int) -> str:
        return str(id)

    @cache.cached
    @classmethod
    def class_method_within(cls, id: int) -> str:
        return str(id)

    @cache.cached
    @staticmethod
    def static_method_within(id: int) -> str:
        return str(id)

    @cache.cached(ignore=["self"])
    async def loose_method(self, query: dict[str, Any]) -> dict[str, Any]:
        return query

    @classmethod
    @cache.cached
    async def async_class_method(cls) -> str:
        return ""

    @staticmethod
    @cache.cached
    def takes_nothing() -> str:
        return ""

    @staticmethod
    @cache.cached
    def takes_anything(thing: object) -> str:
        return str(thing)


@cache.cached
async def loose(query: Any) -> dict[str, Any]:
    return {"query": query}


@cache.cached
def loosest(query: Any) -> Any:
    return query


@products.cached_many(ignore=["db"])
def many(db: object, ids: list[int]) -> dict[int, str]:
    return {}


@cache.cached(follow_code=False)
def words(topic: str) -> Iterator[str]:
    yield topic


@cache.cached
async def async_words(topic: str) -> AsyncIterator[str]:
    yield topic


async def values(annotated: Namespace[bytes], maybe: Callable[[int], str | None]) -> None:
    names = cache.namespace("names", type=str, ttl="1m")
    assert_type(names.get(1), str | None)
    assert_type(await annotated.aget(1, 0), bytes | int | None)
    assert_type(names.get_or_load(1, str), str)
    assert_type(names.get_or_load(1, maybe), str | None)
    assert_type(await names.aget_or_load(1, Shop().async_method), str)
    assert_type(names.get_many([1]), dict[Any, str])
    assert_type(names.lookup(1).value, str | None)
    assert_type(names.settings, NamespaceSettings)
    assert_type(names.settings.local_ttl, float | None)
    assert_type(names.settings.bloom, Bloom | None)
    assert_type(cache.settings.redis, Mapping[str, object])
    assert_type(cache.namespace("rows", type=dict[str, int]).get(1), dict[str, int] | None)
    assert_type(cache.namespace("either", type=int | str), Namespace[int | str])
    assert_type(cache.namespace("maybe", type=Shop | None), Namespace[Shop])
    products.get_or_load(1, str).anything()
    assert_type(many(None, [1]), dict[int, str])
    assert_type(words("tea"), Iterator[str])
    assert_type([word async for word in async_words("tea")], list[str])
    assert_type(await async_words.invalidate("tea"), bool)
    names.set(1, 2)  # wrong
    names.get_or_load(1, int)  # wrong
    cache.namespace("names", type=str, tll="1m")  # wrong
    many(None, ["1"])  # wrong


class Outlet(Shop):
    pass


async def right(shop: Shop) -> None:
    assert_type(bare(1, language="de"), str | None)
    assert_type(bare.refresh(id=1), str | None)
    assert_type(bare.invalidate(1), bool)
    assert_type(bare.__wrapped__(1), str | None)
    assert_type(await awaited(1), list[int])
    assert_type(await awaited.refresh(1), list[int])
    assert_type(await awaited.invalidate(1), bool)
    assert_type(await bare_memo(1.5), float)
    assert_type(await bare_memo.invalidate(1.5), bool)
    assert_type(memo(None, [1]), int)
    assert_type(memo.invalidate(None, [1]), bool)
    assert_type(shop.method(1), str)
    assert_type(shop.method.invalidate(id=1), bool)
    assert_type(Outlet().method(1), str)
    assert_type(Shop.method(shop, 1), str)
    assert_type(await shop.async_method(1), str)
    assert_type(await shop.async_method.invalidate(1), bool)
    assert_type(Shop.class_method(1), str)
    assert_type(Outlet.class_method.invalidate(1), bool)
    assert_type(shop.class_method(1), str)
    assert_type(Shop.static_method(1), str)
    assert_type(shop.static_method.invalidate(1), bool)
    assert_type(Shop.class_method_within(1), str)
    assert_type(shop.static_method_within(1), str)
    assert_type(await shop.loose_method({}), dict[str, Any])
    assert_type(await Shop.async_class_method(), str)
    assert_type(shop.takes_nothing(), str)
    assert_type(Shop.takes_anything(1), str)
    assert_type(await loose(1), dict[str, Any])
    assert_type(await loose.invalidate(1), bool)
    loosest.invalidate(1)
    assert_type(await asyncio.create_task(awaited(1)), list[int])
    products.invalidate(bare.key(1))
    plain: Callable[[int], str | None] = bare
    plain(1)


async def mistaken(shop: Shop) -> None:
    bare("1")  # wrong
    bare(1, "de")  # wrong
    bare.invalidate("1")  # wrong
    bare.invalidate()  # wrong
    bare.refresh(1, lang="de")  # wrong
    bare.key(1.5)  # wrong
    loosest.invalidate()  # wrong
    await bare.invalidate(1)  # wrong
    await awaited("1")  # wrong
    await awaited.invalidate("1")  # wrong
    awaited.invalidate(1)  # wrong
    memo(None, ["1"])  # wrong
    memo.invalidate([1])  # wrong
    shop.method("1")  # wrong
    shop.method.invalidate("1")  # wrong
    Shop.class_method("1")  # wrong
    Shop.static_method.invalidate("1")  # wrong
    products.cached(ignor=["db"])  # wrong
    cache.cached(tll="1m")  # wrong
