"""The nodes' reports, put together as JSON values."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import msgspec

from tiered._base.errors import TieredError
from tiered._base.text import some
from tiered._config.urls import redact_url
from tiered._core.stats import Stats
from tiered._fleet.messages import LEFT, NOT_STORED, UNLISTED, Orders, Profile, Report
from tiered._fleet.profiles import HAS_SECRETS, STORED_VERSION
from tiered._tools.operator import hints, key_names, words
from tiered._tools.operator.operator import Operator, is_live, seconds_left
from tiered._tools.operator.traffic import Rates, Traffic

_PASSED_ON = (
    *("id", "name", "host", "pid", "state", "cause", "lag", "pending"),
    *("allow_drills", "drill", "bypassed", "unlisted"),
)
_LEVELS = ("local_entries", "local_bytes")


class Overview:
    """The fleet as of the last `update`. From the second on, it also has recent rates."""

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self.traffic = Traffic()
        self.reports: list[Report] = []
        self.live: list[Report] = []
        self.profiles: dict[str, Profile] = {}
        self._orders, self._hints = Orders(), list[str]()
        # Why the last update failed, if it did. All else is then as of the one before.
        self.failure: str | None = None
        self._offset = time.time() - time.monotonic()

    def now(self) -> float:
        """On Redis's clock."""
        return time.monotonic() + self._offset

    def update(self) -> None:
        operator = self._operator
        try:
            self._offset = (now := operator.now()) - time.monotonic()
            # The reports that were seen before outlast a Redis that loses its data.
            known = {node.id: node for node in self.reports if now < node.time + node.kept}
            known |= {node.id: node for node in operator.reports()}
            reports = sorted(known.values(), key=lambda node: (node.name, node.id))
            live = [node for node in reports if is_live(node, now)]
            self.profiles, self._orders = operator.profiles(live), operator.orders()
            self._hints = hints.about_fleet(operator, live)
            self.reports, self.live, self.failure = reports, live, None
        except TieredError as error:
            self.failure = str(error)
        self.traffic.add([] if self.failure else self.live, self.now())

    def status(self) -> dict[str, Any]:
        """`nodes` are the live ones, and `gone` those that are lost or have left.

        Totals count from each node's start, and include the nodes that are gone.
        """
        now, live = self.now(), {node.id for node in self.live}
        bypasses = {name: seconds_left(each, now) for name, each in self._orders.bypasses.items()}
        holders: dict[str, list[Report]] = {name: [] for name in bypasses if bypasses[name]}
        for node in self.reports:
            for name in node.stats.keys() - {UNLISTED}:
                holders.setdefault(name, []).append(node)

        def namespace(name: str, reports: list[Report]) -> dict[str, Any]:
            nodes = [node for node in reports if node.id in live]
            rates = self.traffic.recent(nodes, name)
            figures = _figures((node.stats[name] for node in reports), rates)
            shares = [node.auditing[name] for node in nodes if name in node.auditing]
            found = audit_findings(reports, name, now)
            return {
                "nodes": len(nodes),
                **figures,
                **{each: sum(node.stats[name].get(each, 0) for node in nodes) for each in _LEVELS},
                "reads_per_second": rates and rates["reads"],
                "loads_per_second": rates and rates["loads"],
                "per_second": rates,
                "bypassed_on": sum(name in node.bypassed for node in nodes),
                "bypass_left": bypasses.get(name, 0.0),
                "audited_on": len(shares),
                "audit_share": max(shares, default=0.0),
                "audit_left": seconds_left(self._orders.audits.get(name), now),
                "findings": found,
                "stale_keys": list(dict.fromkeys(each["key"] for each in found)),
            }

        everything = (stats for node in self.reports for stats in node.stats.values())
        return {
            "url": redact_url(self._operator.settings.url),
            "prefix": self._operator.settings.prefix,
            "total": _figures(everything, self.traffic.recent(self.live, None)),
            "nodes": [self._node(node, "unknown" if self.failure else "") for node in self.live],
            "gone": [
                self._node(node, LEFT if node.state == LEFT else "lost")
                for node in self.reports
                if node.id not in live
            ],
            "namespaces": {name: namespace(name, holders[name]) for name in sorted(holders)},
            "differences": settings(self.live, self.profiles),
        }

    def notes(self) -> list[str]:
        notes = list(self._hints)
        if unknown := [node.name for node in self.live if node.profile not in self.profiles]:
            notes.append(f"Redis does not hold the settings of {some(unknown)} now")
        if unlisted := max((node.unlisted for node in self.live), default=0):
            notes.append(
                f"a node lists its most read namespaces: up to {unlisted:,} more are left out"
            )
        return notes

    def _node(self, node: Report, state: str) -> dict[str, Any]:
        return {
            **{field: getattr(node, field) for field in _PASSED_ON},
            "state": state or node.state,
            "age": max(self.now() - node.time, 0.0),
            "settings_known": node.profile in self.profiles,
            **_figures(node.stats.values(), self.traffic.recent([node], None)),
            "namespaces": {
                name: _figures([stats], self.traffic.recent([node], name))
                for name, stats in node.stats.items()
                if name
            },
        }


def audit_findings(nodes: Iterable[Report], namespace: str, now: float) -> list[dict[str, Any]]:
    """The last few that each node remembers, newest first. Up to 0.2.0 they had no time."""
    found = [
        {"key": key_names.shown(text), "node": node.name, **words.dated(when, now)}
        for node in nodes
        if (texts := node.stale_keys.get(namespace))
        for text, when in zip_longest(texts, node.stale_times.get(namespace, ()))
    ]
    return sorted(found, key=lambda each: (each["age"] is None, each["age"]))


def settings(
    nodes: Sequence[Report], profiles: Mapping[str, Profile], namespace: str | None = None
) -> list[dict[str, Any]]:
    """Each value of a setting with its nodes: for all of a namespace's, or else those that differ.

    A cache setting has no namespace. A node is not compared on what it has not opened.
    """
    # By profile, namespace, and the namespace that stands for it there.
    names: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for node in (node for node in nodes if node.profile in profiles):
        for name in node.stats.keys() & {namespace} if namespace else {"", *node.stats}:
            names[node.profile, name, node.alike.get(name, name)].append(node.name)
    seen: dict[tuple[str, str], dict[bytes, list[str]]] = defaultdict(lambda: defaultdict(list))
    for (digest, name, like), alike in names.items():
        given = profiles[digest].namespaces.get(like, {}) if like else profiles[digest].cache
        for setting in given.keys() - {HAS_SECRETS, STORED_VERSION}:
            seen[name, setting][msgspec.json.encode(given[setting])] += alike
    return [
        {
            "namespace": name or None,
            "setting": setting,
            "values": [
                {"value": msgspec.json.decode(value), "nodes": alike}
                for value, alike in sorted(values.items(), key=lambda each: -len(each[1]))
            ],
        }
        for (name, setting), values in sorted(seen.items())
        if namespace or len(values) > 1
    ]


def _figures(parts: Iterable[Mapping[str, float]], rates: Rates | None) -> dict[str, Any]:
    """The totals, and under `recent` the rates a second, if those are known."""
    sums: dict[str, Any] = dict.fromkeys(Stats.__slots__, 0)
    for part in parts:
        for name, count in part.items():
            sums[name] = sums.get(name, 0) + count
    fields = {name: sums.pop(name) for name in Stats.__slots__}
    stats = Stats(**fields)
    reasons = (item for item in sorted(sums.items()) if item[0].startswith(NOT_STORED))
    return {
        "reads": stats.reads,
        "hits": stats.hits,
        "hit_ratio": stats.hit_ratio,
        **fields,
        "not_stored": {name.removeprefix(NOT_STORED): count for name, count in reasons},
        "recent": rates,
    }
