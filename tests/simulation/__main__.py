import argparse
import gc
import sys
import time

from .checker import check
from .mutations import MUTATIONS, mutated
from .report import explain, how_to_replay
from .world import simulate


def seed_range(text):
    first, end = text.split(":")
    return range(int(first), int(end))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("--seeds", type=seed_range, default="0:1000", metavar="FIRST:END")
    parser.add_argument("--replay", type=int, nargs="+", metavar="SEED", help="print histories")
    parser.add_argument("--without", choices=MUTATIONS, help="take a mechanism out of the engine")
    options = parser.parse_args()
    with mutated(options.without):
        if options.replay:
            return replay(options.replay, options.without)
        return sweep(options.seeds, options.without)


def replay(seeds, without):
    failed = False
    for seed in seeds:
        history = simulate(seed, tracing=True)
        print(explain(seed, history, without))
        failed |= bool(check(history))
    return failed


def sweep(seeds, without):
    # The default collector would take a tenth of the time.
    gc.freeze()
    gc.set_threshold(100_000)
    began, failed = time.process_time(), 0
    for seed in seeds:
        if violations := check(simulate(seed)):
            failed += 1
            rule, text = violations[0]
            print(f"seed {seed}: [{rule}] {text}\n{how_to_replay(seed, without)}", flush=True)
    print(f"{failed} of {len(seeds)} seeds failed, in {time.process_time() - began:.0f} s of CPU")
    return failed > 0


sys.exit(main())
