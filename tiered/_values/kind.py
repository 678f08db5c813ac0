"""How one class is taken apart and put together again."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from msgspec.msgpack import Decoder, Encoder, Ext

from tiered._values.refusal import Refusal

Copy = Callable[[Any], Any]

# MessagePack has 128 extension codes. The standard kinds come first, then a legend's, then the
# declared models. A kind whose number is out of range is written as OVERFLOW: [number, parts].
BUFFER = 46
ENTITY = 47
_FIRST_LABELLED = 48
FIRST_MODEL = 64
OVERFLOW = 127

encode = Encoder().encode


def labelled_number(place: int) -> int:
    return _FIRST_LABELLED + place if _FIRST_LABELLED + place < FIRST_MODEL else -place


def extension(number: int, parts: Any) -> Ext:
    if not 0 <= number < OVERFLOW:
        number, parts = OVERFLOW, [number, parts]
    return Ext(number, encode(parts))


def extensions(number: int, parts: list[Any]) -> list[Ext]:
    if 0 <= number < OVERFLOW:
        return list(map(Ext, repeat(number), map(encode, parts)))
    return list(map(extension, repeat(number), parts))


@dataclass(frozen=True, slots=True)
class Cells:
    """An array's contents among a kind's parts: a list of objects, or a view of large bytes."""

    data: list[Any] | memoryview


def decoder(builders: Mapping[int, Copy]) -> Copy:
    def build(code: int, data: memoryview) -> Any:
        if code == OVERFLOW:
            code, parts = read(data)
            return builders[code](parts)
        return builders[code](read(data))

    read = Decoder(ext_hook=build).decode
    return read


def faithful_text(value: Any) -> str:
    """A split for a path or a URL, which its own parser may take differently a second time."""
    text = str(value)
    if type(value)(text) != value:
        raise Refusal("changes when it is parsed again")
    return text


@dataclass(frozen=True, slots=True)
class Kind:
    cls: type
    split: Any = None
    """A list or dict of the contents. Raises Refusal for an instance that cannot be stored."""
    build: Any = None
    """The reverse of split. Its input is untrusted: it may raise, but must not run long."""
    frozen: bool = False
    """Whether callers may share an instance whose contents are immutable."""
    atom: bool = False
    """The parts only encode the value, as a date's ordinal does, and are not members of it."""
    fields: tuple[str, ...] | None = None
    """For a model, whose parts are attributes."""
    copier: Callable[[Copy], Copy | None] | None = None
    """Given a function that copies the parts, one that is quicker than split, copy and build."""

    extra_size: int = 0
    """The bytes that a model holds apart from its parts."""

    # The rest is for the kinds in the registry.
    shape: str = ""
    """Text that changes when old parts no longer fit the class."""
    convert: Copy | None = None
    """Gives the plain equivalent to store instead, or the instance itself if it is to be split."""
    inexact: bool = False
    """A copy differs from the original, so a loader's caller gets a copy too."""
    opaque: bool = False
    """`build` may look into its parts, so an entity among them cannot be left as an index."""
    reduce: Copy | None = None
    """Stands in for `__reduce__` in a value that is pickled."""
    blank: Callable[[], Any] | None = None
    """Makes an empty ORM instance. It is filled later, since it may be among its own parts."""
    fill: Callable[[Any, Any, dict[Any, Any]], Callable[[], None] | None] | None = None
    """Gets a blank instance, its parts, and a dict that the instances of one copy share. It may
    return a function to call once all of them are filled."""


def atom(cls: type, split: Copy, build: Copy, shape: str = "") -> Kind:
    """An immutable type."""
    return Kind(cls, split, build, frozen=True, atom=True, shape=shape)
