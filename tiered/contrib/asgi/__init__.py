"""Middleware for any ASGI application: a shared HTTP cache, and consistent reads."""

from tiered.contrib.asgi._consistent import Consistent
from tiered.contrib.asgi._middleware import HttpCache

__all__ = ["Consistent", "HttpCache"]
