"""The backends' values: an int or a string as itself, and all else as a pickle, under a signature.

The local tier holds the pickle, so each reader gets a copy of its own and checks no signature.
"""

import pickle
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from tiered._base.interrupts import reraise_interrupt
from tiered._integration import Frozen
from tiered._values.pickling import PROTOCOL
from tiered._values.signing import SIGNATURE_BYTES, Signer

# A default for `thaw` that no value can be.
MISSING: Any = object()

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

    _exact_for_scalars = True  # So a write need not read its value back.

    def __init__(self, secrets: Iterable[str | bytes]) -> None:
        raw = (each if isinstance(each, bytes) else str(each).encode() for each in secrets)
        self._signer = Signer(raw, b"tiered.backends")

    def encode(self, frozen: Frozen, /) -> bytes:
        if isinstance(frozen, bytes):
            data = b"b" + frozen
        elif isinstance(frozen, str):
            data = b"s" + frozen.encode(errors="surrogatepass")
        else:
            data = b"i%x" % frozen
        return self._signer.signature(data) + data

    def decode(self, sealed: bytes, /) -> Frozen:
        kind, start = sealed[SIGNATURE_BYTES : SIGNATURE_BYTES + 1], SIGNATURE_BYTES + 1
        # An int runs no code, and a counter has to go on through a change of secret.
        if kind == b"i":
            return int(sealed[start:], 16)
        self._signer.verified(sealed)
        return sealed[start:].decode(errors="surrogatepass") if kind == b"s" else sealed[start:]
