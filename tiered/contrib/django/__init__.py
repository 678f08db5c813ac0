"""Invalidates what a Django transaction changed, once it has committed."""

from importlib.util import find_spec

if not find_spec("django"):
    raise ImportError("tiered.contrib.django needs an extra: pip install 'tiered[django]'")

from tiered.contrib.django._invalidator import Invalidator

__all__ = ["Invalidator"]
