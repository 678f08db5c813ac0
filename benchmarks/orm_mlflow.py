"""MLflow's tracking store on PostgreSQL: a SQLAlchemy application, set up with one line.

The calls are those behind its pages for an experiment and a run. A write logs a metric of one run.
"""

import random
import tempfile
import time
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from benchmarks.harness.bench import Bench
from benchmarks.harness.figures import Table
from benchmarks.harness.remote import Remote
from tests.postgres import PostgresServer
from tiered._rig import Proxy

EXPERIMENTS, RUNS, WRITE_SHARE = 5, 10, 0.05
# In rounds of 100 calls, and in seconds that a proxy adds to each round trip.
WARMING, DISTANCE = 3, 0.001


def mlflow(bench: Bench) -> Iterator[Table]:
    postgres = bench.resources.enter_context(PostgresServer())
    for far in (False, True):
        with bench.scope():
            yield _compare(bench, postgres, far)


def _compare(bench: Bench, postgres: PostgresServer, far: bool) -> Table:
    port, redis = postgres.port, bench.server.url
    if far:
        server: Any = SimpleNamespace(host=postgres.host, port=postgres.port, url_at=str)
        proxies = [bench.resources.enter_context(Proxy(each)) for each in (server, bench.server)]
        for proxy in proxies:
            proxy.delay(DISTANCE, direction="replies")
        port, redis = proxies[0].port, proxies[1].url
    stores = {}
    for name, url in {"no cache": None, "tiered": redis}.items():
        database = postgres.url(postgres.create_database(), "postgresql+psycopg")
        database = database.replace(f":{postgres.port}/", f":{port}/")
        stores[name] = bench.resources.enter_context(Remote(_Store, database, url, bench.name()))
    runs: dict[str, list[Any]] = {name: [] for name in stores}
    for seed in range(-WARMING, bench.rounds):
        for name, store in stores.items():
            runs[name] += store.call("play", seed) * (seed >= 0)
    rows = []
    for name, steps in runs.items():
        answers, queries, cpu, seconds = zip(*steps, strict=True)
        wrong = sum(a != b[0] for a, b in zip(answers, runs["no cache"], strict=True))
        rows.append(
            {
                "contender": name,
                "queries a call": f"{sum(queries) / len(steps):.2f}",
                "CPU": f"{sum(cpu) / len(steps) * 1e3:.2f} ms",
                "time": f"{sum(seconds) / len(steps) * 1e3:.2f} ms",
                "answers that differ": f"{wrong} of {len(steps)}",
            }
        )
    where = f"{DISTANCE * 1e3:g} ms away" if far else "on loopback"
    return Table(f"MLflow, {WRITE_SHARE:.0%} writes, PostgreSQL and Redis {where}", rows)


class _Store:
    def __init__(self, database: str, redis: str | None, prefix: str) -> None:
        import psycopg
        from mlflow.entities import Param
        from mlflow.store.db.base_sql_model import Base
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        from tiered import Cache
        from tiered.contrib.sqlalchemy import Invalidator

        self._artifacts = tempfile.TemporaryDirectory()
        self._store = store = SqlAlchemyStore(database, self._artifacts.name)
        self._experiments = [store.create_experiment(f"e{n}") for n in range(EXPERIMENTS)]
        self._runs = []
        for n in range(EXPERIMENTS * RUNS):
            run = store.create_run(self._experiments[n % EXPERIMENTS], "user", n, [], f"run {n}")
            self._runs.append(run.info.run_id)
            store.log_batch(run.info.run_id, [], [Param(f"p{p}", str(n)) for p in range(5)], [])
        if redis:
            Invalidator(Cache(redis, prefix=prefix), store.engine).cache_queries(Base)
        self._queries, execute = [], psycopg.Cursor.execute
        psycopg.Cursor.execute = lambda *given: self._queries.append(1) or execute(*given)

    def play(self, seed: int) -> list[tuple[str, int, float, float]]:
        """For each call: its answer, its queries, its CPU and its time."""
        chance, steps = random.Random(seed), []
        for step in range(100):
            before = len(self._queries), time.process_time(), time.perf_counter()
            answer = repr(self._call(chance, 1000 + seed * 100 + step))
            after = len(self._queries), time.process_time(), time.perf_counter()
            steps.append((answer, *(b - a for a, b in zip(before, after, strict=True))))
        return steps

    def _call(self, chance: random.Random, step: int) -> object:
        from mlflow.entities import Metric, ViewType

        store, run = self._store, chance.choice(self._runs)
        experiment, kind = chance.choice(self._experiments), chance.random()
        if kind < WRITE_SHARE:
            return store.log_metric(run, Metric("loss", chance.random(), step, step))
        if kind < 0.5:
            data = store.get_run(run).data
            return sorted(data.metrics.items()), sorted(data.params.items())
        if kind < 0.7:
            return [each.value for each in store.get_metric_history(run, "loss")]
        if kind < 0.9:
            return store.get_experiment(experiment).name
        found = store.search_runs([experiment], "", ViewType.ACTIVE_ONLY)
        return [(each.info.run_name, each.data.metrics) for each in found]
