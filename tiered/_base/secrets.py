"""Which names and arguments stand for a secret. A key of `@cache.cached` has only its digest."""

import functools
import re
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

_WORDS = (
    "token|secret|password|passwd|pwd|passphrase|passcode|credential|authorization|auth|bearer|jwt"
    "|cookie|otp|dsn|(?:api|access|private|signing|session|license|encryption)_?key|session_?id"
)
_mentions = re.compile(rf"(?:^|_)(?:{_WORDS})s?(?:_|$)|token$|secret$|password$").search
_may_mention = re.compile(_WORDS.replace("_?", ".?")).search
_ends = re.compile(rf"(?:{_WORDS})$").search
_LONGEST_NAME = 64
_STRETCH = 8  # Characters in a row that do not agree by chance.


@dataclass(frozen=True, slots=True)
class Secret:
    value: Any = field(repr=False)


@functools.lru_cache(maxsize=1024)
def _words(name: str) -> str | None:
    """`apiKey2` and `X-Api-Key` as words joined by `_`, if they mention a secret."""
    words = "_".join(re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    return words if _mentions(words) else None


def is_secret(name: Any) -> bool:
    if not isinstance(name, str) or len(name) > _LONGEST_NAME or not _may_mention(name.lower()):
        return False
    return _words(name) is not None


def shows(key: Any, secret: Any) -> bool:
    """Whether what `key=` made has a stretch of the secret in it, as a trimmed header does."""
    if not isinstance(secret, str | bytes | UUID):
        return False
    text = repr(secret if isinstance(secret, bytes) else str(secret)).lstrip("b")[1:-1]
    hidden, shown = (each.strip().casefold().replace("-", "") for each in (text, repr(key)))
    size = min(len(hidden), _STRETCH)
    stretches = {shown[at : at + size] for at in range(len(shown))}
    return size > 0 and any(
        hidden[at : at + size] in stretches for at in range(len(hidden) - size + 1)
    )


def concealed(name: Any, value: Any) -> Any:
    """The value of a parameter, field or dict item, as a `Secret` if its name says so."""
    if not is_secret(name) or value is None or type(value) in (bool, Secret):
        return value
    if isinstance(value, int | float) and not _ends(_words(name) or ""):  # As in `max_tokens`.
        return value
    return Secret(value)
