"""Kinds for the user's own classes.

An instance is restored from its state. No constructor, validator or converter runs again, so
one that is not idempotent cannot change the value, and aliases play no part.
"""

import dataclasses
from collections.abc import Callable
from enum import Enum, Flag
from functools import partial
from sys import getsizeof
from types import MemberDescriptorType
from typing import Any

import msgspec

from tiered._values import classes
from tiered._values.kind import Copy, Kind, atom, faithful_text
from tiered._values.refusal import Refusal, name_of

_HASH_CACHE = "_attrs_cached_hash"  # a hash is wrong in any other process
_NOT_STATE = ("__dict__", "__weakref__", "__msgspec_cached_hash__")
_new = object.__new__
_COPY = """def copy(value):
    try:
        twin = blank(); {}return twin
    except AttributeError:  # a slot that is not set
        return build(copy_parts(split(value)))"""


def kind_of(cls: Any) -> Kind:
    """Raises for a model whose instances cannot come back the same."""
    if issubclass(cls, Enum):
        return _enum(cls)
    if classes.is_url(cls):
        return atom(cls, faithful_text, cls)
    if classes.is_named_tuple(cls):
        return _named_tuple(cls)
    if not classes.compares_by_value(cls):
        raise Refusal("compares by identity")
    return _pydantic(cls) if classes.is_pydantic(cls) else _instance(cls)


def _enum(cls: Any) -> Kind:
    members = cls.__members__

    def split(member: Any) -> Any:
        if members.get(member._name_) is member:
            return member._name_
        if isinstance(member, Flag):
            return member._value_
        raise Refusal(f"is not a declared member of {name_of(cls)}")

    def build(parts: Any) -> Any:
        return cls(parts) if type(parts) is int and issubclass(cls, Flag) else members[parts]

    return atom(cls, split, build)


def _named_tuple(cls: Any) -> Kind:
    def split(value: Any) -> list[Any]:
        if getattr(value, "__dict__", None):
            raise Refusal("is a named tuple with attributes of its own")
        return list(value)

    def build(parts: Any) -> Any:
        if type(parts) is not list or len(parts) != len(cls._fields):
            raise ValueError
        return tuple.__new__(cls, parts)

    return Kind(cls, split, build, frozen=not cls.__dictoffset__, fields=cls._fields)


def slots_of(cls: type) -> dict[str, Any]:
    return {
        name: slot
        for base in reversed(cls.__mro__)
        for name, slot in vars(base).items()
        if type(slot) is MemberDescriptorType and name not in _NOT_STATE
    }


def dict_setter(cls: type) -> Callable[[Any, Any], None]:
    owner = next(base for base in cls.__mro__ if "__dict__" in vars(base))
    return vars(owner)["__dict__"].__set__  # type: ignore[no-any-return]


def _caches(cls: type) -> bool:
    """Whether even a frozen instance gains attributes later, which callers would then share."""
    return any(
        type(item).__name__ == "cached_property"
        for base in cls.__mro__
        for item in vars(base).values()
    )


def refuse_excluded(value: Any) -> None:
    if name := classes.excluded_field(value):
        raise Refusal("is a field with exclude=True", place=f".{name}")


def _pydantic(cls: Any) -> Kind:
    slots = slots_of(cls)
    set_fields = slots.pop("__pydantic_fields_set__").__set__
    set_extra = slots.pop("__pydantic_extra__").__set__
    set_private = slots.pop("__pydantic_private__").__set__
    if slots:
        raise Refusal("is a pydantic model with __slots__ of its own")
    set_dict = dict_setter(cls)
    names = set(cls.model_fields)
    excludes = classes.excluded_fields(cls)

    def split(model: Any) -> dict[str, Any]:
        parts: dict[str, Any] = model.__dict__.copy()
        if excludes:
            refuse_excluded(model)
        if model.__pydantic_fields_set__ != names:
            parts["(unset)"] = tuple(sorted(names ^ model.__pydantic_fields_set__))
        if model.__pydantic_extra__ is not None:
            parts["(extra)"] = model.__pydantic_extra__
        if model.__pydantic_private__ is not None:
            parts["(private)"] = model.__pydantic_private__
        return parts

    def build(parts: dict[str, Any]) -> Any:
        model, unset = _new(cls), parts.pop("(unset)", ())
        set_fields(model, names ^ set(tuple.__iter__(unset)) if unset else names.copy())
        set_extra(model, dict.copy(parts.pop("(extra)")) if "(extra)" in parts else None)
        set_private(model, dict.copy(parts.pop("(private)")) if "(private)" in parts else None)
        set_dict(model, parts)
        return model

    def copier(copy_parts: Copy) -> Copy:
        def copy(model: Any) -> Any:
            if model.__pydantic_extra__ is not None or model.__pydantic_private__ is not None:
                return build(copy_parts(split(model)))
            twin = _new(cls)
            set_dict(twin, copy_parts(model.__dict__))
            set_fields(twin, model.__pydantic_fields_set__.copy())
            set_extra(twin, None)
            set_private(twin, None)
            return twin

        return copy

    frozen = bool(cls.model_config.get("frozen")) and not _caches(cls)
    extra = getsizeof(names.copy())  # for the fields that are set
    return Kind(cls, split, build, frozen, fields=tuple(names), copier=copier, extra_size=extra)


def _instance(cls: Any) -> Kind:
    """A dataclass, an attrs class or a Struct: state in slots, in a __dict__, or in both."""
    fields = classes.field_names(cls) or ()
    slots, is_struct = slots_of(cls), issubclass(cls, msgspec.Struct)
    blank = _blank_struct(cls) if is_struct else partial(_new, cls)
    blank()  # Raises for a subclass of a built-in type, whose state cannot be read.
    set_dict = dict_setter(cls) if cls.__dictoffset__ else None
    excludes = classes.excluded_fields(cls)
    setters = {name: slot.__set__ for name, slot in slots.items()}

    def split(value: Any) -> dict[str, Any]:
        parts: dict[str, Any] = {}
        if set_dict:
            parts = value.__dict__.copy()
            parts.pop("__orig_class__", None)  # left by Box[int](...), and no part of the value
        for name, slot in slots.items():
            try:
                parts[name] = slot.__get__(value)
            except AttributeError:
                if is_struct:  # A blank Struct has every field.
                    raise
        if _HASH_CACHE in parts:
            parts[_HASH_CACHE] = None
        if excludes:
            refuse_excluded(value)
        return parts

    def build(parts: dict[str, Any]) -> Any:
        value = blank()
        if set_dict is None:
            for name, item in parts.items():
                setters[name](value, item)
            return value
        if setters:
            for name in setters.keys() & parts:
                setters[name](value, parts.pop(name))
        set_dict(value, parts)
        return value

    def copier(copy_parts: Copy) -> Copy | None:
        """Straight-line code, as dataclasses write: several times quicker than a loop."""
        if set_dict and not slots:
            sources = {"__dict__": "copy_parts(value.__dict__)"}
        elif set_dict or copy_parts is not dict.copy or _HASH_CACHE in slots:
            return None
        elif is_struct:
            return msgspec.Struct.__copy__  # type: ignore[attr-defined,no-any-return]
        else:
            sources = {name: f"value.{name}" for name in slots}
        line = "twin.{} = {}; " if cls.__setattr__ is object.__setattr__ else "set_{}(twin, {}); "
        scope: Any = {f"set_{name}": setters.get(name, set_dict) for name in sources}
        scope.update(blank=blank, copy_parts=copy_parts, split=split, build=build)
        exec(_COPY.format("".join(map(line.format, sources, sources.values()))), scope)
        return scope["copy"]  # type: ignore[no-any-return]

    frozen = _is_frozen(cls) and not _caches(cls) and slots.keys() <= {*fields, _HASH_CACHE}
    return Kind(cls, split, build, frozen, fields=fields, copier=copier)


def _blank_struct(cls: Any) -> Callable[[], Any]:
    """Only its constructor makes a Struct, and that calls __post_init__: use a quiet subclass's."""
    quiet = cls
    if hasattr(cls, "__post_init__"):
        quiet = type(cls)(cls.__name__, (cls,), {"__post_init__": lambda _: None})
    # The lists make the collector track the template, and so its copies.
    template = quiet(**{name: [] for name in cls.__struct_fields__})
    vars(object)["__class__"].__set__(template, cls)
    return partial(msgspec.Struct.__copy__, template)  # type: ignore[attr-defined]


def _is_frozen(cls: Any) -> bool:
    if issubclass(cls, msgspec.Struct):
        return cls.__struct_config__.frozen and not cls.__struct_config__.dict
    if dataclasses.is_dataclass(cls):
        # A plain subclass of a frozen dataclass takes new attributes.
        return bool(getattr(vars(cls).get("__dataclass_params__"), "frozen", False))
    return getattr(cls.__setattr__, "__name__", "") == "_frozen_setattrs"
