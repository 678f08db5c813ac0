"""The tables that the commands and the console both show. A row maps each title to a cell."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tiered._base.text import counted, some
from tiered._config.layers import as_text
from tiered._tools.operator import key_names, words
from tiered._tools.operator.entries import MEANINGS

Document = dict[str, Any]


class Cell(NamedTuple):
    text: str
    # What a column of figures is sorted by. None in a column of text.
    number: float | None = None
    alarming: bool = False
    # A node's or an entry's state, which comes before the text.
    state: str = ""
    # What follows the text. The console links to it, and shows a key as people write it.
    namespace: str = ""
    key: str = ""


Row = dict[str, Cell]

_HITS = {
    "Local": "local_hits",
    "Redis": "redis_hits",
    "Stale": "stale_served",
    "Bloom": "bloom_rejections",
}
_NODE_STATES = {
    "recovering": "in touch with Redis, and reloading what it may have missed",
    "lost": "killed, or cut off from Redis",
    "left": "closed cleanly",
}
_COPY_STATES = {
    "none": "holds no copy",
    "rejected": "its Bloom filter says that the key does not exist",
    "silent": "did not answer",
    "gone": "never served: invalidated or too old",
    "stale": "served only as a stale value",
}
_COMPARED = {True: "agrees with Redis", False: "DIFFERS from Redis", None: "served from here"}


def trimmed(rows: Iterable[Row]) -> list[Row]:
    """Without the columns that are empty."""
    rows = list(rows)
    used = {t for row in rows for t, c in row.items() if c.text or c.state or c.namespace}
    return [{title: cell for title, cell in row.items() if title in used} for row in rows]


def traffic(figures: Document, totals: bool, *, brief: bool = False) -> Row:
    """Recent rates, or with `totals` the counts since the nodes started."""
    counts, unit = (figures, "") if totals else (figures["recent"], "/s")
    reads = counts["reads"] if counts else 0

    def total(*names: str, bad: bool = False) -> Cell:
        return _count(sum(counts[name] for name in names) if counts else None, bad)

    def share(name: str) -> Cell:
        return Cell(words.share(counts, name), counts[name] / reads if reads else -1)

    return {
        f"Reads{unit}": total("reads"),
        f"Misses{unit}": total("misses", "shared"),
        "Hits": share("hits"),
        f"Errors{unit}": total("load_errors", "overloaded", bad=True),
        **({} if brief else {title: share(name) for title, name in _HITS.items()}),
        f"Loads{unit}": total("loads"),
    }


def namespaces(status: Document, totals: bool) -> list[Row]:
    """The worst first: bypassed, then by errors, by misses and by reads."""

    def badness(item: tuple[str, Document]) -> tuple[float, ...]:
        each = item[1] if totals else item[1]["recent"] or item[1]
        errors, misses = each["load_errors"] + each["overloaded"], each["misses"] + each["shared"]
        return item[1]["bypassed_on"] > 0, errors, misses, each["reads"], item[1]["reads"]

    return [
        {
            "Namespace": Cell("", namespace=name),
            "Note": Cell(words.orders(each), alarming=bool(each["bypassed_on"])),
            **traffic(each, totals),
            "Found stale": _count(each["audit_mismatches"] if each["audits"] else None, True),
        }
        for name, each in sorted(status["namespaces"].items(), key=badness, reverse=True)
    ]


def nodes(status: Document, totals: bool, *, ids: bool = False) -> Iterator[Row]:
    """Those in trouble first, and those that have left last."""
    ranks = {"lost": 0, "ok": 2, "left": 3}
    for node in sorted(
        status["nodes"] + status["gone"], key=lambda n: (ranks.get(n["state"], 1), -n["pending"])
    ):
        state, cause, seen = node["state"], node["cause"] or "", node["age"]
        meaning = cause if state == "left" and cause else _NODE_STATES.get(state, cause)
        current = state not in ("lost", "left", "unknown")
        yield {
            "Node": Cell(node["name"]),
            "Id": Cell(node["id"] if ids else ""),
            "State": Cell("" if state == "unknown" else meaning, state=state),
            "Seen": Cell(f"{words.span(seen)} ago", seen, state == "lost"),
            "Lag": _count(node["lag"] if current else None),
            # What a node owed when it was last seen may never have been sent.
            "Pending": _count(node["pending"] or (0 if current else None), True),
            **traffic(node, totals, brief=True),
        }


def nodes_of(status: Document, namespace: str, totals: bool) -> Iterator[Row]:
    levels = {"Entries": "local_entries", "Bytes": "local_bytes", "Evictions": "evictions"}
    for node in status["nodes"]:
        if each := node["namespaces"].get(namespace):
            figures = {title: _count(each[name]) for title, name in levels.items()}
            yield {"Node": Cell(node["name"]), **traffic(each, totals, brief=True), **figures}


def settings(found: Iterable[Document]) -> dict[str, str]:
    """By setting, its value, with the nodes that have each if there are several."""
    return {
        " ".join(filter(None, (each["namespace"], each["setting"]))): "; ".join(
            as_text(each["setting"], one["value"]).strip('"')
            + (f" on {some(one['nodes'])}" if len(each["values"]) > 1 else "")
            for one in each["values"]
        )
        for each in found
    }


def findings(namespace: str, found: Iterable[Document]) -> Iterator[Row]:
    for each in found:
        key = Cell("", namespace=namespace, key=each["key"])
        yield {"Found stale": key, "By": Cell(each["node"]), **_when(each)}


def events(found: Iterable[Document]) -> Iterator[Row]:
    for each in found:
        kind, namespace, name = each["kind"], each["namespace"] or "", each["name"] or ""
        what = Cell(
            "" if namespace else "tag" if name else "all tags", namespace=namespace, key=name
        )
        if kind == "restart":
            what = Cell(words.RESTART, alarming=True)
        yield {
            "What": what,
            "Event": Cell(words.event(each), alarming=each.get("delay") is not None),
            "By": Cell(each["node"] or ""),
            **_when(each),
        }


def keys(namespace: str, entries: Iterable[Document]) -> Iterator[Row]:
    for each in entries:
        yield {
            "Key": Cell("", namespace=namespace, key=each["key"]),
            "State": Cell("", state=each["state"]),
            "Tags": Cell(some([key_names.written(tag) for tag in each.get("tags", ())])),
            **_lifetime(each),
            "Bytes": _count(each["bytes"]),
        }


def copies(entry: Document, *, held_only: bool) -> Iterator[Row]:
    for copy in entry["copies"]:
        if not (held := "age" in copy) and held_only:
            continue
        text = _COPY_STATES.get(copy["state"]) or _COMPARED[copy["same"]]
        text += ", and is bypassed" if copy["bypassed"] else ""
        own = held and any(copy[part] != entry["redis"].get(part) for part in ("tags", "inputs"))
        made_from = [*copy["tags"], *map(words.an_input, copy["inputs"])] if own else []
        yield {
            "Node": Cell(copy["node"]),
            "Copy": Cell(text, None, copy.get("same") is False, copy["state"] if held else ""),
            "Tags and inputs": Cell(some(made_from, 10)),
            **_lifetime(copy),
            "Hash": Cell(copy.get("fingerprint") or "", 0),
        }


def entry(each: Document) -> Row:
    """An entry in Redis, but for its tags, inputs and value."""
    size = {"Size": Cell(counted(each["bytes"], "byte"))} if "age" in each else {}
    meaning = each["cause"] or MEANINGS[each["state"]]
    meaning += ", and it is being reloaded" if each.get("reloading") else ""
    return {"State": Cell(meaning, state=each["state"]), **_lifetime(each), **size}


def _lifetime(each: Document) -> Row:
    age, expires = ("", "")
    if "age" in each:
        age, expires = words.span(each["age"]), words.expiry(each["expires_in"])
    return {"Age": Cell(age, 0), "Expires": Cell(expires, 0)}


def _when(each: Document) -> Row:
    ago = "" if each["age"] is None else f"{words.span(each['age'])} ago"
    return {"When": Cell(ago, 0), "At": Cell(words.clock(each["time"]), 0)}


def _count(number: float | None, bad: bool = False) -> Cell:
    return Cell(words.number(number), -1 if number is None else number, bad and bool(number))
