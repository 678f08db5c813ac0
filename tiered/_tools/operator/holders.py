"""What holds a key now, in Redis and on the nodes, and similar keys if nothing does."""

import re
from collections.abc import Sequence

from tiered._core.context import SEPARATOR, plain
from tiered._core.targets import input_tag
from tiered._fleet.messages import Question
from tiered._keys.ends import folded
from tiered._tools.operator import search
from tiered._tools.operator.entries import Examiner, Finding

MOST_VARIANTS = 50
_MOST_ALIKE = 5
# How many of the keys that nothing holds are compared with every key in Redis.
_MOST_COMPARED = 5


class Holders:
    """Each of `keys` is a list of the texts that one argument may mean."""

    def __init__(self, examiner: Examiner, keys: Sequence[list[str]], values: bool = False) -> None:
        self.examiner = examiner
        texts = [text for readings in keys for text in readings]
        question = Question(examiner.namespace, texts[0], values, texts[1:])
        self.answers = answers = examiner.operator.ask(question, examiner.nodes)
        # A node that does not list the namespace may have opened it since its report.
        self.nodes = [
            node
            for node in examiner.nodes
            if (answers[node.id].opened if node.id in answers else examiner.namespace in node.stats)
        ]
        self._copies: dict[str, dict[str, str]] = {}
        related = set()
        for node in self.nodes:
            for copy in answers[node.id].copies if node.id in answers else ():
                related.add(copy.text)
                for text in (copy.text, plain(copy.text)) if copy.state != "gone" else ():
                    self._copies.setdefault(text, {})[node.id] = node.name
        self._own = dict(zip(texts, examiner.examine(texts), strict=True))
        stored = {text for text, each in self._own.items() if each.state != "missing"}
        missing = [readings[0] for readings in keys if stored.isdisjoint(readings)]
        self._alike: dict[str, list[str]] = {text: [] for text in missing[:_MOST_COMPARED]}
        # Whether all of the namespace's keys in Redis were looked at, if any had to be.
        self.complete = True
        in_context = any(each.record and each.record.context for each in self._own.values())
        if missing or in_context or not answers or any(each.varies for each in answers.values()):
            scanned, self.complete = search.names(examiner, self._pick)
            related |= scanned
        self._variants: dict[str, list[str]] = {}
        for text in sorted(related - set(map(plain, related))):
            self._variants.setdefault(plain(text), []).append(text)

    def entries(self, text: str) -> list[Finding]:
        """Redis's entry for the key, then for its variants: one more than is shown, at most."""
        variants = self._variants.get(text, [])[: MOST_VARIANTS + 1]
        return [self._own[text], *(self.examiner.examine(variants) if variants else ())]

    def stored(self, text: str) -> list[str]:
        """The entries in Redis that an invalidation of the key would end."""
        # A function's calls also end with the key of their required arguments.
        tag, alike = input_tag(self.examiner.namespace, text), self.alike(text)
        calls = self.examiner.examine(alike) if alike else ()
        found = [*self.entries(text), *(c for c in calls if c.record and tag in c.record.tags)]
        return [each.text for each in found if each.state not in ("missing", "gone", "loading")]

    def copies(self, text: str) -> list[str]:
        """The names of the nodes that hold the key or a variant of it."""
        return list(self._copies.get(text, {}).values())

    def alike(self, text: str) -> list[str]:
        """Other keys in Redis that have all of its words."""
        return self._alike.get(text, [])

    def _pick(self, texts: list[str]) -> list[str]:
        for key, alike in self._alike.items():
            words = _words(key)
            found = search.having(sorted(words), texts) if words else ()
            others = {plain(text) for text in found if words <= _words(text)} - {key}
            alike[:] = sorted(others.union(alike), key=lambda text: (len(text), text))[:_MOST_ALIKE]
        return [text for text in texts if SEPARATOR in text and plain(text) in self._own]


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", folded(text.partition("#")[0])))
