"""How large a blocked filter must be.

The textbook formula falls short here: blocks get unequal numbers of keys, and the crowded ones
make most of the errors. Only operations that IEEE 754 defines exactly are used, so that every
platform arrives at the same size.
"""

import functools
import math
from typing import NamedTuple

from tiered._base.errors import ConfigError

ROUNDS = (1, 2)
MAX_BLOCKS = 1 << 28  # 16 GiB
MAX_CAPACITY = 10**10
MIN_ERROR_RATE = 1e-9
# Aims below the promise, so that a count of errors is under it too, not only on average.
MARGIN = 0.75


class Shape(NamedTuple):
    blocks: int
    rounds: int


def check(capacity: int, error_rate: float) -> None:
    if isinstance(capacity, bool) or not isinstance(capacity, int):
        raise ConfigError(f"capacity must be an int, not {type(capacity).__name__}")
    if not 1 <= capacity <= MAX_CAPACITY:
        raise ConfigError(f"capacity must be from 1 to {MAX_CAPACITY:,} keys")
    if not isinstance(error_rate, int | float) or not MIN_ERROR_RATE <= error_rate < 1:
        raise ConfigError(
            f"error_rate must be a number from {MIN_ERROR_RATE} to below 1 "
            f"(0.001 is one in a thousand), not {error_rate!r}"
        )


@functools.lru_cache(maxsize=64)
def shape_for(capacity: int, error_rate: float) -> Shape:
    """The smallest shape, to within 1%, that keeps `error_rate` with `capacity` keys."""
    shape = min(Shape(_blocks(capacity, error_rate * MARGIN, rounds), rounds) for rounds in ROUNDS)
    if shape.blocks > MAX_BLOCKS:
        raise ConfigError(
            f"a Bloom filter of capacity {capacity:,} and error_rate {error_rate} would pass the "
            "limit of 16 GiB: lower capacity or raise error_rate"
        )
    return shape


def _blocks(keys: int, error_rate: float, rounds: int) -> int:
    too_few, enough = keys // 400, 64 * keys
    while enough - too_few > max(1, enough // 100):
        middle = max(math.isqrt(too_few * enough), too_few + 1)
        if _error_rate(keys, middle, rounds) <= error_rate:
            enough = middle
        else:
            too_few = middle
    return enough


def _error_rate(keys: int, blocks: int, rounds: int) -> float:
    """The rate of an unlucky filter: three standard deviations above the mean."""
    usual = keys / blocks
    weight = total = 1.0  # Poisson weights of a block's number of keys, not yet normalised.
    one_clear = two_clear = 1.0  # The chances that one, or two, given bits of a word are clear.
    mean = square = 0.0
    for load in range(1, int(usual + 10 * math.sqrt(usual)) + 20):
        weight *= usual / load
        total += weight
        for _ in range(rounds):
            one_clear *= 63 / 64
            two_clear *= 62 / 64
        passes = 1 - one_clear
        if rounds == 2:  # One time in 64, both rounds name the same bit.
            passes = (passes + 63 * (1 - 2 * one_clear + two_clear)) / 64
        for _ in range(3):  # All eight words must pass.
            passes *= passes
        mean += weight * passes
        square += weight * passes * passes
    mean /= total
    spread = math.sqrt(max(square / total - mean * mean, 0) / blocks)
    same_hash = keys / (1 << 64)
    return mean + 3 * spread + same_hash
