"""The backends' values: an int or a string as itself, and all else as a pickle, under a signature.

The local tier holds the pickle, so each reader gets a copy of its own and checks no signature.
"""

import hmac
import pickle
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from tiered._base.interrupts import reraise_interrupt

Frozen = int | str | bytes
# A default for `thaw` that no value can be.
MISSING: Any = object()

PROTOCOL = 5  # Fixed, so that nodes on different Pythons read each other.
_SIGNATURE_BYTES = 32
_dumps = partial(pickle.dumps, protocol=PROTOCOL)


def freeze(value: Any, dumps: Callable[[Any], bytes] = _dumps) -> Frozen:
    return value if type(value) is int or type(value) is str else dumps(value)


def thaw(frozen: Frozen | None, default: Any, loads: Callable[[bytes], Any] = pickle.loads) -> Any:
    """`default` for a miss, and for a pickle that no longer loads, as when its class has moved.

    Such an entry stays in Redis: during a deploy, the other release may still need it.
    """
    if type(frozen) is not bytes:
        return default if frozen is None else frozen
    try:
        return loads(frozen)
    except Exception as error:
        reraise_interrupt(error)
        return default


class Sealed:
    """A codec for frozen values. It signs with the first secret, and accepts any of them."""

    def __init__(self, secrets: Iterable[str | bytes]) -> None:
        raw = (each if isinstance(each, bytes) else str(each).encode() for each in secrets)
        # Derived keys: what the application signs with the same secret is no valid entry.
        self._keys = [hmac.digest(each, b"tiered.backends", "sha256") for each in raw]

    def encode(self, frozen: Frozen, /) -> bytes:
        if isinstance(frozen, bytes):
            data = b"b" + frozen
        elif isinstance(frozen, str):
            data = b"s" + frozen.encode(errors="surrogatepass")
        else:
            data = b"i%x" % frozen
        return hmac.digest(self._keys[0], data, "sha256") + data

    def decode(self, sealed: bytes, /) -> Frozen:
        signature, data = sealed[:_SIGNATURE_BYTES], memoryview(sealed)[_SIGNATURE_BYTES:]
        for key in self._keys:
            if hmac.compare_digest(signature, hmac.digest(key, data, "sha256")):
                kind, body = bytes(data[:1]), bytes(data[1:])
                if kind == b"s":
                    return body.decode(errors="surrogatepass")
                return int(body, 16) if kind == b"i" else body
        raise ValueError("the signature does not match")
