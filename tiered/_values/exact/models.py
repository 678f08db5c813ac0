"""Kinds for the user's own classes.

An instance is restored from its state. No constructor, validator or converter runs again, so
one that is not idempotent cannot change the value, and aliases play no part.
"""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, Flag
from functools import partial
from sys import getsizeof
from types import MemberDescriptorType
from typing import Any

import msgspec

from tiered._values import classes
from tiered._values.kind import Copy, Kind, faithful_text
from tiered._values.refusal import Refusal, name_of

_HASH_CACHE = "_attrs_cached_hash"  # a hash is wrong in any other process
_NOT_STATE = ("__dict__", "__weakref__", "__msgspec_cached_hash__")
_new = object.__new__


def kind_of(cls: Any) -> Kind:
    """Raises Refusal for a model whose instances cannot come back the same."""
    if issubclass(cls, Enum):
        return _enum(cls)
    if classes.is_url(cls):
        return _url(cls)
    if classes.is_named_tuple(cls):
        return _named_tuple(cls)
    if not classes.compares_by_value(cls):
        raise Refusal("compares by identity")
    if classes.is_pydantic(cls):
        return _pydantic(cls)
    return _instance(cls)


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

    return Kind(cls, split, build, frozen=True, atom=True)


def _url(cls: Any) -> Kind:
    return Kind(cls, faithful_text, cls, frozen=True, atom=True)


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


def _complete(parts: dict[str, Any], required: set[str]) -> dict[str, Any]:
    if not parts.keys() >= required:
        raise Refusal("lacks a field")
    return parts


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
        parts = _complete(model.__dict__.copy(), names)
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
        _complete(parts, names)
        model = _new(cls)
        unset, extra, private = (
            parts.pop("(unset)", ()),
            parts.pop("(extra)", None),
            parts.pop("(private)", None),
        )
        set_fields(model, names ^ set(tuple.__iter__(unset)) if unset else names.copy())
        set_extra(model, extra if extra is None else dict.copy(extra))
        set_private(model, private if private is None else dict.copy(private))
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
    slots = slots_of(cls)
    blank = _blank_maker(cls)
    set_dict = dict_setter(cls) if hasattr(cls, "__dict__") and cls.__dictoffset__ else None
    # A name that the class has too is a default or a descriptor, and need not be in the state.
    required = {name for name in fields if name in slots or not hasattr(cls, name)}
    required -= _fields_outside_init(cls)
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
                continue
        if _HASH_CACHE in parts:
            parts[_HASH_CACHE] = None
        if excludes:
            refuse_excluded(value)
        return _complete(parts, required)

    def build(parts: dict[str, Any]) -> Any:
        _complete(parts, required)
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
        if set_dict is not None and not slots:
            return _dict_copier(cls, blank, set_dict, copy_parts)
        if set_dict is None and copy_parts is dict.copy:
            if issubclass(cls, msgspec.Struct):
                return msgspec.Struct.__copy__  # type: ignore[attr-defined,no-any-return]
            if slots.keys() == required:
                return _slot_copier(cls, slots)
        return None

    frozen = _is_frozen(cls) and not _caches(cls) and slots.keys() <= {*fields, _HASH_CACHE}
    return Kind(cls, split, build, frozen, fields=fields, copier=copier)


def _dict_copier(
    cls: Any, blank: Callable[[], Any], set_dict: Callable[[Any, Any], None], copy_parts: Copy
) -> Copy:
    def copy_guarded(value: Any) -> Any:
        twin = blank()
        set_dict(twin, copy_parts(value.__dict__))
        return twin

    def copy(value: Any) -> Any:
        twin = _new(cls)
        twin.__dict__ = copy_parts(value.__dict__)
        return twin

    return copy if cls.__setattr__ is object.__setattr__ else copy_guarded


def _slot_copier(cls: Any, slots: dict[str, Any]) -> Copy:
    """Straight-line code, as dataclasses write: several times quicker than a loop."""
    scope = {"new": _new, "cls": cls, **{f"set_{name}": slots[name].__set__ for name in slots}}
    unguarded = cls.__setattr__ is object.__setattr__
    line = "twin.{0} = value.{0}" if unguarded else "set_{0}(twin, value.{0})"
    body = ["twin = new(cls)", *map(line.format, slots), "return twin"]
    exec("def copy(value):\n " + "\n ".join(body), scope)
    return scope["copy"]  # type: ignore[no-any-return]


def _blank_maker(cls: Any) -> Callable[[], Any]:
    """A function that makes an instance without running the user's code."""
    if not issubclass(cls, msgspec.Struct):
        with suppress(TypeError):
            _new(cls)
            return partial(_new, cls)
        if getattr(cls, "__abstractmethods__", None):
            return partial(_new, cls)  # never called: only its subclasses have instances
        raise Refusal("inherits from a built-in type, whose state cannot be read")
    # Only its constructor makes a Struct, and that calls __post_init__: borrow a quiet subclass's.
    quiet = cls
    if hasattr(cls, "__post_init__"):
        try:
            quiet = type(cls)(cls.__name__, (cls,), {"__post_init__": lambda _: None})
        except TypeError:
            raise Refusal("is a Struct with __post_init__ that allows no subclass") from None
    # The lists make the collector track the template, and so its copies.
    template = quiet(**{name: [] for name in cls.__struct_fields__})
    vars(object)["__class__"].__set__(template, cls)
    return partial(msgspec.Struct.__copy__, template)  # type: ignore[attr-defined]


def _fields_outside_init(cls: Any) -> set[str]:
    if dataclasses.is_dataclass(cls):
        return {field.name for field in dataclasses.fields(cls) if not field.init}
    return {field.name for field in getattr(cls, "__attrs_attrs__", ()) if not field.init}


def _is_frozen(cls: Any) -> bool:
    if issubclass(cls, msgspec.Struct):
        return cls.__struct_config__.frozen and not cls.__struct_config__.dict
    if dataclasses.is_dataclass(cls):
        # A plain subclass of a frozen dataclass takes new attributes.
        return bool(getattr(vars(cls).get("__dataclass_params__"), "frozen", False))
    return getattr(cls.__setattr__, "__name__", "") == "_frozen_setattrs"
