"""codec="json". The recipe says whether the text stands alone or needs the declared type."""

from functools import partial
from itertools import accumulate
from typing import Any

import msgspec

from tiered._base.errors import ConfigError
from tiered._values import classes, foreign, limits
from tiered._values.declared import Declared
from tiered._values.format import Opener, Packed, Thaw, header
from tiered._values.limits import CONTAINER, MAX_BYTES, MAX_DEPTH, MAX_ITEMS, too_deep, too_large
from tiered._values.refusal import Refusal, Unreadable, name_of

_PLAIN, _TYPED = b"plain", b"typed"
_FIX = "Declare its exact type, or use the default codec"
_LEVELS = [(byte in b"[{") - (byte in b"]}") for byte in range(256)]


class JsonFormat:
    code = 1

    def __init__(self, declared: Declared, *, copy: bool) -> None:
        for cls in filter(classes.is_orm, declared.outermost + declared.models):
            raise ConfigError(f'codec="json" cannot cache {name_of(cls)}: it is an ORM model.')
        try:
            typed = msgspec.json.Decoder(declared.hint, dec_hook=_load_model)
        except (TypeError, NameError) as error:
            raise ConfigError(f'codec="json" cannot read this type: {error}') from None
        self._header = partial(header, self.code, declared.fingerprint)
        self._copy = copy
        self._encode = msgspec.json.Encoder(enc_hook=_dump_model).encode
        self._readers = {_PLAIN: bounded(msgspec.json.decode), _TYPED: bounded(typed.decode)}

    def write(self, value: Any) -> Packed:
        _least_length(value, 0, {})
        body = foreign.encoded(value, self._encode, "JSON")

        def read_back(recipe: bytes) -> Packed:
            held = foreign.verify(value, body, self._readers[recipe], self._copy, "JSON", _FIX)
            return self._header(recipe) + body, *held

        try:
            return read_back(_PLAIN)
        except Refusal:
            return read_back(_TYPED)

    def opener(self, recipe: bytes, same_type: bool) -> Opener:
        if recipe == _TYPED and not same_type:
            raise Unreadable("another type")
        return foreign.opener_for(self._readers[recipe], self._copy)


def bounded(decode: Thaw) -> Thaw:
    def read(text: bytes) -> Any:
        if len(text) > limits.HARMLESS:
            _inspect(text)
        return decode(text)

    return read


def _inspect(text: bytes) -> None:
    """Raises if the items are too many or too deep."""
    if len(text) * CONTAINER > MAX_ITEMS:
        containers = text.count(b"[") + text.count(b"{")
        if CONTAINER * containers + text.count(b",") > MAX_ITEMS:
            raise too_large()
    if not limits.stack_is_guarded():
        unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        outside_strings = b"".join(unescaped.split(b'"')[::2])
        if max(accumulate(map(_LEVELS.__getitem__, outside_strings), initial=0)) > MAX_DEPTH:
            raise too_deep()


def _least_length(value: Any, depth: int, counted: dict[int, int]) -> int:
    """Refuses a cycle or a blow-up of shared parts, which JSON would spell out without end."""
    if isinstance(value, str | bytes):
        return len(value) + 1
    if isinstance(value, dict):
        members = [*value, *value.values()]
    elif isinstance(value, list | tuple | set | frozenset):
        members = list(value)
    elif isinstance(value, int | float) or not (names := classes.field_names(type(value))):
        return 1
    else:
        members = [getattr(value, name, None) for name in names]
    if depth >= MAX_DEPTH:
        raise too_deep()
    length = 1
    for item in members:
        if id(item) not in counted:
            counted[id(item)] = _least_length(item, depth + 1, counted)
        length += counted[id(item)]
    if length > MAX_BYTES:
        raise too_large()
    return length


def _dump_model(value: Any) -> Any:
    if not classes.is_pydantic(type(value)):
        raise TypeError
    return msgspec.Raw(value.model_dump_json(by_alias=True, exclude_unset=True, warnings=False))


def _load_model(cls: Any, data: Any) -> Any:
    return cls.model_validate_json(msgspec.json.encode(data))
