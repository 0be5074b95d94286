"""Compares random programs with their results on one device.

python -m tests.fuzz --count 3000 --jobs 2 --kernels both
python -m tests.fuzz --only neighbours sorts order
python -m tests.fuzz --only stencils --seeds 7 12 --show
"""

import argparse
import contextlib
import functools
import queue
import sys
import threading
from collections import Counter

from tests.fuzz.runner import verdicts, work
from tests.fuzz.themes import SHARES, theme_of


def in_parallel(streams):
    """Yields the items of several iterators as they arrive."""
    arrived = queue.SimpleQueue()

    def drain(stream):
        try:
            for item in stream:
                arrived.put(item)
        finally:
            arrived.put(None)

    for stream in streams:
        threading.Thread(target=drain, args=(stream,), daemon=True).start()
    for _ in streams:
        yield from iter(arrived.get, None)


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.fuzz", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100, help="the number of seeds")
    parser.add_argument("--seeds", type=int, nargs="+", help="run these seeds instead")
    parser.add_argument("--only", choices=SHARES, nargs="+", help="draw from these themes alone")
    parser.add_argument("--kernels", choices=("native", "xla", "both"), help="the back end (default: by seed)")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    parser.add_argument("--show", action="store_true", help="print every program, with its CPU time")
    parser.add_argument("--patience", type=float, default=180, help="seconds after which a seed counts as hung")
    options = parser.parse_args()
    seeds = options.seeds or range(options.start, options.start + options.count)
    job = functools.partial(work, themes=options.only, kernels=options.kernels)
    streams = [verdicts(seeds[i :: options.jobs], options.patience, job) for i in range(options.jobs)]
    failed, readers, tally, programs, times = [], Counter(), Counter(), Counter(), Counter()
    passed = Counter()
    with contextlib.suppress(KeyboardInterrupt):  # the tally so far is still of use
        for seed, text, fault, gathers, differentiated, features, seconds in in_parallel(streams):
            if fault or options.show:
                print(text, fault or f"# seed {seed} passed in {seconds:.2f} CPU-seconds\n", sep="\n", flush=True)
            failed += [seed] * bool(fault)
            readers.update(gathers)
            theme, unruled = theme_of(seed, options.only), any(name.endswith("(no rule)") for name in gathers)
            programs[theme] += 1
            times[theme] += seconds
            tally.update(gathers=+bool(gathers), unruled=+unruled, gradients=+differentiated)
            passed.update(features)
            if programs.total() % 100 == 0:
                print(f"{programs.total()} of {len(seeds)} done, {len(failed)} failed", file=sys.stderr)
    print(
        f"{programs.total()} programs, {tally['gradients']} of them gradients, in {times.total():.0f} CPU-seconds"
    )
    for theme, count in sorted(programs.items()):
        print(f"  {theme}: {count}, at {times[theme] / count:.2f} CPU-seconds each")
    print(f"{tally['gathers']} gathered a large operand, {tally['unruled']} for want of a rule: {dict(readers)}")
    print(f"{passed.pop('native', 0)} passed with generated kernels, and {passed.pop('xla', 0)} with XLA's")
    print("Plans with each kind of op:", ", ".join(f"{kind} {count}" for kind, count in sorted(passed.items())))
    print(f"{len(failed)} failed", *sorted(failed))
    return bool(failed) or programs.total() < len(seeds)


if __name__ == "__main__":
    sys.exit(main())
