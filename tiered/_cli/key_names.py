"""Keys and tags on the command line. What `shown` prints, `readings` reads back."""

import ast
import re
import warnings
from urllib.parse import quote, unquote

from tiered._base.errors import ConfigError
from tiered._keys.spelling import LONGEST, escaped, find_unsafe
from tiered._keys.text import key_text

# The hash of a long text, whose readable beginning may end in half an escape.
_HASH = r"(?:%[0-9A-F]?)?#[0-9a-f]{32}"
_ATOM = r"<(?:|None|True|False|[^<]+\.[^<]+?)>"
_ESCAPES = r"(?:%[0-9A-F]{2})+"
# One character's escapes: those in front of a hash may be cut short, and the rest must still read.
_ESCAPED_CHARACTER = r"%[0-7][0-9A-F]|%[C-F][0-9A-F](?:%[89AB][0-9A-F])*"


def shown(text: str) -> str:
    """The key's text, with more escapes for what cannot be seen or would read as Python."""
    if text.startswith("("):
        text = re.sub(r"""["']|(?<=[(,]) """, lambda found: quote(found[0]), text)
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() else quote(char, errors="surrogateescape") for char in text
    )


def readings(argument: str, *, string: bool = False) -> list[str]:
    """The texts that an argument may name, likeliest first.

    `a%2Cb` is what `keys` prints for the string "a,b", and it is also a string itself.
    """
    plain = key_text(argument)
    if string:
        return [plain]
    text = re.sub(_ESCAPED_CHARACTER, _respelled, argument)
    is_text = argument.isprintable() and shown(text) == argument and _is_spelled(text)
    texts = [text] if is_text else []
    if argument.startswith("(") and argument.endswith(")"):
        texts += _python_tuple(argument)
    elif not (is_text and re.fullmatch(_ATOM, text)):
        texts.append(plain)
    if not texts:
        raise ConfigError(
            f"cannot tell which key {argument[:LONGEST]} is: write a tuple as (eu,7) or as "
            "('eu', 7), or give --string for a string"
        )
    return list(dict.fromkeys(texts))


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
