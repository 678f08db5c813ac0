"""Pickles that notice a changed model. Plain ones would restore it without its new field."""

import io
import pickle
from typing import Any

import msgspec

from tiered._values import classes, labels
from tiered._values.limits import MAX_BYTES, too_large

PROTOCOL = 5  # fixed, so that nodes on different Pythons read each other
_LABELLED = b"\xff"  # no opcode of pickle's. The labels and the pickle follow, in MessagePack.
_read = msgspec.msgpack.Decoder(tuple[list[labels.Label], memoryview]).decode


class _LimitedFile(io.BytesIO):
    def write(self, data: Any, /) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_BYTES:
            raise too_large()
        return super().write(data)


class Pickler(pickle.Pickler):
    """For one value. Notes the class of each object in it, except the built-in ones."""

    def __init__(self) -> None:
        self.file = _LimitedFile()
        self.met: dict[type, Any] = {}
        super().__init__(self.file, PROTOCOL)

    def reducer_override(self, value: Any) -> Any:
        self.met[type(value)] = None
        return NotImplemented


@classes.by_class
def _needs_label(cls: type) -> bool:
    is_model = classes.is_orm(cls) or classes.field_names(cls) is not None
    return is_model and labels.leads_back(cls)


def dumps(value: Any) -> bytes:
    pickler = Pickler()
    pickler.dump(value)
    if models := [labels.label_of(cls) for cls in pickler.met if _needs_label(cls)]:
        return _LABELLED + msgspec.msgpack.encode((models, pickler.file.getbuffer()))
    return pickler.file.getvalue()


def loads(data: memoryview) -> Any:
    models, pickled = _read(data[1:]) if data[:1] == _LABELLED else ([], data)
    value = pickle.loads(pickled)  # first, since it imports the models
    for label in models:
        labels.find(label)
    return value
