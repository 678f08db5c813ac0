"""HMAC-SHA256, which is checked before anything from Redis is unpickled."""

import hmac
from collections.abc import Iterable

from tiered._values.format import Data

SIGNATURE_BYTES = 32


class Signer:
    """Signs with the first secret, and accepts any of them."""

    def __init__(self, secrets: Iterable[bytes], purpose: bytes) -> None:
        # Derived keys: what the application signs with the same secret is no valid entry.
        self.keys = tuple(hmac.digest(secret, purpose, "sha256") for secret in secrets)

    def signature(self, data: bytes) -> bytes:
        """It goes in front of the data."""
        return hmac.digest(self.keys[0], data, "sha256")

    def verified(self, signed: Data) -> memoryview:
        signature, data = signed[:SIGNATURE_BYTES], memoryview(signed)[SIGNATURE_BYTES:]
        for key in self.keys:
            if hmac.compare_digest(signature, hmac.digest(key, data, "sha256")):
                return data
        raise ValueError("the signature does not match")
