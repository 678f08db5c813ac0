"""Redis's glob patterns, matched against the texts of keys."""

import fnmatch
import re
from urllib.parse import unquote

from tiered._keys.spelling import find_unsafe
from tiered._keys.text import ExactKey

_PART = re.compile(r"\\(.)|(\*+|\?)|\[(\^?)((?:\\.|[^]\\])+)\]|(.)", re.DOTALL)
# Less than what a shortened text keeps of its beginning.
_SURELY_KEPT = 40
_has_structure = re.compile("[(<#]").search


def literal(text: str) -> str:
    """A pattern that matches only this text."""
    return re.sub(r"[][*?\\]", r"\\\g<0>", text)


def keys_of(texts: list[str]) -> list[str]:
    """Strings that every call takes for the keys with these texts."""
    joined = "".join(texts)
    if not (_differs_from_its_key(joined) or "(" in joined):
        return texts
    return [ExactKey(text) if _has_structure(text) else _spelled(text) for text in texts]


def _differs_from_its_key(text: str) -> bool:
    return "%" in text or "#" in text or "<" in text


def _spelled(text: str) -> str:
    return unquote(text, errors="surrogatepass") if "%" in text else text


def _beginning(shortened: str) -> str:
    return unquote(re.sub("%.?$", "", shortened.partition("#")[0]), errors="ignore")


class Pattern:
    """`*`, `?`, `[a-c]`, `[^a]`, and a backslash before a character that stands for itself."""

    def __init__(self, pattern: str) -> None:
        if not isinstance(pattern, str):
            raise TypeError(f"a pattern is a str, not a {type(pattern).__qualname__}")
        # fnmatch has no backslash, but its matching takes linear time.
        parts, self._start, is_start = [], "", True
        for escaped, wildcard, negation, members, other in _PART.findall(pattern):
            is_start &= not (wildcard or members)
            self._start += (escaped or other) * is_start
            if members:
                members = re.sub(r"\\(.)", r"\1", members)
                # To fnmatch, ] is a member only in first place, and ! in any other.
                members = "]" * ("]" in members) + members.replace("]", "")
                members = members.lstrip("!") + "!" * members.startswith("!")
                parts.append(
                    "!" if members == "!" and not negation else f"[{'!' * len(negation)}{members}]"
                )
            else:
                parts.append(wildcard[:1] or re.sub(r"[*?[]", r"[\g<0>]", escaped or other))
        self._match = re.compile(fnmatch.translate("".join(parts))).match
        self._is_open = parts[-1:] == ["*"]
        unsafe = find_unsafe(self._start)
        # What the text of every matching key starts with.
        self.prefix = self._start[: unsafe.start() if unsafe else None].encode()[:_SURELY_KEPT]

    def among(self, texts: list[str]) -> list[str]:
        """Those that match. Of a key that was too long to keep whole, the beginning decides."""
        if _differs_from_its_key("".join(texts)):
            return list(filter(self._matches, texts))
        return list(filter(self._match, texts))

    def _matches(self, text: str) -> bool:
        if "#" in text:
            return self.matches_all_after(_beginning(text))
        return bool(self._match(_spelled(text) if text != "<>" else ""))

    def matches_all_after(self, beginning: str) -> bool:
        return self._is_open and bool(self._match(beginning))

    def may_match(self, shortened: str) -> bool:
        """Whether a long key could match by the part of it that is not known."""
        known = _beginning(shortened)
        return known.startswith(self._start) or self._start.startswith(known)
