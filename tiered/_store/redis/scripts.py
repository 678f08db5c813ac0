"""The Lua scripts, by the digest under which Redis knows them."""

import re
from collections.abc import Sequence
from hashlib import sha1
from pathlib import Path

from tiered._store import events, protocol, record, writes
from tiered._store.link.protocol import Argument, Command

SOURCES: dict[bytes, bytes] = {}

# Written into the scripts in place of their names. Times there are in positions.
_CONSTANTS = {
    **{name: value for name, value in vars(protocol).items() if type(value) is int},
    **{name: value for name, value in vars(record).items() if type(value) is int},
    **{each.name: each.value for each in (*events.Kind, *writes.Verb, *writes.Outcome)},
    "OVERFLOW": events.Cause.OVERFLOW.value,
    "REPEAT": events.Cause.REPEAT.value,
    "POSITIONS_A_SECOND": events.POSITIONS_A_SECOND,
    "BURST": round(protocol.BURST * events.POSITIONS_A_SECOND),
    "GAP_A_SUBSCRIBER": round(protocol.GAP_A_SUBSCRIBER * events.POSITIONS_A_SECOND),
    "LONGEST_GAP": round(protocol.LONGEST_GAP * events.POSITIONS_A_SECOND),
    "HIDDEN": "'HIDDEN from scripts'",
    # The formats that `commits.py` has too.
    "EDIT": "'<HBBBI8dd'",
    "RECEIPT": "'<dc8I8B'",
}


def call(digest: bytes, keys: Sequence[bytes], *arguments: Argument) -> Command:
    return keys[0], (b"EVALSHA", digest, b"%d" % len(keys), *keys, *arguments)


def _text(name: str) -> str:
    """A line `-- include NAME` stands for that file."""
    text = (Path(__file__).with_name("lua") / f"{name}.lua").read_text(encoding="utf-8")
    return re.sub(r"-- include (\w+)", lambda line: _text(line[1]), text)


def _script(name: str) -> bytes:
    text = re.sub(r"^ *(--.*\n)?", "", _text(name), flags=re.MULTILINE)
    text = re.sub(r"(?<!')\b[A-Z_]{3,}\b", lambda word: str(_CONSTANTS.get(word[0], word[0])), text)
    digest = sha1(source := text.encode(), usedforsecurity=False).hexdigest().encode()
    SOURCES[digest] = source
    return digest


WRITE = _script("write")
EDIT_ON_SHARD = _script("edit_on_shard")
FOLLOW = _script("follow")
VOUCH = _script("vouch")
BOOKMARK = _script("bookmark")
CLAIM = _script("claim")
PEEK = _script("peek")
SWAP = _script("swap")
TAG_FLOORS = _script("tag_floors")
FOLLOW_KEYS = _script("follow_keys")
PUT_BLOB = _script("put_blob")
REPORTS = _script("reports")
LACKS = _script("lacks")
