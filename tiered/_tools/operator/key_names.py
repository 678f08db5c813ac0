"""Keys and tags as an operator types them. What `shown` prints, `readings` reads back."""

import ast
import contextlib
import re
import warnings
from collections.abc import Iterable
from urllib.parse import quote, unquote

from tiered._base.errors import ConfigError
from tiered._core.context import SEPARATOR, plain
from tiered._keys.ends import folded
from tiered._keys.spelling import LONGEST, escaped, find_unsafe
from tiered._keys.text import key_text, unsealed

# The hash of a long text, whose readable beginning may end in half an escape.
_HASH = r"(?:%[0-9A-F]?)?#[0-9a-f]{32}"
_ATOM = r"<(?:|None|True|False|[^<]+\.[^<]+?)>"
_ESCAPES = r"(?:%[0-9A-F]{2})+"
# One character's escapes: those in front of a hash may be cut short, and the rest must still read.
_ESCAPED_CHARACTER = r"%[0-7][0-9A-F]|%[C-F][0-9A-F](?:%[89AB][0-9A-F])*"
# What begins each context of a variant. One that was learned from a nested read has a label.
_CONTEXT = re.compile(f"{SEPARATOR}(?:%=([0-9a-f]{{16}}))?")
_NO_CONTEXT = "%-"


def shown(text: str) -> str:
    """The key's text, with more escapes for what cannot be seen or would read as Python."""
    if text.startswith("("):
        text = re.sub(r"""["']|(?<=[(,]) """, lambda found: quote(found[0]), text)
    text = re.sub(r"\A | \Z", "%20", text)
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() else quote(char, errors="surrogateescape") for char in text
    )


def written(text: str) -> str:
    """The key as a person would write it: `('acme', 7) for EUR`, and not `(acme,7)%@EUR`."""
    parts = (plain(text), *(part for _, part in contexts(text)))
    return " for ".join(_written(part) for part in parts if part)


def terms(text: str) -> list[str]:
    """What a search looks for: the text's words, without regard to case, width or brackets."""
    return re.findall(r"""[^\s(),'"]+""", folded(text))


def contexts(text: str) -> list[tuple[str | None, str | None]]:
    """A variant's labels and texts. The text is None where the caller had no such context."""
    _, *parts = _CONTEXT.split(text)
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return [(label, None if label and each == _NO_CONTEXT else each) for label, each in pairs]


def readings(argument: str, *, string: bool = False) -> list[str]:
    """The texts that an argument may name, likeliest first.

    `a%2Cb` is what `keys` prints for the string "a,b", and it is also a string itself.
    """
    as_string = key_text(argument)
    if string:
        return [as_string]
    text = re.sub(_ESCAPED_CHARACTER, _respelled, argument)
    parts = [plain(text), *(each for _, each in contexts(text) if each is not None)]
    spelled = all(map(_is_spelled, parts))
    is_text = argument.isprintable() and shown(text) == argument and spelled
    texts = [text] if is_text else []
    if argument.startswith("(") and argument.endswith(")"):
        texts += _python_tuple(argument)
        tight = re.sub(r",\s+", ",", text)
        if not texts and shown(tight) == tight and _is_spelled(tight):
            texts = [tight]
    elif not (is_text and re.fullmatch(_ATOM, text)):
        texts.append(as_string)
    if not texts:
        raise ConfigError(
            f"cannot tell which key {argument[:LONGEST]} is: write a tuple as (eu,7) or as "
            "('eu', 7), or give --string for a string"
        )
    return list(dict.fromkeys(texts))


def has_hash(text: str) -> bool:
    return bool(re.search(_HASH, text))


def guesses(query: str) -> list[str]:
    """The keys that a search may spell exactly, such as the tuple in `acme, 7`."""
    found: list[str] = []
    for each in (query, query.strip(), f"({query.strip()})") if query else ():
        with contextlib.suppress(ConfigError):
            found += readings(each)
    return list(dict.fromkeys(found))


def tags(arguments: Iterable[str], *, string: bool = False) -> list[str]:
    """A long tag may be typed whole, or as it is shown, which is without a key's secure digest."""
    texts = (text for each in arguments for text in readings(each, string=string))
    return list(dict.fromkeys(unsealed(text) if text.count("#") > 1 else text for text in texts))


def _written(text: str) -> str:
    def item(match: re.Match[str]) -> str:
        if re.fullmatch(_ATOM, match[0]) and match[0] != "<>":
            return unquote(match[0][1:-1])
        string = unquote(re.sub(_HASH, "…", "" if match[0] == "<>" else match[0]))
        alone = match[0] == text and string and string == string.strip()
        bare = alone or re.fullmatch(r"-?\d+|…+", string) or text.startswith("(", match.end())
        return string if bare else repr(string).replace("\\u3000", "\u3000")

    text = unsealed(text) if text.count("#") > 1 else text
    return re.sub(r"[^(),]+|,", lambda match: ", " if match[0] == "," else item(match), text)


def _respelled(escapes: re.Match[str]) -> str:
    try:
        return escaped(unquote(escapes[0], errors="surrogatepass"))
    except UnicodeDecodeError:  # Cut short in front of a hash.
        return escapes[0]


def _is_spelled(text: str) -> bool:
    if not 0 < len(text.encode(errors="replace")) <= LONGEST:
        return False
    if re.fullmatch(f"[^{{}}]*{_HASH}", text):
        return True
    if re.search(r"[(,],|,\)", text):  # No item of a tuple is spelled as nothing.
        return False
    rest = re.sub(f"{_HASH}|{_ESCAPES}|{_ATOM}", "", text)
    found = 1
    while found:
        rest, found = re.subn(r"\(([^()]*)\)", lambda items: items[1].replace(",", ""), rest)
    return not find_unsafe(rest)


def _python_tuple(argument: str) -> list[str]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Such as "invalid escape sequence".
            key = ast.literal_eval(argument)
        return [key_text(key)] if isinstance(key, tuple) else []
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return []
