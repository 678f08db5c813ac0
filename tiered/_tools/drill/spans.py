"""Spans of time, and the grouping of records."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


class Span(NamedTuple):
    began: float
    ended: float

    def meets(self, began: float, ended: float) -> bool:
        return self.began <= ended and began <= self.ended

    def overlap(self, began: float, ended: float) -> float:
        return max(min(self.ended, ended) - max(self.began, began), 0)


def merged(spans: Iterable[Span]) -> list[Span]:
    result: list[Span] = []
    for span in sorted(spans):
        if result and span.began <= result[-1].ended:
            result[-1] = Span(result[-1].began, max(result[-1].ended, span.ended))
        else:
            result.append(span)
    return result


def grouped(items: Iterable[T], by: Callable[[T], K]) -> defaultdict[K, list[T]]:
    groups: defaultdict[K, list[T]] = defaultdict(list)
    for item in items:
        groups[by(item)].append(item)
    return groups
