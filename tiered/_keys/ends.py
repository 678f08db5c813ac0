"""The ends of the long keys that this process has used lately, for an operator's search.

Redis has only the beginning of a long key, and a hash.
"""

import heapq
import unicodedata
from collections import OrderedDict
from urllib.parse import unquote

from tiered._keys.spelling import WHOLE, quick

_MOST_KEPT = 10_000
_MOST_FOUND = 1000
_ENDS: OrderedDict[str, bytes] = OrderedDict()


def remembering(data: bytes, seed: int) -> str:
    """The `quick` digest, which also keeps the end of what it hashes."""
    _ENDS[digest := quick(data, seed)] = data[-WHOLE:]
    if len(_ENDS) > _MOST_KEPT:
        _ENDS.popitem(last=False)
    return digest


def folded(text: str) -> str:
    """Without escapes, and without regard to letter case or width."""
    return unicodedata.normalize("NFKC", unquote(text)).casefold()


def search(words: list[str]) -> dict[str, str]:
    """By digest, the folded words that its end has. The ends with the most words come first."""
    ends = ((digest, folded(end.decode(errors="ignore"))) for digest, end in list(_ENDS.items()))
    found = ((digest, [word for word in words if word in end]) for digest, end in ends)
    best = heapq.nlargest(_MOST_FOUND, found, lambda each: len(each[1]))
    return {digest: " ".join(has) for digest, has in best if has}
