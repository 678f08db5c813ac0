"""A replica's snapshot in Redis, format 1: a manifest, and the filter's bytes in chunks.

The filter holds the texts of the namespace's keys. A snapshot expires after `rebuild_every`, kept
within a minute and a day. Its names follow `PREFIX::{PREFIX}blob:bloom:NAMESPACE:1:`.

    manifest   a `Manifest` as a MessagePack map, written last
    UPLOAD:N   the filter's bytes, from chunk 0 on
    lease      the token of the node that builds or uploads; it lapses in 4 s unless renewed,
               which ends once `keys()` has yielded nothing for 5 minutes

Two notices go through the log: `bloom built POSITION ID` ends older filters, and `bloom wanted`
asks for a new snapshot.
"""

import msgspec

from tiered._base.runtime import Runtime
from tiered._bloom.filter import Assembly, pieces
from tiered._bloom.layout import BadBytes
from tiered._core.node import Node
from tiered._guard.replica import Build, Replica
from tiered._keys.text import name_text
from tiered._store import events
from tiered._store.protocol import Cursor

VERSION = 1
# Small enough to hold up no other client, and to pass within `redis_timeout`.
CHUNK_BYTES = 256 << 10
_MOST_CHUNKS = 1 << 17


class Manifest(msgspec.Struct, frozen=True):
    build: Build
    # The chunks have every change up to here.
    cursor: Cursor
    # Part of the chunks' names, so that two uploads never mix.
    upload: str
    chunks: int
    # For operators.
    capacity: int
    nbytes: int
    estimated_error_rate: float


def blob_name(namespace: str, part: str) -> str:
    return f"bloom:{name_text(namespace)}:{VERSION}:{part}"


class Snapshots:
    """Each method may raise `NoReply`."""

    def __init__(self, node: Node, namespace: str, lifetime: float = 0) -> None:
        self._remote, self._log, self._lock = node.remote, node.log, node.spaces.lock
        self._namespace, self._seconds = namespace, lifetime

    async def manifest(self, runtime: Runtime) -> Manifest | None:
        return _parse(await self._get(runtime, "manifest"))

    async def save(self, runtime: Runtime, replica: Replica) -> bool:
        """False if the replica turned void, a later build is there, or Redis has no room."""
        bloom = replica.filter
        assert bloom is not None
        with self._lock:  # The cursor is read before the bits, so they cover it.
            cursor, void = self._log.cursor, replica.void
        if void:
            return False
        upload, chunks = self._remote.new_event_id().hex(), 0
        for piece in pieces(bloom, CHUNK_BYTES):
            if replica.void or not await self._put(runtime, f"{upload}:{chunks}", piece):
                break
            chunks += 1
        else:
            size = (bloom.capacity, bloom.nbytes, bloom.estimated_error_rate)
            if await self._publish(runtime, Manifest(replica.build, cursor, upload, chunks, *size)):
                return True
        await self._delete(runtime, upload, chunks)
        return False

    async def load(self, runtime: Runtime, manifest: Manifest, draft: Replica) -> bool:
        """Fill the draft. False if the snapshot, or the log behind it, is no longer whole."""
        # The log first, since it may wrap while the chunks arrive.
        if not await self._replay(runtime, manifest.cursor, draft):
            return False
        try:
            assembly = Assembly(await self._get(runtime, f"{manifest.upload}:0"))
            for index in range(1, manifest.chunks):
                piece = await self._get(runtime, f"{manifest.upload}:{index}")
                if draft.void or not piece:
                    return False
                assembly.feed(piece)
            bloom = assembly.finish()
        except BadBytes:
            return False
        with self._lock:
            draft.attach(bloom)
        return True

    async def _replay(self, runtime: Runtime, cursor: Cursor, draft: Replica) -> bool:
        """Apply the log from the cursor to its head. The open draft gets later changes anyway."""
        end = None
        while not draft.void:
            page = await self._remote.store.read_log(self._remote.budget(runtime), cursor)
            end = end or page.head
            asked = cursor
            for message in page.messages:
                event = events.unpack_event(message)
                changes = event and events.unpack_changes(event.payload)
                if not event or changes is None or event.previous != cursor.event_id:
                    return False
                with self._lock:
                    for change in changes:
                        if change.namespace == self._namespace:
                            draft.absorb(change, event.position)
                cursor = Cursor(event.epoch, event.position, event.event_id)
                if cursor == end:
                    break
            if cursor == end:
                return not draft.void
            if cursor == asked or cursor.position >= end.position:
                break
        return False

    async def _publish(self, runtime: Runtime, manifest: Manifest) -> bool:
        """Replace the stored manifest, unless that is of a later build."""
        raw = await self._get(runtime, "manifest")
        old = _parse(raw)
        rival = old and old.cursor.epoch == manifest.cursor.epoch and old.build
        if rival and manifest.build.began < rival.began <= self._log.floors.top:
            return False
        if not await self._put(runtime, "manifest", msgspec.msgpack.encode(manifest), raw):
            return False
        if old:
            await self._delete(runtime, old.upload, old.chunks)
        return True

    async def _delete(self, runtime: Runtime, upload: str, chunks: int) -> None:
        for index in range(chunks):
            await self._put(runtime, f"{upload}:{index}", b"")

    async def _get(self, runtime: Runtime, part: str) -> bytes:
        name = blob_name(self._namespace, part)
        return await self._remote.store.get_blob(self._remote.budget(runtime), name) or b""

    async def _put(
        self, runtime: Runtime, part: str, data: bytes, expect: bytes | None = None
    ) -> bool:
        budget, name = self._remote.budget(runtime), blob_name(self._namespace, part)
        return await self._remote.store.put_blob(budget, name, data, self._seconds, expect=expect)


def _parse(raw: bytes) -> Manifest | None:
    try:
        manifest = msgspec.msgpack.decode(raw, type=Manifest)
    except (ValueError, RecursionError):
        return None
    return manifest if 0 < manifest.chunks <= _MOST_CHUNKS else None
