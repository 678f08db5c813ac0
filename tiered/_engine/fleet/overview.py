"""The nodes' reports, put together as JSON values."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from tiered._config.urls import redact_url
from tiered._engine.fleet.messages import Profile, Report
from tiered._engine.fleet.operator import Operator, seconds_left
from tiered._engine.stats import Stats

_PASSED_ON = (
    *("id", "name", "host", "pid", "state", "cause", "lag", "pending"),
    *("allow_drills", "drill", "bypassed"),
)


class Overview:
    """Taken again, it also has rates: each node's are those between the last two reports seen."""

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self._pairs: dict[str, tuple[Report | None, Report]] = {}

    def take(self) -> dict[str, Any]:
        operator = self._operator
        nodes = operator.nodes()
        page = operator.page()
        now = page.time if page else 0.0
        profiles, bypasses = operator.profiles(nodes), operator.orders().bypasses
        self._pairs = {node.id: self._pair(node) for node in nodes}
        holders = defaultdict(list)
        for node in nodes:
            for name in node.stats:
                holders[name].append(node)
        left = {name: seconds_left(order, now) for name, order in bypasses.items() if page}
        return {
            "url": redact_url(operator.settings.url),
            "prefix": operator.settings.prefix,
            "nodes": [
                {
                    **{field: getattr(node, field) for field in _PASSED_ON},
                    "age": max(now - node.time, 0.0),
                    "settings_known": node.profile in profiles,
                    **_figures(node.stats.values()),
                    "namespaces": {name: _figures([each]) for name, each in node.stats.items()},
                }
                for node in nodes
            ],
            "namespaces": {
                name: {
                    "nodes": len(holders[name]),
                    **_figures(node.stats[name] for node in holders[name]),
                    **self._rates(name, holders[name]),
                    "bypassed_on": sum(name in node.bypassed for node in holders[name]),
                    "bypass_left": left.get(name, 0.0),
                }
                for name in sorted({*holders, *(name for name in left if left[name])})
            },
            "differences": _differences(nodes, profiles),
        }

    def _pair(self, node: Report) -> tuple[Report | None, Report]:
        earlier, last = self._pairs.get(node.id, (None, node))
        return (last if last.time < node.time else earlier), node

    def _rates(self, name: str, nodes: list[Report]) -> dict[str, float | None]:
        steps = [
            (_figures([old.stats.get(name, {})]), _figures([new.stats[name]]), new.time - old.time)
            for old, new in (self._pairs[node.id] for node in nodes)
            if old and old.time < new.time
        ]
        return {
            f"{count}_per_second": (
                sum((new[count] - old[count]) / seconds for old, new, seconds in steps)
                if steps
                else None
            )
            for count in ("reads", "loads")
        }


def _figures(parts: Iterable[Mapping[str, float]]) -> dict[str, Any]:
    sums: Counter[str] = Counter()
    for part in parts:
        sums.update(part)
    fields = {name: sums[name] for name in Stats.__slots__}
    stats = Stats(**fields)
    return {"reads": stats.reads, "hits": stats.hits, "hit_ratio": stats.hit_ratio, **fields}


def _differences(nodes: list[Report], profiles: Mapping[str, Profile]) -> list[dict[str, Any]]:
    """A cache setting has no namespace. A node is not compared on what it has not opened."""
    names = defaultdict(list)
    for node in nodes:
        if node.profile in profiles:
            names[node.profile].append(node.name)
    seen: dict[tuple[str, str], dict[bytes, list[str]]] = defaultdict(lambda: defaultdict(list))
    for digest, alike in names.items():
        profile = profiles[digest]
        for namespace, settings in {"": profile.cache, **profile.namespaces}.items():
            for setting, value in settings.items():
                seen[namespace, setting][msgspec.json.encode(value)] += alike
    return [
        {
            "namespace": namespace or None,
            "setting": setting,
            "values": [
                {"value": msgspec.json.decode(value), "nodes": alike}
                for value, alike in sorted(values.items(), key=lambda each: -len(each[1]))
            ],
        }
        for (namespace, setting), values in sorted(seen.items())
        if len(values) > 1
    ]
