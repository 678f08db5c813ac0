"""What sort of class is this? Asked without importing pydantic, attrs or an ORM."""

import dataclasses
import sys
from collections.abc import Callable
from enum import Enum
from functools import lru_cache
from typing import Any, TypeVar

import msgspec

from tiered._base.modules import loaded

T = TypeVar("T")


def by_class(function: Callable[[Any], T]) -> Callable[[type], T]:
    """Remembers the answers for the classes that were asked about last."""
    return lru_cache(maxsize=1024)(function)


def is_subclass(cls: type, module: str, name: str) -> bool:
    """A library that is not loaded has no subclasses."""
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and base in cls.__mro__


def named(base: type, module: str, qualname: str) -> list[Any]:
    """The classes of that name among a base and its subclasses. Nothing is imported."""
    found: Any = loaded(module, qualname)
    if issubclass(type(found), type):
        return [found] if base in found.__mro__ else []
    # A class that was defined in a function cannot be reached from its module.
    family = [base]
    seen: set[int] = set()
    for cls in family:
        children: list[type] = type.__subclasses__(cls)
        family += [child for child in children if id(child) not in seen]
        seen.update(map(id, children))
    return [cls for cls in family if cls.__qualname__ == qualname and cls.__module__ == module]


def is_pydantic(cls: type) -> bool:
    return is_subclass(cls, "pydantic.main", "BaseModel")


def is_url(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("pydantic", "pydantic_core") and hasattr(
        cls, "unicode_string"
    )


def is_secret(cls: type) -> bool:
    return hasattr(cls, "get_secret_value") or is_subclass(
        cls, "starlette.datastructures", "Secret"
    )


@by_class
def excluded_fields(cls: type) -> dict[str, Any]:
    """Those that pydantic keeps out of every serialized form, each with its default."""
    fields = getattr(cls, "__pydantic_fields__", {})
    return {name: field.default for name, field in fields.items() if field.exclude}


def excluded_field(value: Any) -> str | None:
    """The name of an excluded field that is set, which keeps the value out of Redis."""
    cls: type = type(value)
    for name, default in excluded_fields(cls).items():
        item = vars(value).get(name) if cls.__dictoffset__ else getattr(value, name, None)
        if item is not None and not (type(item) is type(default) and item == default):
            return name
    return None


def is_orm(cls: type) -> bool:
    return hasattr(cls, "_sa_class_manager") or is_subclass(cls, "django.db.models.base", "Model")


def compares_by_value(cls: Any) -> bool:
    if issubclass(cls, msgspec.Struct):
        return cls.__struct_config__.eq or "__eq__" in vars(cls)
    return any("__eq__" in vars(base) for base in cls.__mro__[:-1])


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def is_typed_dict(cls: type) -> bool:
    return issubclass(cls, dict) and hasattr(cls, "__required_keys__")


def is_model(cls: type) -> bool:
    """Whether declaring the class lets the default codec store it."""
    return issubclass(cls, Enum) or is_url(cls) or field_names(cls) is not None


def field_names(cls: Any) -> tuple[str, ...] | None:
    """The fields of a model, or None for any other class."""
    if issubclass(cls, msgspec.Struct):
        return tuple(getattr(cls, "__struct_fields__", ()))
    if is_pydantic(cls):
        return tuple(cls.model_fields)
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    if hasattr(cls, "__attrs_attrs__"):
        return tuple(field.name for field in cls.__attrs_attrs__)
    if is_named_tuple(cls):
        return tuple(cls._fields)
    return None
