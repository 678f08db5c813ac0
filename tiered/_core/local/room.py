"""`total_local_bytes`: what all of a node's local tiers may hold together."""

from typing import Protocol

# The share that is freed before the tiers are compared again.
_SLACK = 0.02


class Tenant(Protocol):
    @property
    def bytes(self) -> int: ...

    def evict(self) -> None: ...


class Room:
    """Evicts from the largest tiers, down to a common size. Needs the node's lock."""

    __slots__ = ("_level", "_over", "_tenants", "free", "limit")

    def __init__(self, limit: int) -> None:
        self.limit = self.free = limit
        self._tenants: list[Tenant] = []
        self._over: list[Tenant] = []
        self._level = 0.0

    def let(self, tenant: Tenant, own_limit: int) -> None:
        self._tenants.append(tenant)
        more = max(own_limit - self.limit, 0)
        self.limit += more
        self.free += more

    def make(self, size: int) -> None:
        while self.free < size:
            if not self._over:
                self._choose(min(size + self.limit * _SLACK, self.limit) - self.free)
            if self._over[-1].bytes > self._level:
                self._over[-1].evict()
            else:
                self._over.pop()

    def _choose(self, wanted: float) -> None:
        held = 0
        for tenant in sorted(self._tenants, key=lambda each: -each.bytes):
            if self._over and tenant.bytes <= self._level:
                break
            self._over.append(tenant)
            held += tenant.bytes
            self._level = max(held - wanted, 0) / len(self._over)
        self._over.reverse()
