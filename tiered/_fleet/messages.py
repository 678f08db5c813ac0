"""What nodes and operators leave for each other in Redis, format 1.

Each message is MessagePack `[format, body]`. Times are on the log server's clock, to which a node
knows its offset, so no two machines' clocks are compared. A reader skips the fields that it does
not know, so a field with a default can be added within the format.
"""

from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

VERSION = 1
ORDERS = "orders"
QUESTION = "question:"
# How long a question and its answers stay in Redis.
QUESTION_LIFETIME = 15.0
# In a report's stats: the sum of the namespaces that it does not list.
UNLISTED = ""
NOT_STORED = "not_stored."
# The state in the last report of a node that has closed.
LEFT = "left"
LONGEST_ORDER = 7 * 86_400.0

T = TypeVar("T")
Length = Annotated[float, Meta(ge=0, le=LONGEST_ORDER)]
Time = Annotated[float, Meta(ge=0, le=1e12)]


class Report(Struct, kw_only=True):
    """How one node is doing."""

    id: str
    name: str
    host: str
    pid: int
    state: str
    cause: str | None
    # Events in the log that it had not applied.
    lag: int
    pending: int
    allow_drills: bool
    # The drill that has cut it off, if one has.
    drill: str | None
    bypassed: list[str]
    # The namespaces whose Bloom filter is ready.
    guarded: list[str]
    # The digest of its `Profile`.
    profile: str
    # By namespace, the fields of `Stats` that are not zero, and `NOT_STORED` with each reason.
    stats: dict[str, dict[str, int | float]]
    time: Time = 0.0
    # How many namespaces are in `UNLISTED`.
    unlisted: int = 0
    # For a namespace that its profile leaves out, one there with the same settings.
    alike: dict[str, str] = {}
    # By namespace, the share of hits that it audits, the last keys that it found stale, and when.
    auditing: dict[str, float] = {}
    stale_keys: dict[str, list[str]] = {}
    stale_times: dict[str, list[Time]] = {}
    # The tools of 0.2.0 ask only the nodes that say this.
    answers: bool = True
    # How long Redis keeps this report. Up to 0.2.0 it was dropped when the node fell silent.
    kept: Length = 0.0
    # During a drill: the p99 and the longest of the reads since its last report, in seconds.
    latency: tuple[float, float] | None = None


class Profile(Struct):
    """A node's settings. They are large, and the same on most nodes, so they are stored once."""

    cache: dict[str, Any]
    namespaces: dict[str, dict[str, Any]]


class Bypass(Struct, frozen=True):
    """Replaces the namespace's previous bypass. With zero seconds, it only ends that one."""

    id: str
    issued: Time
    seconds: Length


class Audit(Bypass, frozen=True):
    """Begins, ends and is lifted as a bypass is."""

    share: Annotated[float, Meta(ge=0, le=1)]


class Drill(Struct, frozen=True):
    """The nodes wait for `before`, go without Redis for `seconds`, and are watched for `after`."""

    id: str
    issued: Time
    nodes: tuple[str, ...]
    before: Length
    seconds: Length
    after: Length
    called_off: bool = False


class Orders(Struct):
    bypasses: dict[str, Bypass] = {}
    drill: Drill | None = None
    audits: dict[str, Audit] = {}


class Question(Struct):
    """What do the nodes hold of this key? With no key, they only report on the namespace."""

    namespace: str
    text: str | None = None
    values: bool = False
    # Further keys. Releases up to 0.2.0 ignore them.
    more: list[str] = []
    # To be looked for in the ends of long keys, which Redis has only as hashes.
    words: list[str] = []


class Copy(Struct, kw_only=True):
    """An entry in a node's local tier."""

    # The key's, or that of one of its variants.
    text: str
    # "live", "absent", "stale" or "gone".
    state: str
    age: float
    expires_in: float | None
    tags: list[str]
    # A salted hash of its value, comparable only among the answers to one question.
    fingerprint: str | None
    # Whether Redis's entry holds the same. None if that is missing, or cannot be compared.
    same: bool | None
    # The encoded value, if values were asked for, it differs from Redis's, and it is small.
    payload: bytes = b""
    # For a value that is kept out of Redis: its type and, with `show_values`, its repr.
    type: str = ""
    shown: str = ""


class Answer(Struct):
    opened: bool
    copies: list[Copy] = []
    # The key may have variants, one for each context of its callers.
    varies: bool = False
    # Its Bloom filter says that the key does not exist.
    rejects: bool = False
    # The keys that do not fit the arguments of the namespace's function.
    mismatched: list[str] = []
    # By the hash in a long key's text, those of the question's words that its hashed part has.
    words: dict[str, str] = {}


def profile_blob(digest: str) -> str:
    return f"profile:{digest}"


def answer_blob(question: str, node: str) -> str:
    return f"answer:{question}:{node}"


def name_blob(node: str) -> str:
    return f"name:{node}"


def pack(message: Struct) -> bytes:
    return msgspec.msgpack.encode((VERSION, message), order="deterministic")


def unpack(data: bytes | None, kind: type[T]) -> T | None:
    """None for nothing, junk or another format."""
    try:
        version, body = msgspec.msgpack.decode(data or b"", type=tuple[int, msgspec.Raw])
        return msgspec.msgpack.decode(body, type=kind) if version == VERSION else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
