"""A throwaway fleet under load: a small shop on three nodes, with some things to find."""

import itertools
import math
import random
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from tiered._api.cache import Cache
from tiered._config.settings import Bloom
from tiered._rig import RedisServer

PREFIX = "shop"
_PRODUCTS = 2000
_KINDS = ("tea", "coffee", "cocoa", "kettles")
_PAUSE = 0.05
_LANGUAGE: ContextVar[str] = ContextVar("language", default="en")


class _Shop:
    def __init__(self, cache: Cache, table: dict[int, int], price_ttl: str) -> None:
        self._cache, self._table = cache, table
        self._products = cache.namespace(
            "products",
            ttl="2m",
            tags=lambda id, product: [_KINDS[id % len(_KINDS)]],
            bloom=Bloom(lambda: list(table), capacity=2 * _PRODUCTS, error_rate=0.05),
        )
        self._prices = cache.namespace("prices", ttl=price_ttl, audit=0.05)
        self._pages = cache.namespace(
            "pages", ttl="10s", rebuild="background", vary_by=_LANGUAGE.get
        )
        self._searches = cache.namespace("searches", ttl=lambda ids: "1m" if ids else 0)

    def run(self, stopping: threading.Event) -> None:
        for step in itertools.count():
            for _ in range(round(12 + 4 * math.sin(time.time() / 4))):
                self._visit()
            if step % 10 == 0:
                self._write()
            if stopping.wait(_PAUSE):
                return

    def _visit(self) -> None:
        id = _popular() if random.random() < 0.9 else random.randrange(_PRODUCTS, 10**6)
        if self._products.get_or_load(id, self._product):
            _LANGUAGE.set(random.choice(("en", "de")))
            self._prices.get_or_load(id, self._table.get)
            self._pages.get_or_load(id % 40, self._page)
        if random.random() < 0.1:
            self._searches.get_or_load(random.choice((*_KINDS, "mate", "socks")), self._search)

    def _write(self) -> None:
        id, chance = _popular(), random.random()
        self._table[id] += 10
        if chance < 0.9:  # The rest are the forgotten invalidations that the audit finds.
            self._prices.invalidate(id)
        if chance < 0.02:
            self._cache.invalidate_tags(random.choice(_KINDS))

    def _product(self, id: int) -> dict[str, Any] | None:
        return {"name": f"{_KINDS[id % len(_KINDS)]} no. {id}"} if id in self._table else None

    def _page(self, id: int) -> str:
        product = self._products.get_or_load(id, self._product)
        return (
            f"{_LANGUAGE.get()}: {product['name']}, {self._prices.get_or_load(id, self._table.get)}"
        )

    def _search(self, word: str) -> list[int]:
        return [id for id in range(40) if _KINDS[id % len(_KINDS)] == word]


def _popular() -> int:
    return int(_PRODUCTS ** random.random()) - 1


@contextmanager
def fleet() -> Iterator[str]:
    """Yields the URL of its Redis."""
    table, stopping = {id: 500 + id for id in range(_PRODUCTS)}, threading.Event()
    with ExitStack() as stack:
        url = stack.enter_context(RedisServer()).url
        for number, ttl in enumerate(("30m", "30m", "5m"), 1):
            cache = stack.enter_context(Cache(url, prefix=PREFIX, node_name=f"web-{number}"))
            thread = threading.Thread(target=_Shop(cache, table, ttl).run, args=(stopping,))
            thread.start()
            stack.callback(thread.join)
            stack.callback(stopping.set)
            cache.catch_up()
        yield url
