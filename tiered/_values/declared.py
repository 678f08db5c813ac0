"""What an annotation says: the models that may appear, and a fingerprint of their shape."""

import sys
import typing
from collections import abc
from enum import Enum
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, get_args, get_origin

import xxhash

from tiered._base.interrupts import suppress_failure
from tiered._values import classes
from tiered._values.frames import enclosing_frames
from tiered._values.refusal import name_of

UNDECLARED = bytes(8)
_WRAPPERS = {"Annotated", "Final", "Required", "NotRequired", "ReadOnly"}
_PLAIN = (str, int, float, bytes, bool, NoneType)


class Declared:
    """A namespace's `type`, read once."""

    def __init__(self, hint: Any) -> None:
        self.hint = Any if hint is None else hint
        self.outermost: list[type] = []  # the classes named outside any model's fields
        self._shapes: dict[type, str] = {}
        self._known: dict[str, Any] = {}
        self._aliases: list[Any] = []
        options = sorted(self._options(self.hint, outer=True) - {"NoneType"})
        order = sorted(self._shapes, key=lambda cls: (self._shapes[cls], name_of(cls)))
        self.models = [cls for cls in order if not classes.is_typed_dict(cls)]
        text = "\n".join([*options, *(self._shapes[cls] for cls in order)])
        self.fingerprint = (
            UNDECLARED if options == ["Any"] else xxhash.xxh3_64_digest(ascii(text).encode())
        )

    def _describe(self, hint: Any, outer: bool) -> str:
        return "|".join(sorted(self._options(hint, outer)))

    def _options(self, hint: Any, outer: bool) -> set[str]:
        """The members of a union as text that is the same in every process."""
        hint = bare(hint)
        origin, args = get_origin(hint), get_args(hint)
        if origin in (typing.Union, UnionType):
            return {option for arg in args for option in self._options(arg, outer)}
        if origin is typing.Literal:
            return {self._literal(arg) for arg in args}
        if isinstance(hint, typing.TypeVar):
            bounds = hint.__constraints__ or [hint.__bound__ or Any]
            return {option for bound in bounds for option in self._options(bound, outer=False)}
        if _is_alias(origin or hint):
            return self._alias(origin or hint, args, outer)
        if isinstance(hint, str | typing.ForwardRef):
            return {f"?{getattr(hint, '__forward_arg__', hint)}"}
        cls = origin or hint
        if cls in (Any, object) or not isinstance(cls, type):
            return {"..." if hint is ... else "Any"}
        if outer:
            self.outermost.append(cls)
        self._meet(cls)
        inner = ",".join(self._describe(arg, outer) for arg in args)
        return {f"{cls.__name__}[{inner}]" if inner else cls.__name__}

    def _literal(self, value: Any) -> str:
        if isinstance(value, Enum):
            self._meet(type(value))
            return f"{type(value).__name__}.{value.name}"
        return "NoneType" if value is None else repr(value)

    def _alias(self, alias: Any, args: tuple[Any, ...], outer: bool) -> set[str]:
        """A `type X = ...` statement, which may refer to itself."""
        if alias in self._aliases:
            return {alias.__name__}
        self._aliases.append(alias)
        options = self._options(alias.__value__, outer)
        self._aliases.pop()
        return options | {f"[{self._describe(arg, outer)}]" for arg in args}

    def _meet(self, cls: type) -> None:
        if cls in self._shapes or not (classes.is_model(cls) or classes.is_typed_dict(cls)):
            return
        self._shapes[cls] = ""  # a recursive model meets itself
        self._known[cls.__name__] = cls
        if issubclass(cls, Enum):
            parts = sorted(
                f"{name}={member.value!r}" if type(member.value) in _PLAIN else name
                for name, member in cls.__members__.items()
            )
        else:
            hints = field_hints(cls, self._known)
            parts = [f"{name}:{self._describe(hint, outer=False)}" for name, hint in hints.items()]
        self._shapes[cls] = f"{cls.__name__}({','.join(parts)})"
        if classes.is_pydantic(cls):
            # Page[Item] is a class of its own, yet a function so annotated may return a Page.
            self._meet(getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls)

    def admits(self, value: object) -> bool:
        """Whether a value that was written under another annotation fits this one."""
        return type(value) is self.hint or _fits(value, self.hint)


def _is_alias(hint: Any) -> bool:
    return type(hint).__name__ == "TypeAliasType"


def bare(hint: Any) -> Any:
    """The hint without Annotated, NewType and the like, which leave no trace in a value."""
    while True:
        origin = get_origin(hint)
        if origin is typing.Annotated or getattr(origin, "_name", None) in _WRAPPERS:
            hint = get_args(hint)[0]
        elif isinstance(hint, typing.NewType):
            hint = hint.__supertype__
        else:
            return NoneType if hint is None else hint


def field_hints(cls: Any, known: dict[str, Any]) -> dict[str, Any]:
    """Each field's annotation. One that cannot be resolved stays text and spoils no other."""
    if classes.is_url(cls):
        return {}
    names = classes.field_names(cls)
    hints = dict.fromkeys(_annotations(cls) if names is None else names, Any)
    hints.update(dict.fromkeys(getattr(cls, "__private_attributes__", ()), Any))
    for field in getattr(cls, "__attrs_attrs__", ()):
        hints[field.name] = field.type or Any
    for base in reversed(cls.__mro__):
        for name, hint in _annotations(base).items():
            if name in hints:
                hints[name] = _resolve(hint, base, known)
    if names and classes.is_pydantic(cls):
        cls.model_rebuild(raise_errors=False, _parent_namespace_depth=0)
        for name, field in cls.model_fields.items():
            hints[name] = _resolve(field.annotation, cls, known)
    # class Users(Page[User]) names User nowhere else.
    for base in cls.__mro__:
        for generic in vars(base).get("__orig_bases__", ()):
            for position, arg in enumerate(get_args(generic)):
                hints[f"{get_origin(generic).__name__}[{position}]"] = _resolve(arg, base, known)
    return hints


def _annotations(cls: type) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)
    annotations = vars(cls).get("__annotations__")
    return annotations if isinstance(annotations, dict) else {}


def _resolve(hint: Any, owner: type, known: dict[str, Any]) -> Any:
    module = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    nested = {name: item for name, item in vars(owner).items() if isinstance(item, type)}
    parameters = {item.__name__: item for item in getattr(owner, "__type_params__", ())}
    names = known | module | _neighbours(owner, module) | nested | parameters
    names[owner.__name__] = owner
    holder = SimpleNamespace(__annotations__={"field": hint})
    with suppress_failure():
        return typing.get_type_hints(holder, {}, names)["field"]
    return hint


def _neighbours(cls: type, module: dict[str, Any]) -> dict[str, Any]:
    """The classes that were defined beside a local class, while their function still runs."""
    if "<locals>" not in cls.__qualname__:
        return {}
    frames = reversed(enclosing_frames(cls.__qualname__, module))
    return {k: v for frame in frames for k, v in frame.f_locals.items() if isinstance(v, type)}


def _fits(value: Any, hint: Any) -> bool:
    hint = bare(hint)
    origin, args = get_origin(hint), get_args(hint)
    if origin in (typing.Union, UnionType):
        return any(_fits(value, arg) for arg in args)
    if origin is typing.Literal:
        return any(type(value) is type(arg) and value == arg for arg in args)
    if _is_alias(origin or hint):
        return _fits(value, (origin or hint).__value__)
    cls = origin or hint
    if cls is Any or not isinstance(cls, type) or getattr(cls, "_is_protocol", False):
        return True
    if classes.is_typed_dict(cls):
        hints = _typed_dict_hints(cls)
        return (
            isinstance(value, dict)
            and cls.__required_keys__ <= value.keys() <= hints.keys()  # type: ignore[attr-defined]
            and all(_fits(item, hints[name]) for name, item in value.items())
        )
    if not isinstance(value, (int, float) if cls is float else cls):
        return False
    if not args or cls.__module__.partition(".")[0] not in sys.stdlib_module_names:
        return True  # a library's generic: the meaning of its arguments is unknown
    if isinstance(value, abc.Mapping) and len(args) == 2:
        return all(_fits(key, args[0]) and _fits(item, args[1]) for key, item in value.items())
    if isinstance(value, tuple) and cls is tuple and args[-1] is not ...:
        return len(value) == len(args) and all(map(_fits, value, args))
    if isinstance(value, abc.Iterable):
        items = value[:1] if isinstance(value, range) else value
        return all(_fits(item, args[0]) for item in items)
    return True


_typed_dict_hints = classes.by_class(lambda cls: field_hints(cls, {}))
