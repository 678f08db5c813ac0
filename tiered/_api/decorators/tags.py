"""The decorator's `tags=`: for its own calls, and for what other calls do with the same keys."""

from collections.abc import Callable
from typing import Any, NoReturn

from tiered._api.decorators.parameters import Options, Parameters, several
from tiered._base.interrupts import reraise_interrupt
from tiered._core.space import MAX_TAGS, tag_texts
from tiered._core.targets import ANY_TAG
from tiered._keys.text import ExactKey


class _Unknown:
    """Stands for an argument that the key does not tell. Any use of it raises."""

    def __getattribute__(self, *_: object) -> NoReturn:
        raise LookupError

    __repr__ = __bool__ = __eq__ = __hash__ = __getattribute__


def texts_of(tags: Any) -> tuple[str, ...]:
    if not (tags is None or isinstance(tags, tuple | list)):
        tags = [*several(tags, MAX_TAGS + 1)]
    return tag_texts(tags)


def by_key(parameters: Parameters, options: Options) -> Callable[[Any], tuple[str, ...]]:
    """The tags of a key's entry. If the key does not tell them, the entry goes with any tag."""
    hook = options.tags
    assert hook is not None
    passed = parameters.arguments_for("tags", hook)
    call = compile(f"(lambda *a, **k: (a, k))({passed})", "<tiered.cached>", "eval")
    names = [each.name for each in parameters.keyed]

    def tags(key: Any) -> tuple[str, ...]:
        arguments = {each.name: _Unknown() for each in parameters.all}
        try:
            if not (options.key or parameters.variadic or type(key) is ExactKey):
                arguments.update(zip(names, (key,) if parameters.single else key, strict=True))
            positional, named = eval(call, {}, arguments)
            return texts_of(hook(*positional, **named))
        except Exception as error:
            reraise_interrupt(error)
            return (ANY_TAG,)

    return tags
