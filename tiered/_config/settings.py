"""Every setting, with its default and its check. An instance is always valid and normalised:
durations are seconds, sizes are bytes and words are in lower case."""

import dataclasses
import typing
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import NoneType
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypedDict, TypeVar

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


class Setting(NamedTuple):
    default: Any
    check: Check
    # "seconds", "bytes" or nothing.
    unit: str = ""


def settings_of(kind: type["_Settings"]) -> dict[str, Setting]:
    """The settings of one of the classes below, by name."""
    return kind._declared


class _Settings:
    __slots__ = ()
    _declared: ClassVar[dict[str, Setting]]

    def _normalise(self, owner: str = "") -> None:
        for name, setting in self._declared.items():
            object.__setattr__(self, name, setting.check(getattr(self, name), owner + name))

    def differences(self, other: Self) -> list[str]:
        """The settings that differ. A lambda that is evaluated again is still the same."""
        pairs = [(at, getattr(self, at), getattr(other, at)) for at in self._declared]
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

    keys: KeySource
    capacity: int
    error_rate: float = 0.001
    rebuild_every: Duration | None = "1h"

    _declared: ClassVar = {
        "keys": Setting(REQUIRED, function(may_be_async=True)),
        "capacity": Setting(REQUIRED, count),
        "error_rate": Setting(error_rate, units.share),
        "rebuild_every": Setting(rebuild_every, optional(positive_seconds), "seconds"),
    }

    def __post_init__(self) -> None:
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


# Each setting is declared once, below: its type, its default, and its check of what is not None.


class _Address(TypedDict, total=False):
    url: Annotated[str, REQUIRED, urls.url]
    prefix: Annotated[str, "tiered", checks.prefix]


class CacheOptions(TypedDict, total=False):
    """What `Cache` takes beside the URL and the prefix."""

    redis_timeout: Annotated[Duration, 0.5, positive_seconds]
    coherence_window: Annotated[Duration, 1.0, positive_seconds]
    recovery: Annotated[Duration, "30s", seconds]
    enabled: Annotated[bool, True, flag]
    redis: Annotated[Mapping[str, Any], {}, checks.redis_options]
    secret: Annotated[str | bytes | Sequence[str | bytes] | None, None, checks.secrets]
    total_local_bytes: Annotated[int | str, "1GiB", units.size]
    allow_drills: Annotated[bool, False, flag]
    node_name: Annotated[str | None, None, checks.label]
    on_event: Annotated[Callable[[Any], object] | None, None, function("event")]


class ConfigOptions(_Address, CacheOptions, total=False):
    """What `Cache.from_config` takes."""


class _CommonOptions(TypedDict, total=False):
    enabled: Annotated[bool, True, flag]
    tiers: Annotated[Tiers, "both", choice("both", "local", "redis")]
    ttl: Annotated[Duration | Callable[[Any], Duration | None] | None, "5m", checks.ttl]
    jitter: Annotated[float, 0.1, partial(units.share, zero=True)]
    absent_ttl: Annotated[Duration, "30s", seconds]
    local_size: Annotated[int, 10000, count]
    local_bytes: Annotated[int | str, "64MiB", units.size]
    local_ttl: Annotated[Duration | None, None, positive_seconds]
    stale_ttl: Annotated[Duration | None, "1h", seconds]
    rebuild: Annotated[Rebuild, "wait", choice("wait", "background")]
    refresh_ahead: Annotated[float | None, None, units.share]
    soft_timeout: Annotated[Duration | None, None, seconds]
    error_ttl: Annotated[Duration, 0, seconds]
    stale_on: Annotated[Error | Sequence[Error], (), checks.exceptions]
    invalidate_again_after: Annotated[Duration | None, None, positive_seconds]
    max_load_time: Annotated[Duration, "1m", positive_seconds]
    max_loads: Annotated[int | None, None, count]
    load_rate: Annotated[float | None, None, checks.rate]
    outage_max_loads: Annotated[int | Literal["auto"] | None, "auto", _count_or_auto]
    outage_refresh_rate: Annotated[float, 20, partial(checks.rate, zero=True)]
    queue_timeout: Annotated[Duration, "10s", seconds]
    fallback: Annotated[Callable[[Any], Any] | None, None, function("key", may_be_async=True)]
    audit: Annotated[float | str, 0, partial(units.share, zero=True, whole=True)]
    show_values: Annotated[bool, False, flag]
    follow_reads: Annotated[bool, True, flag]
    survive_restarts: Annotated[bool, False, flag]
    vary_by: Annotated[Callable[[], Any] | None, None, function()]
    version: Annotated[str | int | None, None, checks.version]
    codec: Annotated[Any, None, checks.codec]
    copy: Annotated[bool, True, flag]
    compress: Annotated[bool, False, flag]
    bloom: Annotated[Bloom | None, None, _bloom]


class MemoOptions(_CommonOptions, total=False):
    """What `Cache.cached` takes: a namespace's settings but `tags`, of which it has its own."""

    type: Annotated[Any, None, checks.annotation]


class UntypedOptions(_CommonOptions, total=False):
    """A namespace's settings but `type`."""

    tags: Annotated[Callable[[Any, Any], Iterable[Any]] | None, None, function("key", "value")]


class NamespaceOptions(MemoOptions, UntypedOptions, total=False):
    """What `Cache.namespace` takes."""


def _with_fields_of(options: object) -> Callable[[type[S]], type[S]]:
    """Makes a frozen dataclass with a field for each of the options."""
    times = dict.fromkeys((seconds, positive_seconds, checks.ttl), "seconds")

    def make(kind: type[S]) -> type[S]:
        kind.__annotations__, kind._declared = typing.get_type_hints(options), {}
        for name, hint in typing.get_type_hints(options, include_extras=True).items():
            given, default, check = typing.get_args(hint)
            unit = "bytes" if check is units.size else times.get(check, "")
            takes_none = default is None or NoneType in typing.get_args(given)
            kind._declared[name] = Setting(default, optional(check) if takes_none else check, unit)
            how: Any = {"default_factory": dict} if default == {} else {"default": default}
            setattr(kind, name, dataclasses.field(**how))
        return dataclass(frozen=True, slots=True, repr=False, eq=False)(kind)

    return make


class _Declared(_Settings):
    __slots__ = ()

    if typing.TYPE_CHECKING:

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
    return {name: public(name, getattr(settings, name)) for name in settings._declared}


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
        return [name_of(each) for each in value]
    return value if isinstance(value, str | int | float | None) else name_of(value)
