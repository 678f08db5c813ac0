"""All that bears on a key: Redis's entry, the nodes' copies, variants and invalidations."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from tiered._base.text import counted, some
from tiered._core import context
from tiered._core.targets import covering, first_among
from tiered._fleet.messages import Copy
from tiered._tools.operator import entries, invalidations, key_names, overview, values, words
from tiered._tools.operator.entries import SERVED, Examiner, Finding
from tiered._tools.operator.holders import MOST_VARIANTS, Holders

MOST_INVALIDATIONS = 20

Document = dict[str, Any]


def explain(
    examiner: Examiner, texts: Sequence[str], *, with_values: bool, as_json: bool = False
) -> Document:
    """For the first of an argument's readings that anything holds."""
    operator, namespace = examiner.operator, examiner.namespace
    inquiries = []
    for text in texts:
        holders = Holders(examiner, [[text]], with_values and not values.is_session(text))
        inquiries.append((text, holders, findings := holders.entries(text)))
        if held := holders.copies(text) or any(each.state != "missing" for each in findings):
            break
    text, holders, findings = inquiries[-1 if held else 0]
    own, *variants = (_entry(holders, each, with_values, as_json) for each in findings)
    now, reports = operator.now(), operator.reports()
    keys = {each["key"] for each in (own, *variants)}
    document = {
        "namespace": namespace,
        **own,
        "variants": variants[:MOST_VARIANTS],
        "all_variants": holders.complete and len(variants) <= MOST_VARIANTS,
        "agree": all(each["agree"] for each in (own, *variants)),
        "alike": [] if held else list(map(key_names.shown, holders.alike(text))),
        "findings": [
            f for f in overview.audit_findings(reports, namespace, now) if f["key"] in keys
        ],
        "lost": [node.name for node in operator.lost(namespace)],
        **_history(holders, findings),
    }
    return {**document, "verdict": list(_verdict(document))}


def _entry(holders: Holders, finding: Finding, with_values: bool, as_json: bool) -> Document:
    redis = finding.details() | (finding.value(as_json) if with_values else {})
    copies = []
    for node in holders.nodes:
        answer = holders.answers.get(node.id)
        held = (each for each in answer.copies if each.text == finding.text) if answer else ()
        if copy := next(iter(held), None):
            told = _copy(copy, finding, as_json)
        elif answer:
            told = {"state": "rejected" if answer.rejects else "none"}
        else:
            told = {"state": "silent"}
        bypassed = holders.examiner.namespace in node.bypassed
        copies.append({"node": node.name, "id": node.id, "bypassed": bypassed, **told})
    served = [copy for copy in copies if copy["state"] in SERVED]
    prints = {copy["fingerprint"] for copy in served} - {None}
    return {
        "key": redis["key"],
        "contexts": holders.examiner.contexts(finding),
        "redis": redis,
        "copies": copies,
        "agree": len(prints) <= 1 and all(copy["same"] is not False for copy in served),
    }


def _history(holders: Holders, findings: list[Finding]) -> Document:
    """The last events that concern the key, and the starts of a new log among them."""
    operator, namespace = holders.examiner.operator, holders.examiner.namespace
    tags = {tag for each in findings if each.record for tag in each.record.tags}
    tags.update(t for each in holders.answers.values() for copy in each.copies for t in copy.tags)
    wanted = covering(namespace, context.plain(findings[0].text), tags)
    exact, wide = set(wanted), [target for target in wanted if not target[2]]
    page, names = operator.page(), invalidations.Names(operator)
    found = (
        names.describe(each, page.time if page else 0)
        for each in invalidations.past(operator, page.head.position if page else 0)
        if not each.target or each.target in exact or first_among({each.target: True}, wide)
    )
    history = list(islice(found, MOST_INVALIDATIONS))
    return {
        "history": history,
        "invalidations": [each for each in history if each["kind"] != "restart"],
        "reach": "These are the last events only."
        if next(found, None)
        else invalidations.reach(operator),
    }


def _copy(copy: Copy, finding: Finding, as_json: bool) -> Document:
    value = values.describe(copy.payload, as_json=as_json) if copy.payload else {}
    if copy.type:
        value = (
            {"value": copy.shown} if copy.shown else {"withheld": values.LOCAL.format(copy.type)}
        )
    return {
        "state": copy.state,
        "age": copy.age,
        "expires_in": copy.expires_in,
        **entries.tags_and_inputs(copy.tags),
        "fingerprint": copy.fingerprint,
        "same": copy.same if finding.state in SERVED else None,
        **value,
    }


def _verdict(document: Document) -> Iterator[str]:
    def nodes(copies: list[Document]) -> str:
        return some([copy["node"] for copy in copies])

    copies = document["copies"]
    if bypassed := [copy for copy in copies if copy["bypassed"]]:
        yield f"The namespace is bypassed on {nodes(bypassed)}: reads there go to the loader."
    for each in document["findings"][:1]:
        when = "" if each["age"] is None else f" {words.span(each['age'])} ago"
        yield f"The audit on {each['node']} found it stale{when}: a write lacked its invalidation."
    ages, counts, compared = [], False, True
    for entry in (document, *document["variants"]):
        redis, key = entry["redis"], key_names.written(entry["key"])
        served = [copy for copy in entry["copies"] if copy["state"] in SERVED]
        holders = [each for each in (redis, *served) if each["state"] in SERVED]
        ages += [each["age"] for each in holders if not each.get("counter")]
        if redis["state"] in SERVED and redis["counter"]:
            counts = True
            yield f"{key} is a counter: it is read from Redis, and its increments are not logged."
        proof = "same" if redis["state"] in SERVED else "fingerprint"
        if len(holders) > 1 and (unsure := [copy for copy in served if copy[proof] is None]):
            compared = False
            yield f"The copy of {key} on {nodes(unsure)} could not be compared."
        if differing := [copy for copy in served if copy["same"] is False]:
            yield f"The copy of {key} on {nodes(differing)} differs from Redis's entry."
        elif not entry["agree"]:
            yield f"The copies of {key} on {nodes(served)} differ from each other."
        elif served and redis["state"] not in SERVED:
            yield f"Redis does not serve {key}, but the local tier of {nodes(served)} does."
    if rejecting := [copy for copy in copies if copy["state"] == "rejected"]:
        yield (
            f"The Bloom filter of {nodes(rejecting)} turns the key away. "
            "If it exists, it was inserted without an invalidation."
        )
    elif not (ages or counts):
        yield "No tier that answered serves it: the next read goes to the loader."
    if ages:
        if document["agree"] and compared and len(ages) > 1:
            yield "All that is served agrees."
        yield (
            f"The oldest value served was loaded {words.span(max(ages))} ago. If the origin has "
            "changed since, its invalidation was forgotten or is still pending."
        )
    if unheard := [copy for copy in copies if copy["state"] == "silent"]:
        yield f"Nothing is known of {counted(len(unheard), 'node')}: {nodes(unheard)}."
    if lost := document["lost"]:
        yield f"A lost node that is only cut off may still serve an old copy: {some(lost)}."
