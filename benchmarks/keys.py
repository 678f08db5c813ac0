"""Local hits through a decorator, by the form of the arguments."""

from collections.abc import Iterator
from uuid import UUID

from benchmarks import peers
from benchmarks.harness.bench import Bench, Contender, Origin
from benchmarks.harness.figures import Table, table_of
from benchmarks.peers import own_function
from benchmarks.workload import HOT_KEYS, text


def keys(bench: Bench) -> Iterator[Table]:
    bench.shorten()
    origin, cache = Origin(text), bench.cache()

    def single(decorate):
        return decorate(own_function(origin))

    def by_keyword(decorate):
        function = single(decorate)
        return lambda key: function(key=key)

    def pair(decorate):
        return decorate(lambda shop, key: origin.load(key))

    def two_arguments(decorate):
        function = pair(decorate)
        return lambda key: function("north", key)

    def two_keywords(decorate):
        function = pair(decorate)
        return lambda key: function(shop="north", key=key)

    cases = {
        "int": (single, int),
        "str": (single, "product-{}".format),
        "str of digits": (single, str),
        "tuple": (single, lambda number: ("north", number)),
        "UUID": (single, lambda number: UUID(int=number)),
        "keyword": (by_keyword, int),
        "two arguments": (two_arguments, int),
        "two keywords": (two_keywords, int),
    }
    decorators = {
        "`@namespace.cached`": lambda function: cache.namespace(bench.name()).cached(function),
        "`@cache.cached`": lambda function: cache.cached(name=bench.name())(function),
        "cachebox": peers.cachebox,
        "moka-py": peers.moka,
    }
    columns: dict[str, dict[str, float]] = {name: {} for name in decorators}
    for case, (shape, key_of) in cases.items():
        contenders = {name: Contender(shape(decorate)) for name, decorate in decorators.items()}
        times = bench.race_locally(origin, contenders, list(map(key_of, HOT_KEYS)))
        for name, seconds in times.items():
            columns[name][case] = seconds
    note = "The last three rows include a lambda that spreads the arguments."
    yield table_of("Local hit, by key", "key", columns, [note])
