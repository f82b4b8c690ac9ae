"""Check random programs, and shrink those that fail: `python -m tests.fuzz --count 500`."""

import argparse
import concurrent.futures
import functools
import multiprocessing
import os
import random
import sys

from tests.fuzz.shrink import report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--first", type=int, default=random.randrange(10**9), help="the first seed; random by default")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--shrink", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    os.environ["TQDM_DISABLE"] = "1"  # The workers would draw their progress bars over each other.
    seeds, failed = range(options.first, options.first + options.count), 0
    print(f"Seeds {seeds.start} to {seeds.stop - 1}", flush=True)
    # JAX keeps each compiled program mapped in memory, so workers are replaced now and then.
    for start in range(0, len(seeds), 50 * options.workers):
        with concurrent.futures.ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
            part = seeds[start : start + 50 * options.workers]
            for text in pool.map(functools.partial(report, shrink=options.shrink), part):
                failed += bool(text)
                print(f"\n{text}" if text else ".", end="", flush=True)
    print(f"\n{len(seeds) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
