"""The way in for users' own types."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from tiered._base.errors import ConfigError
from tiered._values.refusal import Refusal, name_of

T = TypeVar("T")


def register_type(
    cls: type[T],
    split: Callable[[T], Any],
    build: Callable[[Any], T] | None = None,
    *,
    immutable: bool = False,
    version: int | str = 1,
) -> None:
    """Teach the default codec a class, in every namespace of this process.

    `split` gives an instance's contents as anything that can be cached, and `build` makes an equal
    instance from them. Without `build`, every caller gets what `split` gave. Callers share one
    `immutable` instance if its contents are immutable too. An entry of another `version` is a miss.

    Register it before a namespace declares it. Subclasses are not included. What `build` gets comes
    from Redis, so it must not run or import anything that it names.
    """
    # Imported here to keep `import tiered` quick.
    from tiered._values import labels, registry
    from tiered._values.exact.standard import LISTED
    from tiered._values.kind import Kind

    if not (isinstance(cls, type) and callable(split) and (build is None or callable(build))):
        raise ConfigError("register_type takes a class, a split function and a build function.")
    if cls in LISTED:
        raise ConfigError(f"{name_of(cls)} is built into the default codec, and cannot be changed.")

    def rebuild(parts: list[Any]) -> T:
        assert build
        value = build(parts[0])
        if type(value) is not cls:
            raise Refusal(f"holds a {name_of(cls)}, whose build gives a {name_of(type(value))}")
        return value

    def parts(value: T) -> list[Any]:
        return [split(value)]

    # In a value that is pickled as a whole, an instance still goes by `split`.
    def reduce(value: T) -> tuple[Any, ...]:
        if build is None:
            return operator.getitem, (parts(value), 0)
        return labels.build, (labels.label_of(cls), parts(value))

    registry.load_adapters()  # first, so that this overrules them
    registry.add(
        Kind(cls, parts, rebuild, immutable, shape=str(version), opaque=True, reduce=reduce)
        if build
        else Kind(cls, convert=split, inexact=True, reduce=reduce)
    )
