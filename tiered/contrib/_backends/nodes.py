"""From a backend's options to a node. All backends of a process with equal ones share it."""

from collections.abc import Sequence
from typing import Any

from tiered._api.cache import Cache
from tiered._integration import KeyValues, Node
from tiered.contrib._backends.options import BackendOptions
from tiered.contrib._backends.sealing import Sealed

_OPEN: list[tuple[object, Cache, Sealed]] = []


def check(options: BackendOptions) -> None:
    """Validates the options with no I/O, for a framework whose secret is not known yet."""
    with options.blaming():
        url, settings, own = options.split()
        Cache(url, **settings).namespace("check", **own)


def open_values(options: BackendOptions, name: str, secrets: Sequence[object]) -> KeyValues:
    """With no `secrets` anyone can sign, so the caller must keep to `UnsignedPickles`."""
    # Django's may be lazy text, and a settings loader turns digits into a number.
    keys = [each if isinstance(each, bytes) else str(each) for each in secrets]
    with options.blaming():
        identity = (*options.split(), keys)
        url, settings, own, _ = identity
        while not (found := _find(identity)):
            # Racing threads may each add a Cache. All use the first, and the others never
            # start. The secret is for the namespaces that a program opens on the backend's node.
            cache = Cache(url, secret=[each for each in keys if each.strip()], **settings)
            _OPEN.append((identity, cache, Sealed(keys or [b""])))
        _, cache, codec = found
        given: Any = {"stale_ttl": None, **own, "codec": codec}
        return KeyValues(cache, cache._namespaces.get(name) or cache.namespace(name, **given))


def _find(identity: object) -> tuple[object, Cache, Sealed] | None:
    return next((e for e in _OPEN if e[0] == identity and not Node(e[1]).closed), None)
