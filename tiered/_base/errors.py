"""The exceptions that users can catch."""


class TieredError(Exception):
    """The base of tiered's own errors."""

    __module__ = "tiered"


class ConfigError(TieredError, ValueError):
    """A setting, a URL or a decorated function cannot work as given."""

    __module__ = "tiered"


class EncodeError(TieredError):
    """A value would not come back from the cache the same, so it is not stored."""

    __module__ = "tiered"


class Overloaded(TieredError):
    """The limits on loads would have held this one back for longer than `queue_timeout`."""

    __module__ = "tiered"


class Unreachable(TieredError):
    """The call needs Redis, and Redis is unreachable, too slow or full."""

    __module__ = "tiered"
