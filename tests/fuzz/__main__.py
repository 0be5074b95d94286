"""python -m tests.fuzz --start 0 --count 500"""

import argparse
import contextlib
import sys
from collections import Counter

from tests.fuzz.runner import verdicts


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description="Compare random programs.")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100, help="how many seeds")
    parser.add_argument("--seeds", type=int, nargs="+", help="these seeds instead")
    parser.add_argument("--patience", type=float, default=180, help="seconds after which a seed has hung")
    options = parser.parse_args()
    seeds = options.seeds or range(options.start, options.start + options.count)
    failed, readers, tally = [], Counter(), Counter()
    with contextlib.suppress(KeyboardInterrupt):  # the tally so far is still of use
        for seed, text, fault, gathers, differentiated, seconds in verdicts(seeds, options.patience):
            if fault:
                failed.append(seed)
                print(text, fault, sep="\n", flush=True)
            readers.update(gathers)
            unruled = any(name.endswith("(no rule)") for name in gathers)
            tally.update(programs=1, seconds=seconds)
            tally.update(gathers=+bool(gathers), unruled=+unruled, gradients=+differentiated)
            if tally["programs"] % 100 == 0:
                print(f"{tally['programs']} of {len(seeds)} done, {len(failed)} failed", file=sys.stderr)
    print("{programs} programs, {gradients} of them gradients, in {seconds:.0f} CPU-seconds".format_map(tally))
    print(f"{tally['gathers']} gathered a large operand, {tally['unruled']} for want of a rule: {dict(readers)}")
    print(f"{len(failed)} failed", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
