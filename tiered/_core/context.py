"""Entries that vary by their caller's context, as HTTP's do with `Vary`.

A *variant* is named by its key's text and a suffix. Its input is the plain key, so whoever
invalidates that ends all variants, with no need to know that there are any.

A namespace with `vary_by` has variants only. In any other, an entry whose loader read a context
says so: its `context` is the suffix that its caller had. A reader that has the same one takes the
entry, and any other goes on to its own variant. Each context has a *label*, the same on all nodes.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from xxhash import xxh3_64_hexdigest

from tiered._base.interrupts import reraise_interrupt
from tiered._core import loads
from tiered._core.space import Space
from tiered._core.spaces import Spaces
from tiered._core.transactions import held_by
from tiered._keys.text import key_text

# No key's text has it.
SEPARATOR = "%@"
_LABEL = SEPARATOR + "%="
_DIGITS = 16
_VARIED = object()

Getter = Callable[[], Any]
# By label, the contexts that belong to the process and to no namespace.
AMBIENT: dict[str, Getter] = {}


def suffix_for(space: Space, spaces: Spaces, loader: object) -> str:
    """What follows each key's text in this call: "" for the plain key."""
    suffix = ""
    if vary_by := space.settings.vary_by:
        context = vary_by()
        try:
            suffix = SEPARATOR + key_text(context)
        except TypeError as error:
            raise TypeError(f"vary_by of namespace {space.name!r} gave no key: {error}") from None
    if spaces.read_hooks:
        held = None if loader is None else list(held_by(loader))
        for hooks in spaces.read_hooks:
            if (seen := hooks.context(space.name, held)) is not None:
                if not space.varies:
                    with spaces.lock:
                        space.begin_varying()
                suffix += SEPARATOR + key_text(seen) if seen else ""
    return suffix


def label_of(name: bytes) -> str:
    """For a `vary_by`, the name is the prefix of its namespace's entries."""
    return xxh3_64_hexdigest(name)


def note_read(space: Space) -> None:
    """The loaders around a call depend on its namespace's `vary_by`, if it has one."""
    if space.settings.vary_by and loads.LOADING.get():
        loads.varies_by(label_of(space.prefix), space.settings.vary_by)


def current(spaces: Spaces, text: str) -> str | None:
    """The caller's suffix for the contexts that the text names. None if the node lacks one."""
    getters = {}
    for part in text.split(_LABEL)[1:]:
        label = part[:_DIGITS]
        if (getter := spaces.contexts.get(label) or AMBIENT.get(label)) is None:
            return None
        getters[label] = getter
        if loads.LOADING.get():
            loads.varies_by(label, getter)
    return _suffix(getters)


def holds_for(spaces: Spaces, text: str) -> bool:
    """Whether the caller is in the contexts that a variant's name gives."""
    return text.endswith(current(spaces, text) or "")


def of_result(load: loads.Load, text: str) -> str:
    """The context of a key's entry: what the loader read beyond those in the entry's name."""
    own = load.space.settings.vary_by
    read = {
        label: getter
        for label, getter in sorted(load.contexts.items())
        if getter != own and _LABEL + label not in text
    }
    for label, getter in read.items():  # It may be of another cache's namespace.
        load.spaces.contexts.setdefault(label, getter)
    return load.caller.run(_suffix, read)


def seen_by(load: loads.Load) -> list[str]:
    """The contexts that a load depends on so far, in the order it met them, as they are now."""
    own = load.space.settings.vary_by
    getters = [*([own] if own else []), *load.contexts.values()]
    return [_suffix({"": getter}) for getter in getters]


def _suffix(getters: Mapping[str, Getter]) -> str:
    suffix = ""
    for label, getter in getters.items():
        try:
            suffix += _LABEL + label + key_text(getter())
        except Exception as error:  # There is no such context here: the loader sets one.
            reraise_interrupt(error)
            suffix += _LABEL + label + "%-"
    return suffix


def alias_in(suffix: str, alias: Hashable) -> Hashable:
    """The alias of a variant. A hit that has not asked for the context cannot find it."""
    return None if alias is None else (_VARIED, suffix, alias)


def plain(text: str) -> str:
    return text.partition(SEPARATOR)[0]
