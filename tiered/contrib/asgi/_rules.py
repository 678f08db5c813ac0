"""What a shared cache may store and reuse. No state and no I/O; sections are those of RFC 9111."""

import time
from collections.abc import Iterable
from http import HTTPStatus
from typing import Any

from msgspec import Struct, structs

from tiered.contrib.asgi._fields import (
    Fields,
    Headers,
    bytes_in,
    directives_of,
    entity_tags_in,
    fields_of,
    names_in,
    number_in,
    time_in,
)
from tiered.contrib.asgi._identity import Names
from tiered.contrib.asgi._request import HttpRequest

_KNOWN_STATUSES = frozenset(HTTPStatus)
# Partial responses, and statuses that are about one client or one attempt.
_NEVER_STORED = frozenset(
    {206, 226, 304, 401, 402, 403, 407, 408, 412, 416, 417, 421, 425, 426, 428, 429, 431, 511}
)
# These errors are facts about the URL. Any other may soon pass, or be the fault of one request.
_LASTING_ERRORS = frozenset({404, 405, 410, 414, 501})
_LONGEST_ERROR = 10
# The share of the time since Last-Modified for which a page with no lifetime is fresh (§4.2.2).
_HEURISTIC_SHARE = 0.1
_NEVER_STALE = frozenset({b"no-cache", b"must-revalidate", b"proxy-revalidate"})
# §3.1, and Age, which each answer gets anew.
_NOT_STORED = frozenset(
    {b"connection", b"keep-alive", b"proxy-connection", b"te", b"transfer-encoding", b"upgrade"}
    | {b"proxy-authenticate", b"proxy-authentication-info", b"proxy-authorization", b"age"}
)
# The headers that a 304 leaves out. It keeps all others, since CORS applies to it too.
_OF_THE_BODY = frozenset(
    {b"content-type", b"content-length", b"content-encoding", b"content-language"}
    | {b"content-disposition", b"content-digest"}
)
_CONDITION_FOR = {b"etag": b"if-none-match", b"last-modified": b"if-modified-since"}


class Page(Struct, array_like=True, gc=False, tag=1):
    """A stored response. The tag is its format's version, and new fields go last."""

    vary: Names
    # The `HttpRequest.selector` of the request that it was rendered for.
    selector: str
    # Whether it says that it is for a shared cache.
    is_public: bool
    # When its age was zero, on the fleet's clock, and the age at which it is stale.
    born: float
    lifetime: float
    # For clients' conditional requests. The time is Unix time.
    entity_tag: bytes
    modified: int
    status: int
    headers: Headers
    body: bytes
    # The headers that ask the application whether the page has changed.
    conditions: Headers = ()
    # The seconds of stale-while-revalidate and stale-if-error (RFC 5861).
    while_revalidating: int = 0
    if_error: int = 0


def _why_it_is_personal(status: int, response: Fields, directives: Fields) -> str | None:
    if b"set-cookie" in response:
        return "it sets a cookie"
    if b"*" in names_in(response.get(b"vary", b"")):
        return "it says Vary: *"
    if b"private" in directives:
        return "it says private"
    if b"must-understand" in directives:  # This replaces no-store (§5.2.2.3).
        return None if status in _KNOWN_STATUSES else "it says must-understand"
    return "it says no-store" if b"no-store" in directives else None


def _lifetime_of(response: Fields, directives: Fields, date: float) -> float | None:
    """§4.2.1."""
    if b"no-cache" in directives:
        return 0
    if (given := directives.get(b"s-maxage", directives.get(b"max-age"))) is not None:
        return number_in(given)
    if b"expires" in response:
        return (time_in(response[b"expires"]) or date) - date
    if b"public" in directives and (modified := time_in(response.get(b"last-modified", b""))):
        return (date - modified) * _HEURISTIC_SHARE
    return None


def draft_of(request: HttpRequest, status: int, headers: Headers, now: float) -> Page | str:
    """The page without its body, or the reason why the response may not be stored (§3)."""
    response = fields_of(headers)
    directives = directives_of(response)
    if status in _NEVER_STORED:
        return f"its status is {status}"
    if reason := _why_it_is_personal(status, response, directives):
        return reason
    wall_time = time.time()
    date = time_in(response.get(b"date", b"")) or wall_time
    if (lifetime := _lifetime_of(response, directives, date)) is None:
        return (
            "it has no s-maxage, max-age or Expires (middleware that sets one must be added "
            "before HttpCache, so that it runs inside)"
        )
    vary = names_in(response.get(b"vary", b""))
    is_public = b"public" in directives or b"s-maxage" in directives
    if not is_public and request.has_credentials(tuple(vary)):
        return "the request has a cookie or a credential, and the page says neither public nor Vary"
    if status >= 400 and status not in _LASTING_ERRORS:
        # Only an equal request gets the error, or one bad header would break the page for all.
        vary.update(request.kinds.stable)
        lifetime, directives = min(lifetime, _LONGEST_ERROR), {}
    if not _NEVER_STALE.isdisjoint(directives):
        directives = {}
    while_revalidating = number_in(directives.get(b"stale-while-revalidate", b""))
    if_error = number_in(directives.get(b"stale-if-error", b""))
    age = max(wall_time - date, number_in(response.get(b"age", b"").partition(b",")[0].strip()))
    if age >= lifetime + while_revalidating and not (status == 200 and b"etag" in response):
        return "it is stale from the start, by no-cache, max-age, Age or an invalid or past Expires"
    conditions = tuple((ask, response[of]) for of, ask in _CONDITION_FOR.items() if of in response)
    stale = conditions if status == 200 else (), while_revalidating, if_error
    names = tuple(sorted(vary))
    return Page(names, "", is_public, now - age, lifetime, b"", 0, status, headers, b"", *stale)


def validators_of(response: Fields) -> tuple[bytes, int]:
    """The entity tag and the time of modification."""
    # With no Last-Modified, use the next second. Otherwise a client with an older page from this
    # same second would get a 304.
    modified = time_in(response.get(b"last-modified", b"")) or int(time.time()) + 1
    return b"".join(entity_tags_in(response.get(b"etag", b""))), modified


def finished(request: HttpRequest, draft: Page, body: bytes, sent: Fields) -> Page | str:
    """`sent` is what outer middleware made of the headers, which can only limit the page's use."""
    fields, directives = fields_of(draft.headers), directives_of(sent)
    if reason := _why_it_is_personal(draft.status, sent, directives):
        return f"{reason}, once outer middleware has seen it"
    if b"no-cache" in directives and draft.lifetime > 0:
        return "outer middleware says no-cache"
    dropped = _NOT_STORED | names_in(fields.get(b"connection", b""))
    headers = tuple(header for header in draft.headers if header[0].lower() not in dropped)
    # Outer compression and CORS add their Vary to each hit. Session middleware does not, since a
    # hit reads no session, so the page itself must carry the rest of the outer Vary.
    vary, outer = draft.vary, names_in(sent.get(b"vary", b""))
    if more := sorted(outer.difference(vary, (b"accept-encoding", b"origin"))):
        vary, headers = (*vary, *more), (*headers, (b"vary", b", ".join(more)))
    page = structs.replace(draft, vary=vary, headers=headers, body=body)
    page.selector = request.selector(vary, page.is_public)
    page.entity_tag, page.modified = validators_of(fields)
    return page


def revalidated(page: Page, not_modified: Headers) -> list[Any]:
    """The page's headers, updated by those of the application's 304 (§3.2)."""
    news = [(name, value) for name, value in not_modified if name.lower() not in _OF_THE_BODY]
    replaced = {b"date", *fields_of(news)}
    if b"if-none-match" not in dict(page.conditions):
        replaced.add(b"etag")  # It is the cache's own, and means nothing to the application.
    return [header for header in page.headers if header[0].lower() not in replaced] + news


def without_body(headers: Iterable[tuple[bytes, bytes]]) -> list[Any]:
    """The headers for a 304."""
    return [header for header in headers if header[0].lower() not in _OF_THE_BODY]


def suits(request: HttpRequest, page: Page, age: float) -> bool:
    """Whether a page that the selector matches may answer (§5.2.1)."""
    if not page.is_public and request.has_credentials(page.vary):
        return False
    if b"range" in request.fields and not _part_of(request, page):
        return False
    if not (wishes := request.directives):
        return True
    if b"max-age" in wishes and age >= min(number_in(wishes[b"max-age"]), page.lifetime):
        return False
    return b"min-fresh" not in wishes or page.lifetime - age >= number_in(wishes[b"min-fresh"])


def _part_of(request: HttpRequest, page: Page) -> range:
    """The bytes that Range asks for. Empty if the application must answer instead."""
    refused = fields_of(page.headers).get(b"accept-ranges", b"bytes") != b"bytes"
    if refused or page.status != 200 or request.method != "GET":
        return range(0)
    return bytes_in(request.fields[b"range"], len(page.body))


def answer(request: HttpRequest, page: Page, age: float) -> tuple[int, list[Any], bytes]:
    """The status, headers and body. The list is the caller's own: outer middleware changes it."""
    headers = [*page.headers, (b"age", b"%d" % age)]
    if page.status == 200 and request.already_has(page.entity_tag, page.modified):
        return 304, without_body(headers), b""
    if b"range" in request.fields:
        part = _part_of(request, page)
        headers = [h for h in headers if h[0].lower() not in (b"content-length", b"content-digest")]
        headers.append((b"content-length", b"%d" % len(part)))
        headers.append((b"content-range", b"bytes %d-%d/%d" % (part[0], part[-1], len(page.body))))
        return 206, headers, page.body[part.start : part.stop]
    return page.status, headers, b"" if request.method == "HEAD" else page.body
