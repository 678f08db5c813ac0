"""Checks for the settings that are not quantities. Like the readers in `units`, each takes a value
and its name for errors, and returns the plain form, which passes the same check again."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from tiered._base import signatures
from tiered._base.errors import ConfigError
from tiered._config import units
from tiered._config.spelling import nearest
from tiered._config.units import refusal

Check = Callable[[Any, str], Any]

MAX_NAME = 200


def means_none(value: object) -> bool:
    """TOML and the environment have no None, so it is written as a word."""
    return value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null"))


def optional(check: Check) -> Check:
    """The check, with None allowed."""

    def checked(value: object, name: str) -> Any:
        if means_none(value):
            return None
        try:
            return check(value, name)
        except ConfigError as error:
            if str(value if isinstance(value, str | float) else "").lower() in _NO_LIMIT:
                raise ConfigError(f'{error}; for no limit write None ("none" as text)') from None
            raise

    return checked


_NO_LIMIT = ("inf", "infinite", "infinity", "never", "forever", "unlimited", "off", "nil")


def choice(*words: str) -> Check:
    """One of the words, in any letter case."""

    def checked(value: object, name: str) -> str:
        if isinstance(value, str) and value.strip().lower() in words:
            return value.strip().lower()
        match = nearest(value, words) if isinstance(value, str) else None
        hint = f"did you mean {match!r}?" if match else ""
        raise refusal(name, " or ".join(map(repr, words)), value, hint)

    return checked


def function(*parameters: str, may_be_async: bool = False) -> Check:
    """A callable that takes these arguments. A wrong one would fail only when first needed."""
    wanted = f"a function of ({', '.join(parameters)})"

    def checked(value: object, name: str) -> object:
        if not callable(value):
            raise refusal(name, wanted, value)
        if not may_be_async and inspect.iscoroutinefunction(value):
            raise ConfigError(f"{name} must be a plain function, not an async one")
        try:
            signature = signatures.signature(value, follow_wrapped=False)
        except (TypeError, ValueError):  # some built-ins do not tell
            return value
        try:
            signature.bind(*parameters)
        except TypeError:
            found = ", ".join(signature.parameters)
            raise ConfigError(f"{name} must be {wanted}, not of ({found})") from None
        return value

    return checked


def label(value: object, name: str) -> str:
    """The name of a namespace or a node."""
    if not (isinstance(value, str) and 0 < len(value) <= MAX_NAME and value.isprintable()):
        raise refusal(name, f"printable text of 1 to {MAX_NAME} characters", value)
    return str.__str__(value)  # the text itself, even of an enum member


def version(value: object, name: str) -> str:
    """2 and "2" are one version, since a variable in the environment cannot tell them apart."""
    if isinstance(value, float):
        raise refusal(name, "a whole number or quoted text (1.1 and 1.10 are one number)", value)
    return label(str(value) if type(value) is int else value, name)


def prefix(value: object, name: str) -> str:
    """Braces would pick a cluster slot, and glob characters would widen ACLs and scans."""
    text = label(value, name)
    if re.search(r"[{}*?\[\]\\ ]", text):
        raise refusal(name, r"free of spaces and of { } * ? [ ] \ characters", value)
    return text


def secrets(value: object, name: str) -> tuple[bytes, ...]:
    """One secret or several. Space around one is dropped, such as the line end of a file."""
    given: Any = value if isinstance(value, list | tuple) else [value]
    given = [str(each) if type(each) is int else each for each in given]
    if not all(isinstance(each, str | bytes) and each.strip() for each in given):
        raise ConfigError(
            f"{name} must be text that is not empty, or a list of such texts. "
            "`python -c 'import secrets; print(secrets.token_hex())'` makes one."
        )
    return tuple(
        (each if isinstance(each, bytes) else each.encode(errors="surrogatepass")).strip()
        for each in given
    )


def redis_options(value: object, name: str) -> dict[str, Any]:
    """A copy of the options. The connection layer checks what is in them."""
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ConfigError(f"{name} must be a table of redis-py's options, by name")
    return dict(value)


def redis_option(option: str, value: object, name: str) -> object:
    """Text is typed as redis-py types that option in a URL, so a password of digits stays text."""
    if not isinstance(value, str):
        return value
    from redis.connection import URL_QUERY_ARGUMENT_PARSERS, to_bool

    kind = URL_QUERY_ARGUMENT_PARSERS.get(option)
    if kind is to_bool:
        return units.flag(value, name)
    if kind in (int, float):
        number = units.number(value, name)
        return int(number) if number.is_integer() else number
    return value


def ttl(value: object, name: str) -> object:
    """A duration above zero, or a function of the value."""
    if callable(value):
        return function("value")(value, name)
    if not (result := units.seconds(value, name)):
        hint = 'None ("none" as text) never expires, and the setting `enabled` turns caching off'
        raise refusal(name, "a duration above zero", value, hint)
    return result


def rate(value: object, name: str, *, zero: bool = False) -> float:
    """Events a second, as 20 or "20/s"."""
    wanted = f"a number a second, {'0 or more' if zero else 'above 0'}"
    bare = re.sub(r"(?i)/ ?s(ec|econd)?$", "", value.strip()) if isinstance(value, str) else value
    result = units.number(bare, name, wanted)
    if not (result or zero):
        raise refusal(name, wanted, value)
    return result


def limit(value: object, name: str) -> int | str:
    """A count, or "auto" for one that follows what the origin can take."""
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    return units.count(value, name, 'a whole number of 1 or more, or "auto"')


def exceptions(value: object, name: str) -> tuple[type[Exception], ...]:
    """Exception classes, sorted so that equal settings compare equal."""
    if means_none(value):
        return ()
    classes: Any = value if isinstance(value, tuple | list | set | frozenset) else [value]
    for each in classes:
        # Cancellation and Ctrl-C are not failures of the origin, and must reach the caller.
        if not (isinstance(each, type) and issubclass(each, Exception)):
            raise refusal(name, "one or more subclasses of Exception", each)
    return tuple(sorted(set(classes), key=lambda each: (each.__module__, each.__qualname__)))


def annotation(value: object, name: str) -> object:
    """A class or a type expression. The codec decides whether it can be cached."""
    if isinstance(value, str | bytes | int | float | list | tuple | dict | set):
        raise refusal(name, "a class or a type such as list[Product]", value)
    return value


def codec(value: object, name: str) -> object:
    """The word "json", or an object that encodes and decodes. Never shown: it may be a key."""
    wanted = '"json", tiered.SignedPickle(secret), or an object with encode and decode methods'
    if isinstance(value, str) and value.strip().lower() == "json":
        return "json"
    if not all(callable(getattr(value, method, None)) for method in ("encode", "decode")):
        raise ConfigError(f"{name} must be {wanted}")
    if isinstance(value, type) and inspect.isfunction(inspect.getattr_static(value, "encode")):
        raise ConfigError(f"{name} must be an instance, not the class: {value.__name__}(...)")
    return value
