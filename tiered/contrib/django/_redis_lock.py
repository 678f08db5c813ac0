"""redis-py's lock, which django-redis hands out, held in an entry of the backend.

So `has_key`, `ttl` and `delete` see it, and its holder reads all that the last holder wrote.
"""

from collections.abc import Coroutine
from types import SimpleNamespace
from typing import Any, Literal, TypeVar

import redis
import redis.lock
from redis.connection import Encoder  # type: ignore[attr-defined]
from redis.exceptions import LockNotOwnedError

from tiered._base.errors import Unreachable
from tiered._base.runtime import BLOCKING, drive
from tiered._integration import KeyValues

T = TypeVar("T")

# With its methods replaced below, redis-py's lock needs only an encoder from its client.
_CLIENT = SimpleNamespace(get_encoder=lambda: Encoder("utf-8", "strict", False))  # type: ignore[no-untyped-call]


class RedisUnreachable(Unreachable, redis.ConnectionError):
    """Code that was written for django-redis catches redis-py's error."""


class Lock(redis.lock.Lock):
    def __init__(self, values: KeyValues, name: str, **options: Any) -> None:
        self._values = values
        super().__init__(_CLIENT, name, **options)

    def register_scripts(self) -> None:
        pass

    def do_acquire(self, token: Any) -> bool:
        ttl = self.timeout or None
        return self._ask(self._values.add(BLOCKING, self.name, _text(token), ttl, raises=True))

    def locked(self) -> bool:
        return self._ask(self._values.ttl(BLOCKING, self.name)) != 0

    def owned(self) -> bool:
        self._values.check_again()
        holder = self._ask(self._values.get(BLOCKING, self.name))
        return self.local.token is not None and holder == _text(self.local.token)

    def do_release(self, expected_token: Any) -> None:
        if not self._ask(self._values.delete(BLOCKING, self.name, _text(expected_token))):
            raise LockNotOwnedError("Cannot release a lock that's no longer owned")

    def do_extend(self, additional_time: Any, replace_ttl: bool) -> Literal[True]:
        left = 0 if replace_ttl else self._ask(self._values.ttl(BLOCKING, self.name))
        ttl = None if left is None else max(left + additional_time, 0.001)
        if not self._ask(self._values.touch(BLOCKING, self.name, ttl, _text(self.local.token))):
            raise LockNotOwnedError("Cannot extend a lock that's no longer owned")
        return True

    def do_reacquire(self) -> Literal[True]:
        return self.do_extend(self.timeout, replace_ttl=True)

    def _ask(self, flow: Coroutine[Any, Any, T]) -> T:
        """Raises in an outage, where the backend's calls return False or a stale value."""
        try:
            answer = drive(flow)
        except Unreachable as error:
            raise RedisUnreachable(str(error)) from None
        if answer is not True and (cause := self._values.outage()):
            raise RedisUnreachable(f"Redis is needed for this call: {cause}")
        return answer


def _text(token: bytes | str) -> str:
    """Tokens are stored as text, since the backend would try to unpickle bytes."""
    return (token.encode() if isinstance(token, str) else token).decode("latin-1")
