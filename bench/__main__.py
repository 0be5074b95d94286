"""Measures autopm beside C, JaxPM's own sharding, a version sharded by hand, sharded jit and one-device jit.

    python -m bench                  measure everything
    python -m bench force fluid      measure these subsets, and keep the other figures
    python -m bench particles        measure the subsets with pair forces, sorts and particles in no order
    python -m bench --redraw         only rewrite the tables and pictures

Everything is in float32, with a halo of 8 where a row says just "autopm". The figures are kept in
DOCS/performance.json. From that file come DOCS/img/*.png, the tables in DOCS/performance.md, and the table of
targets in bench/README.md. Each table stands between <!-- bench:NAME --> and <!-- /bench -->, where NAME is a
subset or "targets".
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench import cases, h100, native, plots, tables, traffic
from bench.targets import Results, Row

ROOT = Path(__file__).parent.parent
# These variables, which tests or users may have set, would change what is measured.
UNSET = ("AUTOPM_POISON", "AUTOPM_VERIFY", "JAX_ENABLE_X64", "JAX_COMPILATION_CACHE_DIR")


def accelerators() -> int:
    """The number of accelerators. Another process counts them, since this one would hold on to their memory."""
    code = "import jax; print(sum(device.platform != 'cpu' for device in jax.devices()))"
    return int(subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout)


def measured(case: cases.Case, accelerators: int) -> list[Row]:
    """Runs a case in a new process: on the accelerators if there are enough, and otherwise on CPU devices."""
    on_cpu = not case.runs or case.devices > accelerators
    env = {name: value for name, value in os.environ.items() if name not in UNSET}
    env |= {"JAX_NUM_CPU_DEVICES": str(case.devices)} | ({"JAX_PLATFORMS": "cpu"} if on_cpu else {})
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "figures.json")
        command = [sys.executable, "-m", "bench.measure", case.function, json.dumps(case.options), str(output)]
        subprocess.run(command, env=env, cwd=ROOT, check=True, capture_output=True, text=True)
        return json.loads(output.read_text(encoding="utf-8"))


def obstacle(name: str, accelerators: int) -> str:
    """The reason why a subset cannot be measured on this machine, or "" if it can."""
    if name == "h100" and not h100.is_installed():
        return "it needs the h100 extra"
    if name in ("published", "planned") and not all(map(importlib.util.find_spec, ("jax_md", "jax_sph", "jraph"))):
        return "it needs jax-md, jax-sph and jraph; bench/README.md says how to install them"
    if name == "traffic" and not traffic.COUNTERS.exists():
        return "it needs Linux"
    if name in ("multigrid", "pairs") and not native.is_available():
        return "it needs gcc and single-precision FFTW (libfftw3-dev)"
    if name == "gpu" and not accelerators:
        return "it needs a GPU"
    return ""


def publish(results: Results, docs: Path) -> None:
    """Merges `results` into the stored figures, rewrites all tables, and redraws the pictures of `results`."""
    record, pictures = docs / "performance.json", docs / "img"
    pictures.mkdir(parents=True, exist_ok=True)
    kept = stored(docs) | results
    record.write_text(json.dumps(kept, indent=1) + "\n", encoding="utf-8")
    for page in filter(Path.exists, (docs / "performance.md", docs.parent / "bench" / "README.md")):
        page.write_text(tables.refreshed(page.read_text(encoding="utf-8"), tables.blocks(kept)), encoding="utf-8")
    if "force" in results:
        plots.speed(results["force"], pictures / "speed.png")
    if "scaling" in results:
        plots.scaling(results["scaling"], pictures / "scaling.png")


def stored(docs: Path) -> Results:
    """The figures of earlier runs."""
    record = docs / "performance.json"
    try:
        return dict(json.loads(record.read_text(encoding="utf-8-sig"))) if record.exists() else {}
    except (ValueError, TypeError) as error:
        raise SystemExit(f"{record} is damaged ({error}). Restore it, or remove it and run all subsets.") from None


def main(arguments: list[str] | None = None) -> int:
    names = list(cases.subsets(cases.FULL))
    parser = argparse.ArgumentParser(
        "python -m bench", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "subsets", nargs="*", metavar="SUBSET", help=f"of {', '.join([*names, *cases.GROUPS])} (all)"
    )
    parser.add_argument("--quick", action="store_true", help="tiny sizes, which only show that it works")
    parser.add_argument("--docs", type=Path, help="where to write (docs/, but nowhere with --quick)")
    parser.add_argument("--redraw", action="store_true", help="measure nothing; rewrite tables and pictures")
    options = parser.parse_args(arguments)
    options.subsets = [name for given in options.subsets for name in cases.GROUPS.get(given, [given])]
    if options.redraw and (options.subsets or options.quick):
        parser.error("--redraw measures nothing, so it takes no subsets and no --quick")
    if unknown := [name for name in options.subsets if name not in names]:
        parser.error(f"no subset {unknown[0]!r}; choose from {', '.join(names)}")
    docs = options.docs or (None if options.quick else ROOT / "docs")
    if docs:
        recorded = stored(docs)  # a damaged record is refused before any time is spent
        if options.redraw:
            publish(recorded, docs)
            return 0
    subsets, results, failed = cases.subsets(cases.QUICK if options.quick else cases.FULL), {}, False
    present = accelerators()
    for name in options.subsets or names:
        if why := obstacle(name, present):
            print(f"## {name} is left out: {why}.\n")
            continue
        start = time.perf_counter()
        try:
            results[name] = [row for case in subsets[name] for row in measured(case, present)]
        except subprocess.CalledProcessError as error:
            print(f"{error.stderr[-2000:]}\n{name} failed with status {error.returncode}.\n", file=sys.stderr)
            failed = True
            continue
        print(f"## {name} ({time.perf_counter() - start:.0f} s)\n\n{tables.blocks(results)[name]}\n", flush=True)
        if docs:
            publish({name: results[name]}, docs)
    print(f"## targets\n\n{tables.blocks(results)['targets']}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
