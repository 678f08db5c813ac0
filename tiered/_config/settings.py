"""Every setting, with its default and its check. An instance is always valid and normalised:
durations are seconds, sizes are bytes and words are in lower case.

The `...Options` classes list the same settings as keyword arguments, for type checkers.
"""

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from functools import partial
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, Self, TypedDict, get_args, get_type_hints

from tiered._base.errors import ConfigError
from tiered._base.event import Event
from tiered._bloom import sizing
from tiered._config import checks, units, urls
from tiered._config.checks import Check, choice, function, optional
from tiered._config.naming import name_of
from tiered._config.units import Duration, count, flag, positive_seconds, seconds, share, size
from tiered._keys.functions import same
from tiered._values.classes import by_class
from tiered._values.codecs import Codec

KeySource = Callable[[], Iterable[object] | AsyncIterable[object] | Awaitable[Iterable[object]]]
Error = type[Exception]


class Setting(NamedTuple):
    default: Any  # `dataclasses.MISSING` if the setting is required
    check: Check
    unit: str  # "seconds", "bytes" or nothing


@by_class
def settings_of(kind: Any) -> dict[str, Setting]:
    """The settings of one of the classes below, whose fields are `Annotated[type, check]`."""
    found, hints = {}, get_type_hints(kind, include_extras=True)
    for each in fields(kind):
        hint, check = get_args(hints[each.name])
        default = each.default if each.default_factory is MISSING else each.default_factory()
        unit = "seconds" if check in (seconds, positive_seconds, checks.ttl) else ""
        full = optional(check) if default is None or NoneType in get_args(hint) else check
        found[each.name] = Setting(default, full, "bytes" if check is size else unit)
    return found


class _Settings:
    __slots__ = ()

    def _normalise(self, lead: str = "") -> None:
        for name, setting in settings_of(type(self)).items():
            object.__setattr__(self, name, setting.check(getattr(self, name), lead + name))

    def differences(self, other: Self) -> list[str]:
        """The settings that differ. A lambda that is evaluated again is still the same."""
        pairs = [(at, getattr(self, at), getattr(other, at)) for at in settings_of(type(self))]
        return [at for at, old, new in pairs if old != new and not same(old, new, retyped=True)]

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and not self.differences(other)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}={value!r}" for name, value in describe(self).items())
        return f"{type(self).__name__}({listed})"


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class Bloom(_Settings):
    """Guards a namespace with a Bloom filter, so that keys which do not exist cost no load.

    `keys()` yields every key that exists. With up to `capacity` of them, a share of `error_rate`
    of all other keys gets through. The filter is rebuilt after `rebuild_every`, which forgets
    deleted keys. None turns that off.

    `keys()` returns an iterable, an async iterable or an awaitable of either, which is streamed. It
    yields keys in the form that reads use: for a function of two arguments, pairs. A tuple of one,
    such as a cursor's row, adds both the tuple and its member.

    It is called anew for each build, on a thread of tiered's, so it opens its own connection. An
    async source runs on the event loop of a recent caller, or else on an asyncio loop of its own.
    It must see every committed row: if it reads a replica, set `invalidate_again_after` above the
    lag. If it raises, the filter in use stays, and the build is tried again at growing intervals of
    up to a minute. A source with more keys than `capacity` is read again, into a larger filter.

    `error_rate` is from 1e-9 to below 1, `capacity` at most 10 billion, and a filter at most 16
    GiB. Each process holds a filter, and two during a swap, and so does Redis. `invalidate_tags`
    adds no keys. The hash has no secret, so a client can find a key that gets through and repeat
    it. The cached None then answers, for `absent_ttl`.
    """

    __module__ = "tiered"

    keys: Annotated[KeySource, function(may_be_async=True)]
    capacity: Annotated[int, count]
    error_rate: Annotated[float, share] = 0.001
    rebuild_every: Annotated[Duration | None, positive_seconds] = "1h"

    def __post_init__(self) -> None:
        self._normalise("Bloom: ")
        sizing.check(self.capacity, self.error_rate)
        sizing.shape_for(self.capacity, self.error_rate)  # refuses a filter that is too large


def _bloom(value: object, name: str) -> Bloom:
    if not isinstance(value, Bloom):
        raise units.refusal(name, "tiered.Bloom(keys, capacity) or a table of its settings", value)
    return value


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class CacheSettings(_Settings):
    """The settings of one node. Durations are in seconds, and sizes in bytes."""

    url: Annotated[str, urls.url]
    prefix: Annotated[str, checks.prefix] = "tiered"
    redis_timeout: Annotated[float, positive_seconds] = 0.5
    coherence_window: Annotated[float, positive_seconds] = 1.0
    recovery: Annotated[float, seconds] = 30.0
    enabled: Annotated[bool, flag] = True
    redis: Annotated[Mapping[str, object], checks.redis_options] = field(default_factory=dict)
    secret: Annotated[tuple[bytes, ...] | None, checks.secrets] = None
    total_local_bytes: Annotated[int, size] = 1 << 30
    allow_drills: Annotated[bool, flag] = False
    node_name: Annotated[str | None, checks.label] = None
    on_event: Annotated[Callable[[Event], object] | None, function("event")] = None

    def __post_init__(self) -> None:
        self._normalise()


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class NamespaceSettings(_Settings):
    """The settings of one namespace. Durations are in seconds, and sizes in bytes."""

    enabled: Annotated[bool, flag] = True
    tiers: Annotated[Literal["both", "local", "redis"], choice("both", "local", "redis")] = "both"
    ttl: Annotated[float | Callable[[Any], Duration | None] | None, checks.ttl] = 300.0
    jitter: Annotated[float, partial(share, zero=True)] = 0.1
    absent_ttl: Annotated[float, seconds] = 30.0
    local_size: Annotated[int, count] = 10000
    local_bytes: Annotated[int, size] = 64 << 20
    local_ttl: Annotated[float | None, positive_seconds] = None
    stale_ttl: Annotated[float | None, seconds] = 3600.0
    rebuild: Annotated[Literal["wait", "background"], choice("wait", "background")] = "wait"
    refresh_ahead: Annotated[float | None, share] = None
    soft_timeout: Annotated[float | None, seconds] = None
    error_ttl: Annotated[float, seconds] = 0
    stale_on: Annotated[tuple[Error, ...], checks.exceptions] = ()
    invalidate_again_after: Annotated[float | None, positive_seconds] = None
    max_load_time: Annotated[float, positive_seconds] = 60.0
    max_loads: Annotated[int | None, count] = None
    load_rate: Annotated[float | None, checks.rate] = None
    outage_max_loads: Annotated[int | Literal["auto"] | None, checks.limit] = "auto"
    outage_refresh_rate: Annotated[float, partial(checks.rate, zero=True)] = 20
    queue_timeout: Annotated[float, seconds] = 10.0
    fallback: Annotated[Callable[[Any], object] | None, function("key", may_be_async=True)] = None
    audit: Annotated[float, partial(share, zero=True, whole=True)] = 0
    show_values: Annotated[bool, flag] = False
    follow_reads: Annotated[bool, flag] = True
    survive_restarts: Annotated[bool, flag] = False
    vary_by: Annotated[Callable[[], object] | None, function()] = None
    version: Annotated[str | None, checks.version] = None
    codec: Annotated[Codec | Literal["json"] | None, checks.codec] = None
    copy: Annotated[bool, flag] = True
    compress: Annotated[bool, flag] = False
    bloom: Annotated[Bloom | None, _bloom] = None
    type: Annotated[object, checks.annotation] = None
    tags: Annotated[Callable[[Any, Any], Iterable[object]] | None, function("key", "value")] = None

    def __post_init__(self) -> None:
        self._normalise()
        for feature, _, reason in conflicts(partial(getattr, self)):
            raise ConfigError(f"{feature} {reason}")
        if isinstance(self.ttl, float) and self.ttl < self.absent_ttl:
            object.__setattr__(self, "absent_ttl", self.ttl)

    @property
    def detaches_loads(self) -> bool:
        """Whether a loader may run after its call has returned."""
        waits = self.rebuild == "wait" and self.soft_timeout is None
        return not waits or self.refresh_ahead is not None

    @property
    def serves_expired(self) -> bool:
        """Whether an expired value may answer while Redis and the node are well."""
        return self.rebuild == "background" or self.soft_timeout is not None or bool(self.stale_on)


def conflicts(value_of: Callable[[str], Any]) -> list[tuple[str, str, str]]:
    """Each feature that is on but can never work, with the setting in its way, and the reason."""
    found = []
    if value_of("ttl") is None and value_of("refresh_ahead") is not None:
        found.append(("refresh_ahead", "ttl", "is a share of the ttl, but ttl is None"))
    for name, off in ("rebuild", "wait"), ("soft_timeout", None), ("stale_on", ()):
        if value_of("stale_ttl") == 0 and value_of(name) != off:
            found.append((name, "stale_ttl", "would serve stale values, but stale_ttl is 0"))
    return found


def describe(settings: _Settings) -> dict[str, Any]:
    """The settings as JSON values without secrets, the same in every process. Code goes by name."""
    return {name: public(name, getattr(settings, name)) for name in settings_of(type(settings))}


def public(name: str, value: object) -> Any:
    """One normalised value as `describe` gives it."""
    if name == "url":
        return urls.redact_url(str(value))
    if name == "secret":
        return urls.MASK if value else None
    if name.startswith("redis."):
        # Any new option of redis-py's may be a secret, so text is never shown.
        harmless = isinstance(value, int | float | None) and "pass" not in name
        return value if harmless else urls.MASK
    if name == "redis" and isinstance(value, Mapping):
        return {key: public(f"redis.{key}", each) for key, each in value.items()}
    if isinstance(value, Bloom):
        return describe(value)
    if name == "stale_on" and isinstance(value, tuple):
        return [public("", each) for each in value]
    if isinstance(value, str):
        return str(value)
    return value if isinstance(value, int | float | None) else name_of(value)


class CacheOptions(TypedDict, total=False):
    """What `Cache` takes beside the URL and the prefix."""

    redis_timeout: Duration
    coherence_window: Duration
    recovery: Duration
    enabled: bool
    redis: Mapping[str, object]
    secret: str | bytes | Sequence[str | bytes] | None
    total_local_bytes: int | str
    allow_drills: bool
    node_name: str | None
    on_event: Callable[[Event], object] | None


class ConfigOptions(CacheOptions, total=False):
    """What `Cache.from_config` takes."""

    url: str
    prefix: str


class _CommonOptions(TypedDict, total=False):
    enabled: bool
    tiers: Literal["both", "local", "redis"]
    ttl: Duration | Callable[[Any], Duration | None] | None
    jitter: float
    absent_ttl: Duration
    local_size: int
    local_bytes: int | str
    local_ttl: Duration | None
    stale_ttl: Duration | None
    rebuild: Literal["wait", "background"]
    refresh_ahead: float | None
    soft_timeout: Duration | None
    error_ttl: Duration
    stale_on: Error | Sequence[Error]
    invalidate_again_after: Duration | None
    max_load_time: Duration
    max_loads: int | None
    load_rate: float | None
    outage_max_loads: int | Literal["auto"] | None
    outage_refresh_rate: float
    queue_timeout: Duration
    fallback: Callable[[Any], object] | None
    audit: float | str
    show_values: bool
    follow_reads: bool
    survive_restarts: bool
    vary_by: Callable[[], object] | None
    version: str | int | None
    codec: Codec | Literal["json"] | None
    copy: bool
    compress: bool
    bloom: Bloom | None


class MemoOptions(_CommonOptions, total=False):
    """What `Cache.cached` takes: a namespace's settings but `tags`, of which it has its own."""

    type: object


class UntypedOptions(_CommonOptions, total=False):
    """A namespace's settings but `type`."""

    tags: Callable[[Any, Any], Iterable[object]] | None


class NamespaceOptions(MemoOptions, UntypedOptions, total=False):
    """What `Cache.namespace` takes."""
