"""Names for the functions, classes and codecs in settings."""

import functools
import types
import typing


def name_of(thing: object) -> str:
    """A name that is the same in every process and holds none of the thing's data."""
    if isinstance(thing, functools.partial):
        return name_of(thing.func)
    if isinstance(thing, list):
        return f"[{', '.join(map(name_of, thing))}]"
    if thing is None or thing is types.NoneType:
        return "None"
    if thing is ... or isinstance(thing, str | int):
        return repr(thing)
    origin, arguments = typing.get_origin(thing), typing.get_args(thing)
    if origin in (typing.Union, types.UnionType):
        return " | ".join(sorted(map(name_of, arguments)))
    if origin is not None:
        return name_of(origin) + name_of(list(arguments))
    if isinstance(thing, types.ModuleType):
        return thing.__name__
    named = thing if isinstance(getattr(thing, "__qualname__", None), str) else type(thing)
    module = getattr(named, "__module__", None) or "builtins"
    qualified: str = getattr(named, "__qualname__")  # noqa: B009
    if module == "builtins":
        return qualified
    # multiprocessing runs the main script under another name in the processes that it spawns.
    return f"{module.replace('__mp_main__', '__main__')}:{qualified}"
