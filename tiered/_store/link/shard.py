"""One primary of a Cluster: whether it is down, and the ids that show a restart or a failover."""

import re
from typing import Any

from tiered._base.budget import Budget, Unavailable
from tiered._base.runtime import drive
from tiered._store.link.background import BackgroundQuery
from tiered._store.link.deployment import Address
from tiered._store.link.protocol import Argument
from tiered._store.link.resp import fields, pack
from tiered._store.link.server import Server, Shared
from tiered._store.link.waiting import again
from tiered._store.link.wire import Wire

# The node id shows a failover even where INFO is denied. Only the replication id shows a restart.
QUESTIONS: list[tuple[Argument, ...]] = [("HELLO",), ("CLUSTER", "MYID"), ("INFO", "replication")]
IDENTITY = re.compile(rb"(?:\A|master_replid:)([0-9a-f]{40})")


class Shard(Server):
    def __init__(self, shared: Shared, address: Address) -> None:
        super().__init__(shared, address)
        self.down: Unavailable | None = None
        self.demoted = False
        self.ids: list[bytes] = []
        self.allowed = QUESTIONS[:1]
        self.probe = BackgroundQuery(shared.parts, self.check)

    def dial(self, timeout: float) -> Wire:
        # Asked as part of connecting, so that no reply comes from a server of unknown identity.
        wire, replies = self.dialer.dial(timeout, QUESTIONS)
        answers = zip(QUESTIONS, replies, strict=True)
        self.allowed = [words for words, reply in answers if not isinstance(reply, Exception)]
        self.learn(replies)
        if len(self.ids) < 2 or not self.shared.counters.server:  # It may have restarted unseen.
            self.shared.counters.opened += 1
        self.shared.counters.note_connection()
        return wire

    def check(self, budget: Budget) -> None:
        questions = self.allowed
        try:
            replies = drive(self.send(budget, b"".join(map(pack, questions)), len(questions)))
        except Unavailable as error:
            self.fail(error)
            raise
        if questions == self.allowed:  # Otherwise a new connection has given newer replies.
            self.learn(replies)

    def learn(self, replies: list[Any]) -> None:
        self.demoted = fields(replies[0]).get(b"role") == b"replica"
        texts = [reply for reply in replies if isinstance(reply, bytes) and not self.demoted]
        ids = [found for text in texts for found in IDENTITY.findall(text)]
        if ids != self.ids:
            self.ids = ids
            self.shared.counters.opened += 1
        self.down = None

    def fail(self, error: Unavailable) -> None:
        self.down = again(error)
        self.ids = []
        self.unsubscribe()
