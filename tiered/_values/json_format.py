"""codec="json". The recipe says whether the text stands alone or needs the declared type."""

from itertools import accumulate
from typing import Any

import msgspec

from tiered._base.errors import ConfigError
from tiered._values import classes, limits
from tiered._values.declared import Declared
from tiered._values.foreign import TYPED, CodecFormat
from tiered._values.format import Thaw
from tiered._values.limits import CONTAINER, MAX_BYTES, MAX_DEPTH, MAX_ITEMS, too_deep, too_large
from tiered._values.refusal import name_of

CODE = 1
_LEVELS = [(byte in b"[{") - (byte in b"]}") for byte in range(256)]


def json_format(declared: Declared, *, copy: bool) -> CodecFormat:
    for cls in filter(classes.is_orm, declared.outermost + declared.models):
        raise ConfigError(f'codec="json" cannot cache {name_of(cls)}: it is an ORM model.')
    try:
        typed = msgspec.json.Decoder(declared.hint, dec_hook=_load_model)
    except (TypeError, NameError) as error:
        raise ConfigError(f'codec="json" cannot read this type: {error}') from None
    decoders = {b"plain": bounded(msgspec.json.decode), TYPED: bounded(typed.decode)}
    return CodecFormat(CODE, "JSON", _encode, decoders, declared.fingerprint, copy=copy)


def _encode(value: Any) -> bytes:
    _least_length(value, 0, {})
    return msgspec.json.encode(value, enc_hook=_dump_model)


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
