"""The size of a drill and what it takes to pass. Each field is an option of `tiered drill`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, NamedTuple

from tiered._base.errors import ConfigError
from tiered._config import checks, units

_MOST_RECORDS = 10_000_000
_MOST_BYTES = 4 * 2**30


class Option(NamedTuple):
    parse: Callable[[Any, str], float]
    help: str
    least: float
    most: float


_share = partial(units.share, zero=True, whole=True)


def _seed(value: Any, name: str) -> int:
    return 0 if value == "0" else units.count(value, name)


def _option(
    default: str | None, parse: Any, help: str, least: float = 0, most: float = math.inf
) -> Any:
    """A field whose default is written as it would be typed."""
    option = Option(parse, f"{help} ({default})" if default else help, least, most)
    return field(default=default and parse(default, ""), metadata={"option": option})


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A drill on a throwaway fleet. Durations are seconds."""

    nodes: int = _option("3", units.count, "node processes in each fleet", 1, 64)
    rate: float = _option("600", checks.rate, "requests a second, for the whole fleet", 1, 100_000)
    keys: int = _option("500", units.count, "rows in the database", 1, 1_000_000)
    skew: float = _option("1", units.number, "the Zipf exponent; 0 is uniform", 0, 10)
    writes: float = _option("2%", _share, "requests that change a row", 0, 0.9)
    value_size: int = _option("200B", units.size, "text in each row", 1, 16 * 2**20)
    duration: float = _option("14s", units.seconds, "length of each scenario", 2, 3600)
    origin_capacity: float = _option("300", checks.rate, "loads a second that the database takes")
    origin_latency: float = _option("10ms", units.seconds, "length of one load", 0, 10)
    redis_delay: float = _option("200ms", units.seconds, "added by redis-slow", 0.001, 10)
    seed: int = _option("1", _seed, "picks the workload")

    def __post_init__(self) -> None:
        if self.rate * self.duration + self.keys * self.nodes > _MOST_RECORDS:
            raise ConfigError(
                f"a drill records at most {_MOST_RECORDS:,} reads, warming up included: "
                "lower --rate, --duration, --keys or --nodes"
            )
        if self.keys * self.value_size > _MOST_BYTES:
            raise ConfigError("a drill's rows may take 4 GiB in all: lower --keys or --value-size")

    def into_fault(self, share: float) -> float:
        """The seconds from the start until this share of the fault has passed."""
        return self.duration * (0.25 + 0.4 * share)

    def safe_rate(self, limit: float) -> int:
        """Loads a second for one node, such that the fleet stays under `limit` even in a burst."""
        return max(int(limit / self.nodes / 2.5), 1)


@dataclass(frozen=True, kw_only=True)
class LivePlan:
    """A drill on a running fleet."""

    seconds: float = _option(None, units.seconds, "how long the nodes go without Redis", 1, 3600)
    before: float = _option("5s", units.seconds, "how long they are watched before that", 0, 600)
    after: float = _option("10s", units.seconds, "and after it", 2, 600)
    share: float = _option("100%", _share, "how many of the willing nodes to pick", 0.0001, 1)


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """A figure whose threshold is None is not judged. No threshold forgives a broken promise."""

    max_errors: float = _option("0%", _share, "reads that may fail")
    max_origin_load: float | None = _option(None, checks.rate, "loads in any second (the capacity)")
    max_recovery: float = _option("10s", units.seconds, "time to recover", 0, 3600)
    max_p99: float | None = _option(None, units.seconds, "p99 latency of each phase", 1e-6)
    max_stale: float | None = _option(None, _share, "answers that may be stale")
    max_stale_age: float | None = _option(None, units.seconds, "how far behind they may be")


def options_of(kind: Any) -> dict[str, Option]:
    return {each.name: each.metadata["option"] for each in fields(kind)}


def flag(name: str) -> str:
    return "--for" if name == "seconds" else "--" + name.replace("_", "-")


def read(kind: Any, options: object) -> dict[str, Any]:
    """The options of this class that were given, as numbers."""
    values = {}
    for name, option in options_of(kind).items():
        if (given := getattr(options, name)) is not None:
            values[name] = option.parse(given, flag(name))
            if not option.least <= values[name] <= option.most:
                wanted = f"from {option.least:,.12g} to {option.most:,.12g}"
                unit = {"TIME": " seconds", "SIZE": " bytes"}.get(metavar(option), "")
                raise units.refusal(flag(name), wanted + unit, given)
    return values


def metavar(option: Option) -> str:
    names: dict[object, str] = {_share: "SHARE", units.seconds: "TIME", units.size: "SIZE"}
    return names.get(option.parse, "N")
