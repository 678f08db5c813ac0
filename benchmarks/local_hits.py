"""Hits in the process's own memory, through each library's decorator."""

from collections.abc import Iterator

from benchmarks import peers
from benchmarks.harness.bench import Bench, Contender, Invalid, Origin
from benchmarks.harness.figures import Beat, Figure
from benchmarks.peers import own_function
from benchmarks.workload import HOT_KEYS, TTL, row, text

_UNSHARED = "The peers are caches of one process: no invalidation reaches them from another."
_CLIENT_SIDE = "redis-py client-side cache"


def immutable(bench: Bench) -> Iterator[Figure]:
    origin = Origin(text)
    decorators = {
        "tiered": bench.cache().namespace("n").cached,
        "cachebox": peers.cachebox,
        "moka-py": peers.moka,
    }
    contenders = {name: Contender(d(own_function(origin))) for name, d in decorators.items()}
    yield Figure(
        "Local hit, decorator, immutable value",
        "s",
        bench.race_locally(origin, contenders, list(HOT_KEYS)),
        [Beat(2, ["cachebox", "moka-py"])],
        [_UNSHARED],
    )


def immutable_async(bench: Bench) -> Iterator[Figure]:
    origin = Origin(text)
    decorators = {
        "tiered": bench.cache().namespace("n").cached,
        "cachebox": peers.cachebox,
        "async-lru": peers.async_lru,
        "moka-py": peers.moka,
    }
    contenders = {
        name: Contender(decorate(own_function(origin, asynchronous=True)), bench.tasks())
        for name, decorate in decorators.items()
    }
    yield Figure(
        "Local hit, async decorator, immutable value",
        "s",
        bench.race_locally(origin, contenders, list(HOT_KEYS)),
        [Beat(2, ["cachebox", "async-lru"]), Beat(2, ["moka-py"], binding=False)],
        [_UNSHARED],
    )


def copied(bench: Bench) -> Iterator[Figure]:
    origin = Origin(row)
    cashews = peers.cashews(bench, local=True)
    # `protected` joins concurrent calls, at the price of a task for each hit.
    cashews_cached = cashews(ttl=TTL, key="c:{key}", protected=False)
    contenders = {
        "tiered": Contender(bench.cache().namespace("n").cached(own_function(origin))),
        "cachekit": Contender(peers.cachekit(bench, own_function(origin))),
        "cashews": Contender(cashews_cached(own_function(origin, True)), bench.tasks()),
    }
    notes = [
        "cachekit runs its `minimal` preset, in which other nodes' copies are not invalidated."
    ]
    if peers.has_client_side_cache(bench.server):
        peers.store_pickles(bench.server.client(), "plain", HOT_KEYS, origin)
        client = peers.client_side_cache(bench.server)
        contenders[_CLIENT_SIDE] = Contender(peers.redis_py(client, "plain"))
    else:
        notes.append(f"The {_CLIENT_SIDE} needs Redis 7.4: name one in TIERED_REDIS_SERVER.")
    values = bench.race_locally(origin, contenders, list(HOT_KEYS))
    sharing = [name for name, contender in contenders.items() if _shares(bench, contender)]
    if "tiered" in sharing:
        raise Invalid("tiered gave two callers the same dict")
    yield Figure(
        "Local hit, six-field dict, isolated copy",
        "s",
        values,
        [Beat(25, ["cashews"]), Beat(10, ["cachekit"]), Beat(10, [_CLIENT_SIDE])],
        [*notes, *(f"{name} makes no copy: its callers share one dict." for name in sharing)],
    )


def _shares(bench: Bench, contender: Contender) -> bool:
    first, second = (contender.read(HOT_KEYS[0]) for _ in range(2))
    return first is second if isinstance(first, dict) else bench.run(first) is bench.run(second)
