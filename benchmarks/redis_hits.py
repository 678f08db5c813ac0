"""Hits in Redis: one caller, many tasks, and batches."""

import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from benchmarks import clients, cold, peers
from benchmarks.clients import GLIDE, REDIS_PY, VCACHE, Client
from benchmarks.cold import Cold
from benchmarks.harness import timing
from benchmarks.harness.bench import Bench, Contender, Invalid, Origin
from benchmarks.harness.figures import Beat, Figure, Within
from benchmarks.harness.timing import Driver, Read, cycle, rates
from benchmarks.peers import own_function
from benchmarks.workload import COLD_KEYS, TTL, row

_NOTES = [f"Six-field dicts. {cold.NOTE}", clients.NOTE]
_DECORATOR = "tiered, decorator"
_BATCH = 100
_BEST_ROUND = "Each has its best round: the Rust clients vary with the core that their thread gets."


def one_caller(bench: Bench) -> Iterator[Figure]:
    origin, source = _filled(bench)
    region = _filled_dogpile(bench)
    reads = _our_reads(source, origin, asynchronous=False)
    reads |= {name: client.get for name, client in clients.blocking(bench).items()}
    reads["dogpile.cache"] = lambda key: region.get(f"d:{key}")
    reads["bare socket"] = peers.bare_socket(bench, "plain")
    yield Figure(
        "Redis hit, one blocking caller",
        "s",
        _race(bench, origin, reads, timing.blocking, 100),
        [Beat(1.5, [REDIS_PY]), Beat(1, ["bare socket"], binding=False)],
        _NOTES,
    )
    again = {name: reads[name] for name in (REDIS_PY, GLIDE, VCACHE) if name in reads}
    again = {_DECORATOR: source.with_full_local_tier().cached(own_function(origin))} | again
    twice = {name: partial(_twice, read) for name, read in again.items()}
    yield Figure(
        "Two reads of a key, which take it into a full local tier",
        "s",
        _race(bench, origin, twice, timing.blocking, 100),
        notes=["tiered's time includes the eviction. Its third read would be a local hit."],
    )


def python_calls(bench: Bench) -> Iterator[Figure]:
    origin = Origin(row)
    namespace, keys = Cold(bench, origin).with_full_local_tier(), COLD_KEYS[:201]
    read = namespace.cached(own_function(origin))
    before = namespace.stats().redis_hits
    calls = statistics.median(timing.python_calls(read, key) for key in keys)
    if namespace.stats().redis_hits - before != len(keys):
        raise Invalid("some of the reads were no Redis hits")
    yield Figure(
        "Python calls in a Redis hit",
        "calls",
        {_DECORATOR: calls},
        [Within(high=30)],
        ["By `sys.setprofile`, on default settings with a full local tier. C calls do not count."],
    )


def many_tasks(bench: Bench) -> Iterator[Figure]:
    origin, source = _filled(bench)
    cashews, aiocache = _filled_cashews(bench), peers.aiocache(bench)
    theirs = {name: client.get for name, client in clients.awaited(bench).items()}
    theirs["cashews"] = lambda key: cashews.get(f"c:{key}")
    theirs["aiocache"] = lambda key: aiocache.get(f"plain:{key}")

    def race(tasks, keys_a_slice):
        reads = _our_reads(source, origin, asynchronous=True) | theirs
        with_loader = "The decorator has a loader; the peers only read."
        times = _race(bench, origin, reads, bench.tasks(tasks), keys_a_slice, summary=min)
        return times, [with_loader, _BEST_ROUND, *_NOTES]

    times, notes = race(64, 4000)
    targets = [Beat(1.25, [GLIDE, VCACHE]), Beat(4, ["cashews", "aiocache"])]
    yield Figure("Redis hits, 64 tasks", "/s", rates(times), targets, notes)
    times, notes = race(1, 100)
    yield Figure("Redis hit, one task", "s", times, notes=notes)


def batches(bench: Bench) -> Iterator[Figure]:
    origin, source = _filled(bench)
    region, tasks = _filled_dogpile(bench), bench.tasks()
    cashews, aiocache = _filled_cashews(bench), peers.aiocache(bench)
    groups = [COLD_KEYS[start : start + _BATCH] for start in range(0, len(COLD_KEYS), _BATCH)]

    async def aload_many(keys):
        return origin.load_many(keys)

    def figure(title, method, loader, driver, plain, caches):
        loading, reading = (getattr(source.with_full_local_tier(), method) for _ in range(2))
        ours = {
            "tiered": reading,
            "tiered, with a loader": lambda keys: loading(keys, loader),
            'tiered, tiers="redis"': getattr(source.without_local_tier(), method),
        }
        contenders = {name: Contender(read, driver, _as_dict) for name, read in ours.items()}
        contenders |= {name: _batch_contender(client, driver) for name, client in plain.items()}
        contenders |= caches
        return Figure(
            title,
            "s",
            bench.race("redis", origin, contenders, partial(cycle, groups, 5), batch=_BATCH),
            [Beat(1, [REDIS_PY, *caches]), Beat(1, [VCACHE], binding=False)],
            _NOTES,
        )

    yield figure(
        f"`get_many` of {_BATCH} from Redis",
        "get_many",
        origin.load_many,
        timing.blocking,
        clients.blocking(bench),
        {"dogpile.cache": Contender(lambda k: region.get_multi(_names("d", k)), expect=_as_list)},
    )
    yield figure(
        f"`aget_many` of {_BATCH} from Redis",
        "aget_many",
        aload_many,
        tasks,
        clients.awaited(bench),
        {
            "cashews": Contender(
                lambda k: cashews.get_many(*_names("c", k)), tasks, lambda k: tuple(_as_list(k))
            ),
            "aiocache": Contender(
                lambda k: aiocache.multi_get(_names("plain", k)), tasks, _as_list
            ),
        },
    )


def _our_reads(source: Cold, origin: Origin, *, asynchronous: bool) -> dict[str, Read]:
    get = "aget" if asynchronous else "get"
    return {
        _DECORATOR: source.with_full_local_tier().cached(own_function(origin, asynchronous)),
        f"tiered, `{get}`": getattr(source.with_full_local_tier(), get),
        f'tiered, `{get}`, tiers="redis"': getattr(source.without_local_tier(), get),
    }


def _race(
    bench: Bench,
    origin: Origin,
    reads: dict[str, Read],
    driver: Driver,
    keys_a_slice: int,
    **how: Any,
) -> dict[str, float]:
    contenders = {name: Contender(read, driver) for name, read in reads.items()}
    return bench.race("redis", origin, contenders, partial(cycle, COLD_KEYS, keys_a_slice), **how)


def _twice(read: Read, key: int) -> Any:
    read(key)
    return read(key)


def _batch_contender(client: Client, driver: Driver) -> Contender:
    return Contender(client.get_many, driver, _as_dict if client.gives_dict else _as_list)


def _as_dict(keys: Sequence[int]) -> dict[int, Any]:
    return {key: row(key) for key in keys}


def _as_list(keys: Sequence[int]) -> list[Any]:
    return list(map(row, keys))


def _names(prefix: str, keys: Sequence[int]) -> list[str]:
    return [f"{prefix}:{key}" for key in keys]


def _filled(bench: Bench) -> tuple[Origin, Cold]:
    origin = Origin(row)
    clients.fill(bench, COLD_KEYS, origin)
    return origin, Cold(bench, origin)


def _filled_dogpile(bench: Bench) -> Any:
    region = peers.dogpile(bench.server.url)
    region.set_multi({f"d:{key}": row(key) for key in COLD_KEYS})
    return region


def _filled_cashews(bench: Bench) -> Any:
    cashews = peers.cashews(bench)
    for start in range(0, len(COLD_KEYS), 1000):
        rows = {f"c:{key}": row(key) for key in COLD_KEYS[start : start + 1000]}
        bench.run(cashews.set_many(rows, expire=TTL))
    return cashews
