"""The URLs that name a shared tier, and how to show one without its password."""

import re

from tiered._base.errors import ConfigError
from tiered._config.spelling import suggestion

SCHEMES = (
    "redis",
    "rediss",
    "unix",
    "redis+sentinel",
    "rediss+sentinel",
    "redis+cluster",
    "rediss+cluster",
    "memory",
)
MASK = "***"
# Valkey's schemes, and the form in which Kubernetes and Docker give a service's address.
_ALIASES = re.compile(r"^(valkey|tcp$)")


def redact_url(url: str) -> str:
    """The URL with its passwords masked.

    A URL parser would not do: the URLs that end up in errors are the malformed ones, whose
    passwords hold an unescaped `/`, `#`, `@` or `&`. In doubt this masks too much.
    """
    scheme = re.match(r"[\w+.-]*://", url)
    start = scheme.end() if scheme else 0
    secret = re.search(r"(?i)(pass|pwd|secret|token|auth|key)\w{0,20}=", url)
    end = secret.end() if secret else len(url)
    tail = MASK if secret else ""
    at = url.rfind("@")
    if at < 0 and not re.match(r"[^:/\[]*:(?!\d+([/,?]|$))", url[start:]):
        return url[:end] + tail
    user, colon, _ = url[start : end if at < 0 else min(at, end)].partition(":")
    head = url[:start] + (user + colon if colon else "") + MASK
    return head + url[at:end] + tail if 0 <= at < end else head


def redact_text(text: str) -> str:
    """Someone else's message, with the passwords of its URLs and connection strings masked."""
    text = re.sub(r"[\w+.-]{0,30}://(.*@)?\S*", lambda url: redact_url(url[0]), text, flags=re.S)
    return re.sub(r"(?is)(password|passwd|pwd)(\s?=).*", rf"\1\2{MASK}", text)


def url(value: object, name: str) -> str:
    """A URL of a known scheme. The connection layer checks the rest of it."""
    if not isinstance(value, str | None):
        raise ConfigError(f"{name} must be text, not {type(value).__name__}")
    if not value or not value.strip():
        raise ConfigError(
            f'{name} is empty: give a URL such as "redis://localhost:6379/0", '
            'or "memory://" to run without a server'
        )
    scheme, separator, rest = value.strip().partition("://")
    scheme = _ALIASES.sub("redis", scheme.lower())
    if not separator or scheme not in SCHEMES:
        # Text without a scheme is not shown at all: it may be a bare password.
        known = [f"{each}://" for each in SCHEMES]
        if separator and re.fullmatch(r"[\w+.-]{1,30}", scheme):
            hint = suggestion(f"{scheme}://", known, cutoff=0.75)
            raise ConfigError(f"{name} has the unknown scheme '{scheme}://'; {hint}")
        raise ConfigError(f"{name} must start with one of {', '.join(known)}")
    # f"redis://{host}:{port}", where Kubernetes has set the port's variable to a whole address.
    return f"{scheme}://" + re.sub(r":tcp://[\w.:\[\]-]+(:\d+)(?!.*@)", r"\1", rest)
