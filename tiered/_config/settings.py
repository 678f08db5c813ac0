"""Every setting, with its default and its check. An instance is always valid and normalised:
durations are seconds, sizes are bytes and words are in lower case."""

# ruff: noqa: RUF009  (`_setting` returns a dataclass field)

import dataclasses
import functools
from collections.abc import (
    AsyncIterable,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from dataclasses import dataclass
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Literal,
    NamedTuple,
    Self,
    TypedDict,
    TypeVar,
    get_type_hints,
)

from tiered._base.errors import ConfigError
from tiered._bloom import sizing
from tiered._config import checks, units, urls
from tiered._config.checks import Check, choice, function, optional
from tiered._config.naming import name_of
from tiered._config.units import Duration, count, flag, positive_seconds, seconds
from tiered._keys.functions import same

Tiers = Literal["both", "local", "redis"]
Rebuild = Literal["wait", "background"]
Error = type[Exception]
KeySource = Callable[[], Iterable[Any] | AsyncIterable[Any] | Awaitable[Iterable[Any]]]

S = TypeVar("S", bound="_Settings")

REQUIRED: Any = dataclasses.MISSING


def _setting(default: object, check: Check, unit: str = "") -> Any:
    metadata = {"default": default, "check": check, "unit": unit}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


class Setting(NamedTuple):
    """What is known of one setting. The unit is "seconds", "bytes" or nothing."""

    default: Any
    check: Check
    unit: str


def settings_of(kind: type[Any]) -> dict[str, Setting]:
    """The settings of one of the classes below, by name."""
    return {field.name: Setting(**field.metadata) for field in dataclasses.fields(kind)}


class _Settings:
    __slots__ = ()

    def _normalise(self, owner: str = "") -> None:
        for name, setting in settings_of(type(self)).items():
            object.__setattr__(self, name, setting.check(getattr(self, name), owner + name))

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


@dataclass(frozen=True, slots=True, init=False, repr=False, eq=False)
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

    keys: KeySource = _setting(REQUIRED, function(may_be_async=True))
    capacity: int = _setting(REQUIRED, count)
    error_rate: float = _setting(0.001, units.share)
    rebuild_every: float | None = _setting("1h", optional(positive_seconds), "seconds")

    def __init__(
        self,
        keys: KeySource,
        capacity: int,
        error_rate: float = 0.001,
        rebuild_every: Duration | None = "1h",
    ) -> None:
        given = (keys, capacity, error_rate, rebuild_every)
        for name, value in zip(settings_of(Bloom), given, strict=True):
            object.__setattr__(self, name, value)
        self._normalise("Bloom: ")
        sizing.check(self.capacity, self.error_rate)
        sizing.shape_for(self.capacity, self.error_rate)  # refuses a filter that is too large


def _count_or_auto(value: object, name: str) -> int | str:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    try:
        return count(value, name)
    except ConfigError as error:
        raise ConfigError(f'{error}; "auto" follows what the origin can take') from None


def _bloom(value: object, name: str) -> Bloom:
    if not isinstance(value, Bloom):
        raise units.refusal(name, "tiered.Bloom(keys, capacity) or a table of its settings", value)
    return value


# Each setting is declared once, below: what a caller may give, its default, and its check.


class _Address(TypedDict, total=False):
    url: Annotated[str, _setting(REQUIRED, urls.url)]
    prefix: Annotated[str, _setting("tiered", checks.prefix)]


class CacheOptions(TypedDict, total=False):
    """What `Cache` takes beside the URL and the prefix."""

    redis_timeout: Annotated[Duration, _setting(0.5, positive_seconds, "seconds")]
    coherence_window: Annotated[Duration, _setting(1.0, positive_seconds, "seconds")]
    recovery: Annotated[Duration, _setting("30s", seconds, "seconds")]
    enabled: Annotated[bool, _setting(True, flag)]
    redis: Annotated[Mapping[str, Any], _setting({}, checks.redis_options)]
    secret: Annotated[
        str | bytes | Sequence[str | bytes] | None, _setting(None, optional(checks.secrets))
    ]
    total_local_bytes: Annotated[int | str, _setting("1GiB", units.size, "bytes")]
    allow_drills: Annotated[bool, _setting(False, flag)]
    node_name: Annotated[str | None, _setting(None, optional(checks.label))]
    on_event: Annotated[Callable[[Any], object] | None, _setting(None, optional(function("event")))]


class ConfigOptions(_Address, CacheOptions, total=False):
    """What `Cache.from_config` takes."""


class _CommonOptions(TypedDict, total=False):
    enabled: Annotated[bool, _setting(True, flag)]
    tiers: Annotated[Tiers, _setting("both", choice("both", "local", "redis"))]
    ttl: Annotated[
        Duration | Callable[[Any], Duration | None] | None,
        _setting("5m", optional(checks.ttl), "seconds"),
    ]
    jitter: Annotated[float, _setting(0.1, functools.partial(units.share, zero=True))]
    absent_ttl: Annotated[Duration, _setting("30s", seconds, "seconds")]
    local_size: Annotated[int, _setting(10000, count)]
    local_bytes: Annotated[int | str, _setting("64MiB", units.size, "bytes")]
    local_ttl: Annotated[Duration | None, _setting(None, optional(positive_seconds), "seconds")]
    stale_ttl: Annotated[Duration | None, _setting("1h", optional(seconds), "seconds")]
    rebuild: Annotated[Rebuild, _setting("wait", choice("wait", "background"))]
    refresh_ahead: Annotated[float | None, _setting(None, optional(units.share))]
    soft_timeout: Annotated[Duration | None, _setting(None, optional(seconds), "seconds")]
    error_ttl: Annotated[Duration, _setting(0, seconds, "seconds")]
    stale_on: Annotated[Error | Sequence[Error], _setting((), checks.exceptions)]
    invalidate_again_after: Annotated[
        Duration | None, _setting(None, optional(positive_seconds), "seconds")
    ]
    max_load_time: Annotated[Duration, _setting("1m", positive_seconds, "seconds")]
    max_loads: Annotated[int | None, _setting(None, optional(count))]
    load_rate: Annotated[float | None, _setting(None, optional(checks.rate))]
    outage_max_loads: Annotated[
        int | Literal["auto"] | None, _setting("auto", optional(_count_or_auto))
    ]
    outage_refresh_rate: Annotated[float, _setting(20, functools.partial(checks.rate, zero=True))]
    queue_timeout: Annotated[Duration, _setting("10s", seconds, "seconds")]
    fallback: Annotated[
        Callable[[Any], Any] | None, _setting(None, optional(function("key", may_be_async=True)))
    ]
    audit: Annotated[float | str, _setting(0, checks.audit)]
    show_values: Annotated[bool, _setting(False, flag)]
    follow_reads: Annotated[bool, _setting(True, flag)]
    survive_restarts: Annotated[bool, _setting(False, flag)]
    vary_by: Annotated[Callable[[], Any] | None, _setting(None, optional(function()))]
    version: Annotated[str | int | None, _setting(None, optional(checks.version))]
    codec: Annotated[Any, _setting(None, optional(checks.codec))]
    copy: Annotated[bool, _setting(True, flag)]
    compress: Annotated[bool, _setting(False, flag)]
    bloom: Annotated[Bloom | None, _setting(None, optional(_bloom))]


class MemoOptions(_CommonOptions, total=False):
    """What `Cache.cached` takes: a namespace's settings but `tags`, of which it has its own."""

    type: Annotated[Any, _setting(None, optional(checks.annotation))]


class UntypedOptions(_CommonOptions, total=False):
    """A namespace's settings but `type`."""

    tags: Annotated[
        Callable[[Any, Any], Iterable[Any]] | None,
        _setting(None, optional(function("key", "value"))),
    ]


class NamespaceOptions(MemoOptions, UntypedOptions, total=False):
    """What `Cache.namespace` takes."""


def _with_fields_of(options: object) -> Callable[[type[S]], type[S]]:
    def make(kind: type[S]) -> type[S]:
        hints = get_type_hints(options, include_extras=True)
        kind.__annotations__ = hints
        for name, hint in hints.items():
            setattr(kind, name, hint.__metadata__[0])
        return dataclass(frozen=True, slots=True, repr=False, eq=False)(kind)

    return make


class _Declared(_Settings):
    __slots__ = ()

    if TYPE_CHECKING:

        def __init__(self, *settings: Any, **named: Any) -> None: ...

        def __getattr__(self, name: str) -> Any: ...


@_with_fields_of(ConfigOptions)
class CacheSettings(_Declared):
    """The settings of one node."""

    def __post_init__(self) -> None:
        self._normalise()


@_with_fields_of(NamespaceOptions)
class NamespaceSettings(_Declared):
    """The settings of one namespace."""

    def __post_init__(self) -> None:
        self._normalise()
        for conflict in conflicts({name: getattr(self, name) for name in settings_of(type(self))}):
            raise ConfigError(f"{conflict.feature} {conflict.reason}")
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


class Conflict(NamedTuple):
    """A feature that was asked for, and the setting that keeps it from ever working."""

    feature: str
    obstacle: str
    reason: str


def conflicts(values: Mapping[str, Any]) -> Iterator[Conflict]:
    """The senseless combinations among a namespace's normalised settings."""
    if values["ttl"] is None and values["refresh_ahead"] is not None:
        yield Conflict("refresh_ahead", "ttl", "is a share of the ttl, but ttl is None")
    if values["stale_ttl"] == 0:
        reason = "serves stale values, but stale_ttl is 0, which forbids them"
        if values["rebuild"] == "background":
            yield Conflict("rebuild", "stale_ttl", f'= "background" {reason}')
        if values["soft_timeout"] is not None:
            yield Conflict("soft_timeout", "stale_ttl", reason)
        if values["stale_on"]:
            yield Conflict("stale_on", "stale_ttl", reason)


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
        # Which text is secret is redis-py's to say, and changes: only what cannot be is shown.
        harmless = isinstance(value, int | float | None) and "pass" not in name
        return value if harmless else urls.MASK
    if name == "redis" and isinstance(value, Mapping):
        return {key: public(f"redis.{key}", each) for key, each in value.items()}
    if isinstance(value, Bloom):
        return describe(value)
    if name == "stale_on" and isinstance(value, tuple):
        return [name_of(each) for each in value]
    return value if isinstance(value, str | int | float | None) else name_of(value)
