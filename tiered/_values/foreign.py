"""Formats over a codec that knows nothing of tiered: JSON, SignedPickle or the user's own."""

from collections.abc import Callable
from sys import getsizeof
from typing import Any

import msgspec

from tiered._values import classes
from tiered._values.codecs import Codec, SignedPickle
from tiered._values.comparison import check_same, is_immutable
from tiered._values.declared import Declared
from tiered._values.format import Opener, Thaw, Unpacked
from tiered._values.limits import MAX_BYTES, MAX_DEPTH, MAX_MEMORY, too_deep, too_large
from tiered._values.memory import footprint
from tiered._values.refusal import Refusal, Unreadable, name_of

Written = tuple[bytes, bytes, object, Thaw | None, int]


class CodecFormat:
    """Every value is decoded and compared before it is stored. The recipe names the codec."""

    def __init__(self, codec: Codec, *, copy: bool) -> None:
        self._codec = codec
        self._copy = copy
        self.code = 2 if isinstance(codec, SignedPickle) else 3
        self._name = getattr(codec, "__name__", type(codec).__name__)
        self._recipe = ascii(self._name).encode()[:64]

    def write(self, value: Any) -> Written:
        body = _attempt(self._codec.encode, value, self._name)
        if type(body) is not bytes:
            raise Refusal(f"was encoded by {self._name} as {name_of(type(body))}, not as bytes.")
        if len(body) > MAX_BYTES:
            raise too_large()
        back = _attempt(self._codec.decode, body, self._name)
        _verify(value, back, f" from {self._name}. Change the value or the codec.")
        return self._recipe, body, *_hold(value, body, self._codec.decode, self._copy)

    def opener(self, recipe: bytes, same_type: bool) -> Opener:
        if recipe != self._recipe:
            raise Unreadable("another codec")
        return _opener(self._codec.decode, self._copy)


class JsonFormat:
    """The recipe says whether the text stands alone or needs the declared type to be read."""

    code = 1
    _PLAIN, _TYPED = b"plain", b"typed"
    _FIX = ' from codec="json". Declare its exact type, or use the default codec.'

    def __init__(self, declared: Declared, *, copy: bool) -> None:
        self._copy = copy
        self._encode = msgspec.json.Encoder(enc_hook=_dump_model).encode
        self._readers = {self._PLAIN: _bounded(msgspec.json.Decoder().decode)}
        for cls in declared.models:
            if classes.is_orm(cls):
                raise Refusal("is an ORM model, which JSON cannot restore", name_of(cls))
        try:
            typed = msgspec.json.Decoder(declared.hint, dec_hook=_load_model)
        except (TypeError, NameError) as error:
            raise Refusal(f'cannot be read from codec="json" ({error})', "the type") from None
        self._readers[self._TYPED] = _bounded(typed.decode)

    def write(self, value: Any) -> Written:
        _count_items(value, 0, {})
        body = _attempt(self._encode, value, "JSON")
        if len(body) > MAX_BYTES:
            raise too_large()
        recipe = self._PLAIN
        try:
            _verify(value, _attempt(self._readers[recipe], body, "JSON"), self._FIX)
        except Refusal:
            recipe = self._TYPED
            _verify(value, _attempt(self._readers[recipe], body, "JSON"), self._FIX)
        return recipe, body, *_hold(value, body, self._readers[recipe], self._copy)

    def opener(self, recipe: bytes, same_type: bool) -> Opener:
        if recipe == self._TYPED and not same_type:
            raise Unreadable("another type")
        return _opener(self._readers[recipe], self._copy)


def _attempt(step: Callable[[Any], Any], given: Any, codec: str) -> Any:
    try:
        return step(given)
    except (Refusal, RecursionError):
        raise
    except Exception as error:
        # The message may quote the value, so only its class is passed on.
        raise Refusal(
            f"of type {name_of(type(given))} made {codec} raise {name_of(type(error))}."
            " Change the value or the codec."
            if type(given) is not bytes
            else f"could not be read back: {codec} raised {name_of(type(error))}."
            " Change the value, its declared type or the codec."
        ) from None


def _verify(value: Any, back: Any, fix: str) -> None:
    try:
        check_same(value, back, {})
    except Refusal as refusal:
        refusal.reason += fix
        raise


def _hold(value: Any, body: bytes, decode: Thaw, copy: bool) -> tuple[object, Thaw | None, int]:
    if copy and not is_immutable(value):
        return body, decode, getsizeof(body)
    return value, None, footprint(value)


def _opener(decode: Thaw, copy: bool) -> Opener:
    def open_body(body: bytes) -> Unpacked:
        value = decode(body)
        return value, *_hold(value, body, decode, copy)

    return open_body


def _bounded(decode: Thaw) -> Thaw:
    def read(text: bytes) -> Any:
        if len(text) > MAX_MEMORY // 64:
            containers = text.count(b"[") + text.count(b"{")
            if 64 * containers + 32 * text.count(b",") > MAX_MEMORY:
                raise too_large()
        return decode(text)

    return read


def _count_items(value: Any, depth: int, counted: dict[int, int]) -> int:
    """Refuses a cycle or a blow-up of shared parts, which JSON would spell out without end."""
    if isinstance(value, str | bytes):
        return len(value) + 1
    if isinstance(value, int | float | None):
        return 1
    if id(value) not in counted:
        if depth >= MAX_DEPTH:
            raise too_deep()
        if isinstance(value, dict):
            members = [*value, *value.values()]
        elif isinstance(value, list | tuple | set | frozenset):
            members = list(value)
        else:
            members = [
                getattr(value, name, None) for name in classes.field_names(type(value)) or ()
            ]
        counted[id(value)] = 1 + sum([_count_items(item, depth + 1, counted) for item in members])
        if counted[id(value)] > MAX_BYTES:
            raise too_large()
    return counted[id(value)]


def _dump_model(value: Any) -> Any:
    if not classes.is_pydantic(type(value)):
        raise TypeError
    return msgspec.Raw(value.model_dump_json(by_alias=True, exclude_unset=True, warnings=False))


def _load_model(cls: Any, data: Any) -> Any:
    return cls.model_validate_json(msgspec.json.encode(data))
