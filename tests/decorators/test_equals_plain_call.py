"""A decorated call gives what the plain call gives, whatever was called before it on any node.

For a longer search: `python tests/decorators/test_equals_plain_call.py 0 20000`.
"""

import asyncio
import copy
import inspect
import random
import sys

import pytest
from generated_calls import DATABASE, LANGUAGE, UNSET, Program

from tiered import Cache


class NoCache:
    def namespace(self, name, **settings):
        return self

    def cached(self, function=None, **options):
        return function or (lambda function: function)


async def outcome(function, call):
    args, kwargs = copy.deepcopy((call.args, call.kwargs), {id(UNSET): UNSET})
    LANGUAGE.set(call.language)
    result = function(*args, **kwargs)
    return await result if inspect.isawaitable(result) else result


async def compare(program, chance, caches, story):
    """Returns how many calls were answered from what another node had loaded."""
    DATABASE.reset()
    plain, nodes = program.run(NoCache()), [program.run(cache) for cache in caches]
    choices, shared = None, 0
    for _ in range(10):
        choices, call = program.draw_call(like=choices)
        order = chance.sample(range(len(nodes)), len(nodes))
        expected = await outcome(plain[call.receiver], call)
        change = chance.random()
        # Django's `method_decorator` decorates anew at each call, and so has no helpers.
        if change < 0.2 and program.binding != "method_decorator":
            story.append(f"node {order[-1]} invalidates {call}")
            DATABASE.update_last()
            await outcome(nodes[order[-1]][call.receiver].invalidate, call)
        elif change < 0.3:
            story.append(f"node {order[-1]} invalidates the price")
            DATABASE.price += 1
            caches[order[-1]].namespace("prices").invalidate(1)
        if change < 0.3:
            assert all(cache.catch_up() for cache in caches)
            expected = await outcome(plain[call.receiver], call)
        for turn, node in enumerate([order[0], *order]):
            story.append(f"node {node} makes {call}")
            queries = DATABASE.queries
            assert await outcome(nodes[node][call.receiver], call) == expected, "a wrong answer"
            loaded = DATABASE.queries > queries
            if turn == 1:
                assert not (loaded and program.always_stores), "the same call was loaded twice"
            shared += node != order[0] and not loaded
    return shared


def check(seed):
    chance, story = random.Random(seed), []
    program = Program(chance)
    caches = [
        Cache(f"memory://plain-call-{seed}", coherence_window="1m") for _ in range(1 + seed % 2)
    ]
    try:
        return asyncio.run(compare(program, chance, caches, story))
    except Exception as error:
        error.add_note("\n".join([f"Seed {seed}:", program.source, *story]))
        raise
    finally:
        for cache in caches:
            cache.close()


@pytest.mark.parametrize("first", range(0, 400, 200))
def test_a_decorated_call_equals_the_plain_call(first):
    shared = sum(map(check, range(first, first + 200)))
    assert shared > 600, "the nodes hardly shared their values"


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        try:
            check(seed)
        except Exception as error:
            print(f"{error!r}\n{error.__notes__[-1]}\n")
