"""A payload as far as it can be read without the program's classes. No codec's code is run."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from tiered._base.interrupts import suppress_failure
from tiered._values import absence, compression
from tiered._values.exact import inspection, legend, standard
from tiered._values.exact.format import SIZE, ExactFormat
from tiered._values.fallback import Fallback
from tiered._values.format import FIXED_BYTES, VERSION, Data, Thaw
from tiered._values.json_format import CODE as JSON
from tiered._values.json_format import bounded
from tiered._values.kind import BUFFER, ENTITY, decoder


class Preview(NamedTuple):
    codec: str
    readable: bool = False
    value: Any = None


@dataclass(eq=False)
class Model:
    """Stands for an instance of a declared or registered class."""

    parts: Any

    def __repr__(self) -> str:
        return f"<model {self.parts!r}>"


def preview(payload: bytes) -> Preview:
    if len(payload) < FIXED_BYTES or payload[0] != VERSION:
        return Preview("unknown")
    _, end, code, compressed = payload[:4]
    if code == Fallback.code:
        return Preview("pickle")
    if code not in _READERS:
        return Preview(payload[FIXED_BYTES:end].decode(errors="replace").strip("'"))
    codec, read = _READERS[code]
    with suppress_failure():  # Whatever a damaged body makes a decoder raise.
        body = payload[end:]
        body = compression.decompress(body) if compressed else body
        if (recipe := payload[FIXED_BYTES:end]) not in legend.RECIPES:
            return Preview(codec, True, read(body))
        _, (_, *parts, _) = legend.split(recipe, memoryview(body)[SIZE.size :])
        states, value = (_exact(bytes(part)) for part in parts)
        numbered = {f"#{n}": state for n, state in enumerate(states)}
        return Preview(codec, True, {"value": value, **numbered} if states else value)
    return Preview(codec)


class _Builders(dict[int, Thaw]):
    def __missing__(self, code: int) -> Thaw:
        def build(parts: Any) -> Any:
            with suppress(KeyError, TypeError):  # It needs a class or a zone that is not here.
                return standard.KINDS[code].build(parts)
            return parts

        return build if 0 <= code < len(standard.KINDS) else Model


def _exact(body: Data) -> Any:
    inspection.inspect(body)
    return decoder(_Builders({ENTITY: lambda n: Model(f"#{n}"), BUFFER: lambda _: ...}))(body)


_READERS: dict[int, tuple[str, Thaw]] = {
    ExactFormat.code: ("default", lambda body: _exact(body[SIZE.size :])),
    JSON: ("json", bounded(msgspec.json.decode)),
    absence.CODE: ("raised", msgspec.msgpack.Decoder(tuple[str, str, list[str]]).decode),
}
