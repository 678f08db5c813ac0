"""Pickles that notice a changed class. Plain ones would restore a model without its new field."""

import io
import pickle
from collections.abc import Callable, Iterable
from typing import Any

from msgspec.msgpack import Decoder, encode

from tiered._base.modules import loaded
from tiered._values import classes, labels
from tiered._values.format import Data
from tiered._values.limits import MAX_BYTES, too_large
from tiered._values.refusal import Unreadable

PROTOCOL = 5  # fixed, so that nodes on different Pythons read each other
_LABELLED = b"\xff"  # no opcode of pickle's. The labels and the pickle follow, in MessagePack.
_read = Decoder(tuple[list[labels.Label], memoryview]).decode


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


def with_labels(pickled: bytes, checked: Iterable[type]) -> bytes:
    """`loads` refuses the result where one of these classes has other fields."""
    names = list(map(labels.label_of, checked))
    return _LABELLED + encode((names, pickled)) if names else pickled


def dumps(value: Any) -> bytes:
    """Only models are checked."""
    pickler = Pickler()
    pickler.dump(value)
    return with_labels(pickler.file.getvalue(), filter(_is_named_model, pickler.met))


@classes.by_class
def _is_named_model(cls: type) -> bool:
    return (classes.is_orm(cls) or classes.field_names(cls) is not None) and labels.leads_back(cls)


def loads(data: Data, load: Callable[[Any], Any] = pickle.loads) -> tuple[Any, Data]:
    """The value, and the pickle without its labels."""
    names, pickled = _read(data[1:]) if data[:1] == _LABELLED else ([], data)
    value = load(pickled)  # first, since it imports the classes
    for module, qualname, shape in names:
        if isinstance(cls := loaded(module, qualname), type) and labels.label_of(cls)[2] != shape:
            raise Unreadable("a class that has other fields here")
    return value, pickled
