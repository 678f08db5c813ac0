"""The Lua scripts, by the digest under which Redis knows them."""

from hashlib import sha1
from pathlib import Path

SOURCES: dict[bytes, bytes] = {}

# Invalidations and heartbeats must run on a full server, and must fail on a replica.
_EVEN_WHEN_FULL = "#!lua flags=allow-oom\n"


def _script(*files: str, first_line: str = "") -> bytes:
    folder = Path(__file__).with_name("lua")
    parts = [(folder / f"{file}.lua").read_text(encoding="utf-8") for file in files]
    source = (first_line + "".join(parts)).encode()
    digest = sha1(source, usedforsecurity=False).hexdigest().encode()
    SOURCES[digest] = source
    return digest


APPEND = _script("epoch", "append", first_line=_EVEN_WHEN_FULL)
FOLLOW = _script("epoch", "follow", first_line=_EVEN_WHEN_FULL)
CLAIM = _script("claim")
SWAP = _script("swap")
TAG_FLOORS = _script("tag_floors")
PUT_BLOB = _script("put_blob")
PUT_SMALL_BLOB = _script("put_blob", first_line=_EVEN_WHEN_FULL)
REPORTS = _script("reports")
