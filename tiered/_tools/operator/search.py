"""Finding a namespace's entries in Redis, all at once or a page at a time."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

from tiered._base.errors import ConfigError
from tiered._fleet.messages import Question
from tiered._keys.ends import folded
from tiered._store.redis import scanning
from tiered._tools.operator import key_names
from tiered._tools.operator.entries import Examiner, Finding

# How long one call scans, however little it finds.
_SECONDS = 1.0
_SECRET = "secret(#"


class ScanPosition(NamedTuple):
    """A step of SCAN on one primary, and the last text of that step that has been seen."""

    primary: int = 0
    cursor: int = 0
    after: str = ""

    def __str__(self) -> str:
        return f"{self.primary}-{self.cursor}-{self.after.encode(errors='surrogateescape').hex()}"

    @classmethod
    def read(cls, text: str) -> "ScanPosition":
        match = re.fullmatch(r"(\d{1,5})-(\d{1,20})-((?:[0-9a-f]{2})*)", text)
        if not match or int(match[2]) >= 2**64:
            raise ConfigError("that is no place in a list of keys: start from its first page")
        after = bytes.fromhex(match[3]).decode(errors="surrogateescape")
        return cls(int(match[1]), int(match[2]), after)


START = ScanPosition()


def walk(examiner: Examiner) -> Iterator[Finding]:
    """Each entry once, in no order."""
    seen: set[str] = set()
    for _, texts, _ in _steps(examiner, START):
        if new := [text for text in texts if text not in seen]:
            seen.update(new)
            yield from (each for each in examiner.examine(new) if each.state != "missing")


def page(
    examiner: Examiner,
    place: ScanPosition,
    size: float,
    query: str,
    wanted: Callable[[Finding], bool],
) -> tuple[list[Finding], ScanPosition | None]:
    """About `size` entries whose keys have the query's words, and where to go on, if anywhere.

    The keys that the query spells exactly come first, with no need to scan for them.
    """

    def examined(texts: Sequence[str]) -> list[Finding]:
        findings = examiner.examine(texts) if texts else ()
        return [each for each in findings if each.state != "missing" and wanted(each)]

    exact, terms = key_names.guesses(query), key_names.terms(query)
    if examiner.has_secrets:
        exact = []
    found, deadline = examined(exact if place == START else ()), time.monotonic() + _SECONDS
    ends = cache(partial(_in_ends, examiner, terms))
    for step, texts, following in _steps(examiner, place):
        matching = set(having(terms, texts))
        for text in [text for text in texts if "#" in text] if terms else ():
            hidden = [ends().get(digest[:32], "") for digest in text.split("#")[1:]]
            if any(hidden) and having(terms, [" ".join((text, *hidden))]):
                matching.add(text)
        for finding in examined(sorted(matching.difference(exact))):
            if len(found) >= size:
                return found, step
            found.append(finding)
            step = step._replace(after=finding.text)
        if time.monotonic() > deadline:
            return found, following
    return found, None


def names(examiner: Examiner, pick: Callable[[list[str]], list[str]]) -> tuple[set[str], bool]:
    """The texts that `pick` chose in the time allowed, and whether it has seen them all."""
    found: set[str] = set()
    deadline = time.monotonic() + 2 * _SECONDS
    for _, texts, following in _steps(examiner, START):
        found.update(pick(texts))
        if following and time.monotonic() > deadline:
            return found, False
    return found, True


def readings(examiner: Examiner, arguments: Sequence[str], string: bool) -> list[list[str]]:
    """The texts that each typed key may name.

    A secret argument is in Redis only as a digest, and must not get there from the keyboard. So
    where keys may have one, a typed key is used only if it has a digest or is in Redis already.
    """
    typed = [key_names.readings(each, string=string) for each in arguments]
    unchecked = [
        texts for each, texts in zip(arguments, typed, strict=True) if not key_names.has_hash(each)
    ]
    if not unchecked or examiner.has_secrets is False:
        return typed
    wanted = {text for texts in unchecked for text in texts}
    found, _ = names(examiner, lambda texts: [t for t in texts if t in wanted or _SECRET in t])
    for texts in unchecked if examiner.has_secrets or found - wanted else ():
        texts[:] = [text for text in texts if text in found]
        if not texts:
            raise ConfigError(
                f"the keys of {examiner.namespace} may have a secret argument, which Redis must "
                "see only as a digest, so that key was not sent. Give a key as `tiered keys` "
                "prints it, call the function's own `invalidate`, or clear the namespace"
            )
    return typed


def having(terms: Sequence[str], texts: list[str]) -> list[str]:
    for term in terms:
        if term not in folded("\n".join(texts)):  # Most steps of a search end here.
            return []
        texts = [text for text in texts if term in folded(text)]
    return texts


def _in_ends(examiner: Examiner, terms: list[str]) -> dict[str, str]:
    """By a long key's hash, the terms that the nodes found in the part that Redis lacks."""
    nodes = [node for node in examiner.nodes if examiner.namespace in node.stats]
    if examiner.has_secrets is not False:  # The terms pass through Redis.
        return {}
    answers = examiner.operator.ask(Question(examiner.namespace, words=terms), nodes)
    return {digest: words for each in answers.values() for digest, words in each.words.items()}


def _steps(
    examiner: Examiner, place: ScanPosition
) -> Iterator[tuple[ScanPosition, list[str], ScanPosition | None]]:
    """Each step's place, its texts, and the next step's place."""
    operator, prefix = examiner.operator, examiner.prefix
    link = operator.store.link
    primaries = operator.run(scanning.primaries, link)
    step = place if place.primary < len(primaries) else None
    while step:
        primary = primaries[step.primary]
        cursor, found = operator.run(scanning.scan, link, primary, prefix, step.cursor)
        texts = (name[len(prefix) :].decode(errors="surrogateescape") for name in found)
        at = step.primary + (not cursor)
        following = ScanPosition(at, cursor) if at < len(primaries) else None
        yield step, [text for text in texts if text > step.after], following
        step = following
