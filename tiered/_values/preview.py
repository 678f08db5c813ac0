"""A payload as far as it can be read without the program's classes. No codec's code is run."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from tiered._values import compression
from tiered._values.coder import FIXED_BYTES, VERSION
from tiered._values.exact import inspection, standard
from tiered._values.exact.format import SIZE, ExactFormat
from tiered._values.exact.kind import FIRST_MODEL, OVERFLOW
from tiered._values.json_format import JsonFormat, bounded


class Preview(NamedTuple):
    codec: str
    readable: bool = False
    value: Any = None


@dataclass(eq=False)
class Model:
    """Stands for an instance of a declared class, whose name is not stored."""

    parts: Any

    def __repr__(self) -> str:
        return f"<model {self.parts!r}>"


def preview(payload: bytes) -> Preview:
    if len(payload) < FIXED_BYTES or payload[0] != VERSION:
        return Preview("unknown")
    _, end, code, compressed = payload[:4]
    if code not in (ExactFormat.code, JsonFormat.code):
        return Preview(payload[FIXED_BYTES:end].decode(errors="replace").strip("'"))
    codec, read = ("default", _exact) if code == ExactFormat.code else ("json", _json)
    try:
        body = payload[end:]
        return Preview(codec, True, read(compression.decompress(body) if compressed else body))
    except Exception:  # Whatever a damaged body makes a decoder raise.
        return Preview(codec)


_json = bounded(msgspec.json.decode)


def _exact(body: bytes) -> Any:
    def build(code: int, data: memoryview) -> Any:
        parts = read(data)
        if code == OVERFLOW:
            code, parts = parts
        if code >= FIRST_MODEL:
            return Model(parts)
        try:
            return standard.KINDS[code].build(parts)
        except (KeyError, TypeError):  # It needs pydantic, or a zone that this machine lacks.
            return parts

    read = msgspec.msgpack.Decoder(ext_hook=build).decode
    data = body[SIZE.size :]
    inspection.inspect(data)
    return read(data)
