"""What each page shows. Each takes the query, and returns the values for its template."""

import math
from collections.abc import Mapping
from itertools import islice
from typing import Any

from tiered._base.errors import ConfigError, TieredError
from tiered._config import checks, units
from tiered._tools.console import charts
from tiered._tools.console.watch import Watch
from tiered._tools.operator import (
    actions,
    filters,
    hints,
    invalidations,
    key_names,
    overview,
    search,
    why,
)
from tiered._tools.operator.entries import Examiner, Finding
from tiered._tools.operator.operator import Operator

ROWS = 100
KEYS_A_PAGE = 50
STATES = ("live", "absent", "expired", "loading", "gone", "unreadable")

Query = Mapping[str, str]
Values = dict[str, Any]


class Pages:
    def __init__(self, operator: Operator, watch: Watch) -> None:
        self._operator = operator
        self._watch = watch
        self._names = invalidations.Names(operator)

    def fleet(self, query: Query) -> Values:
        return {"notes": self._watch.overview.notes(), "reads": self._chart(charts.READS, None)}

    def namespace(self, query: Query) -> Values:
        name, seen = _namespace(query), self._watch.overview
        values: Values = {
            "figures": self._watch.status["namespaces"].get(name),
            "reads": self._chart(charts.READS, name),
            "loads": self._chart(charts.LOADS, name),
            "stale": self._chart(charts.STALE, name),
            "settings": overview.settings(seen.live, seen.profiles, name),
            "bloom": None,
        }
        try:
            operator = self._reachable()
            nodes = seen.live if values["figures"] else operator.nodes(name)
            values["bloom"] = filters.state(operator, name, nodes)
            values["notes"] = hints.about_namespace(operator, nodes, name)
        except TieredError as error:
            values["failure"] = str(error)
        return values

    def keys(self, query: Query) -> Values:
        """With `counted`, it only goes on counting from there."""
        name, state = _namespace(query), query.get("state", "")
        if state and state not in STATES:
            raise ConfigError(f"an entry's state is one of {', '.join(STATES)}")
        tags = set(key_names.tags([query["tag"]])) if query.get("tag") else None
        place = search.ScanPosition.read(query["from"]) if "from" in query else search.START

        def wanted(each: Finding) -> bool:
            tagged = tags is None or bool(each.record and tags.intersection(each.record.tags))
            return tagged and state in ("", each.state)

        examiner = Examiner(self._reachable(), name, self._watch.overview.live)
        size = math.inf if "counted" in query else KEYS_A_PAGE
        found, following = search.page(examiner, place, size, query.get("search", ""), wanted)
        terms = key_names.terms(query.get("search", ""))
        found.sort(key=lambda each: key_names.terms(each.text) != terms)  # Exact but for case.
        return {
            "found": [each.details() for each in found[:ROWS]],
            "total": _number(query, "counted") + len(found),
            "following": following,
            "notes": list(hints.about_entries(self._operator, examiner.nodes, name)),
        }

    def key(self, query: Query) -> Values:
        name = _namespace(query)
        nodes = (operator := self._reachable()).nodes(name)
        examiner = Examiner(operator, name, nodes)
        [texts] = search.readings(examiner, [query.get("key", "")], False)
        found = why.explain(examiner, texts, with_values="value" in query)
        return {"found": found, "notes": hints.about_namespace(operator, nodes, name)}

    def log(self, query: Query) -> Values:
        """An older page begins at the event `before`, less the `skip` rows that were shown."""
        if not (page := (operator := self._reachable()).page()):
            return {"events": [], "older": None, "reach": "This prefix has no log."}
        sought = invalidations.Search(*(query.get(f, "") for f in invalidations.Search._fields))
        past = invalidations.past(operator, _number(query, "before") or page.head.position)
        skip = _number(query, "skip")
        found = list(islice(filter(sought.matcher(self._names), past), skip + ROWS + 1))
        older = None
        if len(found) > skip + ROWS:
            before = found.pop().position
            older = {"before": before, "skip": sum(each.position == before for each in found)}
        events = [self._names.describe(each, page.time) for each in found[skip:]]
        notes = hints.about_namespace(operator, self._watch.overview.live, sought.namespace or None)
        return {
            "events": events,
            "older": older,
            "reach": invalidations.reach(operator),
            "notes": notes,
        }

    def action(self, query: Query) -> actions.Action:
        operator, kind = self._reachable(), query.get("action")
        hints.check_prefix(operator)
        if kind == "forget-lost":
            return actions.forget_lost(operator)
        if kind == "invalidate-tag":
            return actions.invalidate_tags(operator, [_given(query, "tag")])
        name = _namespace(query)
        if kind == "invalidate":
            return actions.invalidate_keys(operator, name, [_given(query, "key")])
        if kind in ("clear", "purge-absents"):
            return actions.clear(operator, name, absent_only=kind != "clear")
        if kind == "rebuild":
            return actions.rebuild(operator, name)
        if kind not in ("bypass", "audit", "lift-bypass", "lift-audit"):
            raise ConfigError("the console has no such action")
        seconds = 0 if "lift" in kind else actions.length(query.get("for", ""), "the length", kind)
        if "bypass" in kind:
            return actions.bypass(operator, name, seconds)
        share = seconds and units.share(query.get("share", ""), "the share", whole=True)
        return actions.audit(operator, name, seconds, share)

    def _chart(self, layers: charts.Layers, namespace: str | None) -> charts.Chart:
        seen = self._watch.overview
        return charts.draw(seen.traffic.history(namespace), layers, seen.now())

    def _reachable(self) -> Operator:
        if failure := self._watch.overview.failure:
            raise TieredError(failure)
        return self._operator


def _namespace(query: Query) -> str:
    return checks.label(query.get("namespace", ""), "the namespace")


def _number(query: Query, name: str) -> int:
    text = query.get(name) or "0"
    if not (text.isdecimal() and len(text) < 19):
        raise ConfigError(f"{name} must be a whole number")
    return int(text)


def _given(query: Query, name: str) -> str:
    if not query.get(name):
        raise ConfigError(f"say which {name} to invalidate")
    return query[name]
