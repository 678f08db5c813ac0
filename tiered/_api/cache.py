"""`Cache`: one node, and the namespaces on it."""

import os
from typing import TYPE_CHECKING, Any, Self, Unpack, overload

from tiered._api.blocks import BypassedBlock, ConsistentBlock, TransactionBlock
from tiered._api.decorators.mixins import CacheDecorator
from tiered._api.generics import Value
from tiered._api.namespace import Namespace
from tiered._api.unopened import UnopenedSections
from tiered._base.errors import ConfigError
from tiered._base.runtime import ASYNC, BLOCKING, Runtime, drive
from tiered._config.settings import (
    CacheOptions,
    CacheSettings,
    ConfigOptions,
    NamespaceOptions,
    UntypedOptions,
)
from tiered._config.sources import Config
from tiered._config.urls import redact_url
from tiered._core import lifetime, stats
from tiered._core.health import Health
from tiered._core.host import Host
from tiered._core.node import Node
from tiered._fleet.member import Member
from tiered._guard.guard import BloomGuard
from tiered._keys.text import key_text, unsealed
from tiered._store.events import Kind
from tiered._store.open import open_store
from tiered._store.protocol import Store

if TYPE_CHECKING:
    from typing_extensions import TypeForm


class _Owner:
    """Held by all that users hold, and by nothing in the node: when it goes, the node closes."""


class Cache(CacheDecorator):
    """A node of the fleet. Threads, event loops and forked children can all use it as it is.

    Making one never connects to Redis. Its two threads start at its first use. A cache that nothing
    refers to any more delivers its invalidations and closes itself, unless a function in its
    settings refers back to it.

    `memory://` needs no server and uses the real codec. Caches of one process that name the same
    `memory://NAME` are nodes of one fleet. It holds 256 MiB at most, and is not shared between
    processes, forked ones included.
    """

    __module__ = "tiered"

    def __init__(
        self, url: str, *, prefix: str = "tiered", **settings: Unpack[CacheOptions]
    ) -> None:
        self._open(Config({"url": url, "prefix": prefix, **settings}))

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], **settings: Unpack[ConfigOptions]) -> Self:
        """Read a TOML file, then these settings, then the `TIERED_` environment variables.

        The file is UTF-8, of up to 10 million characters. Names of settings may be in any case,
        with `-` for `_`; names of namespaces must match exactly. A section for a namespace that the
        program has not opened is logged, a minute after first use and at `close()`. `redis` and
        `bloom` are merged entry by entry, so a file can resize a filter whose `keys` are in code.
        Code that the file names is imported when its namespace is opened.

        A variable joins the names with `__`, as in `TIERED_REDIS__PASSWORD` and
        `TIERED_NAMESPACES__SHOP_TOP_TEN__BLOOM__CAPACITY`: a namespace is in capitals, with `_` for
        all but letters and digits. If a variable fits two namespaces, opening the second is an
        error. So is an empty or unknown `TIERED_` variable, except `TIERED_CONFIG`,
        `TIERED_REDIS_SERVER`, `TIERED_TEST_*` and those that Kubernetes sets for a service.
        """
        cache = cls.__new__(cls)
        cache._open(Config.from_file(path, settings))
        return cache

    def _open(self, config: Config, store: Store | None = None, host: Host | None = None) -> None:
        settings = config.cache
        with config.naming_sources():
            store = store or open_store(settings.url, settings.prefix, settings.redis)
        self._config = config
        self._node = Node(settings, store, host or Host())
        self._namespaces: dict[str, Namespace] = {}
        self._owner = _Owner()
        self._node.observe(Member(self._node))
        if config.sections:
            self._node.observe(UnopenedSections(self._node, config))
        lifetime.manage(self._node, self._owner)

    def __repr__(self) -> str:
        return f"<tiered.Cache {redact_url(self.settings.url)} prefix={self.settings.prefix!r}>"

    @property
    def settings(self) -> CacheSettings:
        """Its settings, as attributes that cannot be changed."""
        return self._node.settings

    @overload  # For checkers that do not know `TypeForm` yet.
    def namespace(
        self, name: str, *, type: type[Value], **settings: Unpack[UntypedOptions]
    ) -> Namespace[Value]: ...
    @overload
    def namespace(
        self, name: str, *, type: "TypeForm[Value | None]", **settings: Unpack[UntypedOptions]
    ) -> Namespace[Value]: ...
    @overload
    def namespace(self, name: str, **settings: Unpack[NamespaceOptions]) -> Namespace: ...
    def namespace(self, name: str, **settings: Any) -> Namespace:
        """Open the namespace of that name.

        A later call with no settings, or with equal ones, returns the same namespace. One with
        other settings raises `ConfigError`.

        A name is printable text of up to 200 characters. Two functions in settings are equal if
        they have the same code, module and captured values, so a lambda survives a module's reload.

        `refresh_ahead` with `ttl=None` is refused, and so is `rebuild="background"` or `stale_on`
        with `stale_ttl=0`. The exception is a ttl that overrides the other setting, as an
        environment variable overrides a file. That ttl turns the other setting off.
        """
        if not settings and isinstance(name, str) and name in self._namespaces:
            return self._namespaces[name]
        wanted = self._config.namespace(name, settings)
        space = self._node.new_space(name, wanted)
        if wanted.bloom:
            space.guard = BloomGuard(self._node, space, wanted.bloom)
        self._node.add_space(space)
        namespace = self._namespaces.setdefault(name, Namespace(self._node, name, self._owner))
        if settings and (differing := namespace.settings.differences(wanted)):
            raise ConfigError(
                f"namespace {name!r} is already open with another {', '.join(differing)}: "
                "give the same settings, or none"
            )
        return namespace

    def invalidate_tags(self, *tags: Any) -> bool:
        """Invalidate the entries with any of the tags, in all namespaces, in constant time.

        Returns True once Redis has the invalidation, or False if it is queued.

        A tag is anything that can be a key, and an entry can have 10,000. A namespace's `tags`
        function is also called for a cached None; if it raises then, any tag's invalidation drops
        that entry. A tuple that it returns is one tag, and so is each of its members.

        Redis remembers up to 131,072 invalidated tags, and fewer under a small `maxmemory`. Past
        that it forgets the oldest of the largest group, which is the tags that agree up to their
        first `:` or `,`. Older entries in Redis with a tag of that group are then misses.
        """
        return drive(self._invalidate_tags(BLOCKING, tags))

    async def ainvalidate_tags(self, *tags: Any) -> bool:
        """The async form of `invalidate_tags`."""
        return await self._invalidate_tags(ASYNC, tags)

    def catch_up(self) -> bool:
        """Apply every invalidation that was delivered before this call.

        Returns False if Redis is unreachable. In an outage that answer comes at once.
        """
        return drive(self._catch_up(BLOCKING))

    async def acatch_up(self) -> bool:
        """The async form of `catch_up`."""
        return await self._catch_up(ASYNC)

    def consistent(self) -> ConsistentBlock:
        """A block whose reads reflect every invalidation that was delivered before it began.

        Use it with `with` or `async with`. It costs one round trip, at its first read, and covers
        its own thread or task and the tasks started in it. In an outage it cannot check, so its
        reads may get stale values.
        """
        return ConsistentBlock(self._node, self._owner)

    def bypassed(self) -> BypassedBlock:
        """A block whose reads go to their loaders or the database, and store nothing.

        Use it with `with` or `async with`.

        A read with no loader finds nothing. Writes and invalidations work as usual, and so does a
        framework's backend, which may hold sessions. It covers its own thread or task, the tasks
        started in it, and the jobs that it gives to a `ThreadPoolExecutor`.
        """
        return BypassedBlock(self._node, self._owner)

    def transaction(self) -> TransactionBlock:
        """A block to put around a database transaction, commit included.

        Use it with `with` or `async with`. It covers its own thread or task and the tasks started
        in it, and blocks may nest.

        Inside, invalidations return False and wait for the end of the outermost block. They are
        sent even if it raised, since the commit may have happened. Afterwards the block's
        `delivered` tells whether Redis has them. A `set` only invalidates its key.

        A key that the block has invalidated is read from the loader. What is loaded inside is
        neither cached nor shared with other callers, since it may be uncommitted.
        """
        return TransactionBlock(self._node, self._owner)

    def health(self) -> Health:
        """Whether the node is in an outage. It still serves then, so this is no readiness probe."""
        return self._node.report()

    def stats(self) -> stats.CacheStats:
        """A snapshot of the counts in this process. Index it by name for one namespace."""
        return stats.total({space.name: space.stats() for space in self._node.spaces.all()})

    def close(self) -> None:
        """Try to deliver what is pending, then free the threads and sockets.

        The attempt takes one `redis_timeout`, and a backlog too long for that becomes a `clear`.
        The repeats of `invalidate_again_after` are sent at once. Later calls raise `TieredError`.
        """
        drive(self._node.close(BLOCKING))

    async def aclose(self) -> None:
        """The async form of `close`."""
        await self._node.close(ASYNC)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _invalidate_tags(self, runtime: Runtime, tags: tuple[Any, ...]) -> bool:
        targets = [(Kind.TAG, "", tag) for tag in dict.fromkeys(map(unsealed, map(key_text, tags)))]
        return await self._node.writer.invalidate(self._node.remote.budget(runtime), targets)

    async def _catch_up(self, runtime: Runtime) -> bool:
        self._node.health.check_open()
        return await self._node.pulse.catch_up(self._node.remote.budget(runtime))
