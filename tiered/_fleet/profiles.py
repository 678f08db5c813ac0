"""A node's profile: its settings, as operators see them.

A program may open a namespace for each tenant. So that the profile stays small and seldom changes,
it leaves out a namespace that has the same settings as one that it names.
"""

from typing import Any

import msgspec
from xxhash import xxh3_128_hexdigest

from tiered._config.naming import name_of
from tiered._config.settings import CacheSettings, describe
from tiered._core.space import Space
from tiered._fleet import messages
from tiered._fleet.messages import Profile

# The prefix of the payloads that a namespace reads, if it has a version.
STORED_VERSION = "stored_version"
# Whether its cached function has arguments that are in Redis only as digests.
HAS_SECRETS = "has_secrets"
# The other cache settings are the node's own: its name, its hook and its way to Redis.
_SHARED_SETTINGS = ("redis_timeout", "coherence_window", "recovery", "enabled")
# A profile names the first 32 namespaces, then only those with new settings, up to 512.
_ALWAYS_NAMED, _MOST_NAMED = 32, 512


def _settings(space: Space) -> dict[str, Any]:
    """`type` is left out unless it is declared, which a node that only writes may not do."""
    settings, declared = describe(space.settings), space.coder.declared
    del settings["type"]
    settings[HAS_SECRETS] = space.has_secrets
    if declared.hint is not Any:
        fields = f" (fields {declared.fingerprint[:4].hex()})" if declared.models else ""
        settings["type"] = name_of(declared.hint) + fields
    if space.version:
        settings[STORED_VERSION] = space.version.hex()
    return settings


class Profiler:
    def __init__(self, settings: CacheSettings) -> None:
        self._profile = Profile({name: getattr(settings, name) for name in _SHARED_SETTINGS}, {})
        # By namespace: its coder and version when it was last described, and its settings as bytes.
        self._described: dict[str, tuple[object, bytes]] = {}
        # For each set of settings in the profile, a namespace that has it.
        self._examples: dict[bytes, str] = {}
        self.packed, self.digest = b"", ""

    def describe(self, spaces: list[Space]) -> dict[str, str]:
        """Add these namespaces. Returns, for each that is left out, one with the same settings."""
        named, described, changed = self._profile.namespaces, {}, not self.packed
        for space in spaces:
            # A function's return annotation gives a namespace a new coder.
            name, source = space.name, (space.coder, space.version, space.has_secrets)
            known, shape = self._described.get(name, (None, b""))
            if known != source or (shape not in self._examples and len(named) < _MOST_NAMED):
                settings = _settings(space)
                shape = msgspec.msgpack.encode(settings)
                room = _ALWAYS_NAMED if shape in self._examples else _MOST_NAMED
                if named.get(name) != settings and (name in named or len(named) < room):
                    named[name], changed = settings, True
                    self._examples = {old: n for old, n in self._examples.items() if n != name}
                if name in named:
                    self._examples.setdefault(shape, name)
            described[name] = source, shape
        self._described = dict(described)
        if changed:
            self.packed = messages.pack(self._profile)
            self.digest = xxh3_128_hexdigest(self.packed)
        return {
            name: self._examples[shape]
            for name, (_, shape) in described.items()
            if name not in named and shape in self._examples
        }
