"""Notes on a prefix, a database or a namespace that is not what the operator may think."""

from collections.abc import Iterator, Sequence

from tiered._base.errors import TieredError
from tiered._base.text import some
from tiered._config.spelling import nearest
from tiered._fleet.messages import Report
from tiered._tools.operator import browse
from tiered._tools.operator.operator import Operator


def about_fleet(operator: Operator, nodes: Sequence[Report]) -> list[str]:
    if nodes:
        return []
    return [f"no live node has the prefix {operator.settings.prefix!r}{_elsewhere(operator)}"]


def about_namespace(
    operator: Operator, nodes: Sequence[Report], namespace: str | None
) -> list[str]:
    known = sorted({name for node in nodes for name in node.stats if name})
    if not known or namespace is None or namespace in known:
        return about_fleet(operator, nodes)
    match = nearest(namespace, known)
    hint = f"did you mean {match!r}?" if match else f"they have {some(known, 10)}"
    return [f"no live node has opened the namespace {namespace!r}; {hint}"]


def about_entries(operator: Operator, nodes: Sequence[Report], namespace: str) -> Iterator[str]:
    """Why the entries in Redis may not be what the nodes serve."""
    yield from about_namespace(operator, nodes, namespace)
    settings = operator.settings_of(nodes, namespace).values()
    if any(each.get("tiers") == "local" for each in settings):
        yield f'{namespace!r} has tiers = "local": those values never reach Redis'
    if any(namespace in node.bypassed for node in nodes):
        yield f"{namespace!r} is bypassed: nodes do not read it now"


def check_prefix(operator: Operator) -> None:
    """Refuses a write that would reach no one, when this Redis has another fleet."""
    if not operator.run(operator.store.has_log) and (others := _elsewhere(operator)):
        raise TieredError(f"no node has used the prefix {operator.settings.prefix!r}{others}")


def _elsewhere(operator: Operator) -> str:
    link = operator.store.link
    fleets = operator.run(browse.fleets, link)
    if (operator.settings.prefix, link.database) in fleets:
        return ""
    others = [
        f"--prefix {prefix}" + (f" in database {database}" if database != link.database else "")
        for prefix, database in sorted(fleets)
    ]
    return f"; this Redis has nodes under {some(others)}" if others else ""
