"""The HTTP responses that must not answer a second request, or must not go to Redis."""

from typing import Any
from urllib.parse import parse_qs, urlsplit

from tiered._base.secrets import is_secret
from tiered._values.classes import by_class
from tiered._values.refusal import Refusal


@by_class
def is_response(cls: type) -> bool:
    """By the class's name, which all web frameworks and HTTP clients agree on."""
    return any(base.__name__.endswith(("Response", "ResponseBase")) for base in cls.__mro__)


@by_class
def is_request(cls: type) -> bool:
    """An HTTP client's response, and its error, hold the request that was sent."""
    return any(base.__name__.endswith("Request") for base in cls.__mro__)


def has_credentials(value: Any) -> bool:
    """Whether it is a request with a password, a token or a cookie in its headers or its URL."""
    if not (is_request(type(value)) and hasattr(headers := getattr(value, "headers", 0), "keys")):
        return False
    url = urlsplit(str(getattr(value, "url", "")))
    return bool(url.password) or any(map(is_secret, [*headers.keys(), *parse_qs(url.query)]))


def refuse_personal_response(value: Any) -> None:
    if not (is_response(type(value)) and hasattr(headers := getattr(value, "headers", 0), "keys")):
        return
    state = getattr(value, "__dict__", {})  # Django and aiohttp keep cookies apart from headers.
    names = (str(name).lower() for name in headers.keys())  # noqa: SIM118
    if state.get("cookies") or state.get("_cookies") or "set-cookie" in names:
        raise Refusal("is a response that sets a cookie", "Set it outside the cached function")
    if state.get("background") is not None:
        raise Refusal("is a response with a background task", "Add it outside the cached function")
