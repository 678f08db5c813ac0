"""A request as a cache sees it. Sections are those of RFC 9111."""

import hashlib
import re
from collections.abc import Iterator
from urllib.parse import quote, urljoin, urlsplit

from msgspec import msgpack

from tiered._base.text import printable
from tiered.contrib.asgi._fields import Fields, directives_of, entity_tags_in, fields_of, time_in
from tiered.contrib.asgi._identity import Names, kinds_of
from tiered.contrib.asgi._protocol import Scope

CONDITIONS = frozenset({b"if-none-match", b"if-modified-since"})
_FOR_THE_APPLICATION = frozenset(
    {b"authorization", b"proxy-authorization", b"if-range", b"if-match", b"if-unmodified-since"}
    | {b"upgrade", b"transfer-encoding"}
)
_REFUSING = frozenset({b"no-store", b"no-cache", b"private"})
# In these, letter case and spaces mean nothing (§4.1).
_NORMALISED = frozenset({b"accept-language", b"accept-encoding"})
_FORWARDED_HOP = re.compile(rb"\b(?:for|by)=[^;,]*[;, ]*", re.IGNORECASE)
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def _origin(scheme: str, host: str) -> str:
    return f"{scheme}://{host.lower().removesuffix(_DEFAULT_PORTS.get(scheme, ''))}"


class HttpRequest:
    """A snapshot of the request as it arrived, since the application may change its scope."""

    __slots__ = ("_target", "directives", "fields", "kinds", "method", "origin", "scope", "url")

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.method: str = scope["method"]
        self.fields = fields = fields_of(scope["headers"])
        self.kinds = kinds_of(tuple(fields))
        self.directives = directives_of(fields) if b"cache-control" in fields else {}
        host = fields.get(b"host", b"").decode("latin-1")
        host = host or "{}:{}".format(*scope.get("server") or ("", ""))
        self.origin = _origin(scope.get("scheme", "http"), host)
        path = scope["path"].encode(errors="surrogatepass")
        raw_path, query = scope.get("raw_path") or quote(path).encode(), scope.get("query_string")
        rest = (b"%b?%b" % (raw_path, query) if query else raw_path).decode("latin-1")
        root = scope.get("root_path", "")
        if root and not f"{scope['path']}/".startswith(f"{root.rstrip('/')}/"):
            rest = quote(root.rstrip("/")) + rest  # A proxy has taken it off.
        self.url = self.origin + rest
        # Two requests can spell one URL, and outer middleware may have rewritten the path.
        self._target = self.origin, root, path, raw_path, query

    def logged_path(self) -> str:
        """The query is left out, since it may hold a secret."""
        return printable(self.scope["path"][:200])

    def selector(self, vary: Names, is_public: bool) -> str:
        """Equal for the requests that one response can answer (§4.1).

        Clients choose its input, so the hash is one that they cannot make collide.
        """
        get = self.fields.get
        names = self.kinds.separating if is_public else self.kinds.unknown
        forwarded = get(b"forwarded")
        proxied = _FORWARDED_HOP.sub(b"", forwarded) if forwarded else b""
        varied = [self._normalised(name) for name in vary]
        chosen = self._target, proxied, vary, varied, names, list(map(get, names))
        return hashlib.blake2b(msgpack.encode(chosen), digest_size=16).hexdigest()

    def _normalised(self, name: bytes) -> bytes | None:
        value = self.fields.get(name)
        return value.lower().replace(b" ", b"") if value and name in _NORMALISED else value

    def why_it_bypasses(self) -> str | None:
        """None if it may use the cache."""
        fields = self.fields
        if not _FOR_THE_APPLICATION.isdisjoint(fields):
            return f"the request has {min(_FOR_THE_APPLICATION.intersection(fields)).decode()}"
        if fields.get(b"content-length", b"0") != b"0":
            return "the request has a body"
        if not _REFUSING.isdisjoint(self.directives) or (
            not self.directives and b"no-cache" in fields.get(b"pragma", b"")
        ):
            return "the request says no-cache or no-store"
        return None

    def has_credentials(self, besides: Names = ()) -> bool:
        """A bare max-age is often meant for the browser, on a page that was made for its user."""
        names = self.kinds.credentials
        return bool(names) and any(name not in besides for name in names)

    def may_fill(self) -> bool:
        """Whether the application would give it a whole page."""
        wants_all = self.method == "GET" and b"range" not in self.fields
        return wants_all and b"only-if-cached" not in self.directives

    def strange_names(self) -> str:
        """The names of the headers that keep pages apart only because they are unknown."""
        names = set(self.kinds.unknown).difference(self.kinds.separating)
        return b", ".join(sorted(names)).decode("latin-1")

    def is_conditional(self) -> bool:
        return not CONDITIONS.isdisjoint(self.fields)

    def already_has(self, entity_tag: bytes, modified: int) -> bool:
        """Whether a 304 can replace a 200 with these validators (§4.3.2)."""
        if (tags := self.fields.get(b"if-none-match")) is not None:
            return tags.strip() == b"*" or entity_tag in entity_tags_in(tags)
        since = self.fields.get(b"if-modified-since")
        return since is not None and modified <= (time_in(since) or -1)

    def changed_urls(self, response: Fields) -> Iterator[str]:
        """What an unsafe request invalidates (§4.4)."""
        yield self.url
        for name in response.keys() & {b"location", b"content-location"}:
            try:
                url = urlsplit(urljoin(self.url, response[name].decode("latin-1")))
            except ValueError:
                continue
            if _origin(url.scheme, url.netloc) == self.origin:
                yield self.origin + (url.path or "/") + (f"?{url.query}" if url.query else "")
