"""Finds things by name in the modules that are loaded already."""

import sys


def loaded(module: str, qualname: str) -> object:
    """What has that name, or None. Nothing is imported."""
    found: object = sys.modules.get(module)
    try:
        for part in qualname.split("."):
            # Not getattr, which makes a lazy module import.
            found = object.__getattribute__(found, "__dict__")[part]
    except (AttributeError, KeyError):
        return None
    return found
