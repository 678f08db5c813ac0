"""The codecs that a user can name."""

from typing import Any, Protocol, runtime_checkable

from tiered._base.errors import ConfigError
from tiered._values.signing import Signer


@runtime_checkable
class Codec(Protocol):
    """Turns values into bytes and back. Both methods are called from many threads.

    An exception in `decode` is a miss. Entries are marked with the class's name. Each value is
    decoded and compared before it is stored, by its type alone if it has no usable `==`. A local
    hit on a mutable value decodes it again.
    """

    def encode(self, value: Any, /) -> bytes: ...

    def decode(self, data: bytes, /) -> Any: ...


class SignedPickle:
    """Pickle, with an HMAC-SHA256 that is checked before anything is unpickled.

    Whoever knows the secret and can write to Redis can run code in every node.

    An entry signed with another secret is a miss. The signature neither hides a value nor ties it
    to its key, and pickle stores secrets and excluded fields like any others. A model whose fields
    have changed is a miss, but a change in an ordinary class goes unnoticed.
    """

    __module__ = "tiered"
    __slots__ = ("_signer",)

    def __init__(self, secret: str | bytes) -> None:
        if not isinstance(secret, str | bytes) or not secret.strip():
            raise ConfigError(
                "SignedPickle needs a secret: a str or bytes that is not empty and is the same on"
                " every node. `python -c 'import secrets; print(secrets.token_hex())'` makes one."
            )
        if isinstance(secret, str):
            secret = secret.encode(errors="surrogatepass")
        self._signer = Signer([secret], b"tiered.SignedPickle")

    def encode(self, value: Any, /) -> bytes:
        from tiered._values import pickling

        data = pickling.dumps(value)
        return self._signer.signature(data) + data

    def decode(self, data: bytes, /) -> Any:
        from tiered._values import pickling

        return pickling.loads(self._signer.verified(data))[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SignedPickle) and self._signer.keys == other._signer.keys

    def __hash__(self) -> int:
        return hash(self._signer.keys)

    def __repr__(self) -> str:
        return "SignedPickle(<secret>)"
