"""Where an entry lives in the shared tier."""

from tiered._keys.text import name_text


def entry_prefix(prefix: bytes, namespace: str) -> bytes:
    return b"%b:%b:" % (prefix, name_text(namespace).encode())
