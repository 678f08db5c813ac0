"""The Lua scripts, by the digest under which Redis knows them."""

import re
from collections.abc import Sequence
from hashlib import sha1
from pathlib import Path

from tiered._store import events, protocol, record
from tiered._store.link.protocol import Argument, Command

SOURCES: dict[bytes, bytes] = {}

# Written into the scripts in place of their names. Times there are in positions.
_LIMITS = {
    **{name: value for name, value in vars(protocol).items() if type(value) is int},
    "LARGEST_TOTAL": record.LARGEST_TOTAL,
    "POSITIONS_A_SECOND": events.POSITIONS_A_SECOND,
    "BURST": round(protocol.BURST * events.POSITIONS_A_SECOND),
    "GAP_A_SUBSCRIBER": round(protocol.GAP_A_SUBSCRIBER * events.POSITIONS_A_SECOND),
    "LONGEST_GAP": round(protocol.LONGEST_GAP * events.POSITIONS_A_SECOND),
}


def call(digest: bytes, keys: Sequence[bytes], *arguments: Argument) -> Command:
    return keys[0], (b"EVALSHA", digest, len(keys), *keys, *arguments)


def _script(*files: str) -> bytes:
    folder = Path(__file__).with_name("lua")
    text = "".join((folder / f"{file}.lua").read_text(encoding="utf-8") for file in files)
    source = re.sub(r"\b[A-Z_]+\b", lambda name: str(_LIMITS.get(name[0], name[0])), text).encode()
    digest = sha1(source, usedforsecurity=False).hexdigest().encode()
    SOURCES[digest] = source
    return digest


WRITE = _script("server", "epoch", "publish", "floors", "raise", "request", "edit", "write")
EDIT_ON_SHARD = _script("request", "edit", "edit_on_shard")
FOLLOW = _script("when_full", "server", "epoch", "publish", "floors", "follow")
VOUCH = _script("when_full", "vouch")
BOOKMARK = _script("server", "bookmark")
CLAIM = _script("claim")
PEEK = _script("peek")
SWAP = _script("swap")
TAG_FLOORS = _script("floors", "tag_floors")
FOLLOW_KEYS = _script("when_full", "floors", "follow_keys")
PUT_BLOB = _script("put_blob")
REPORTS = _script("when_full", "server", "reports")
LACKS = _script("lacks")
