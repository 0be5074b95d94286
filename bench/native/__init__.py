"""Programs of the corpus as one would write them in C: the speed that autopm is compared with.

Each runs on two threads, takes a grid size that is a power of two, and is compiled on demand. That needs
gcc and single-precision FFTW (on Debian, libfftw3-dev).
"""

from __future__ import annotations

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

FLAGS = ("-O3", "-march=native", "-fno-math-errno", "-fno-trapping-math", "-fopenmp", "-shared", "-fPIC")
FFTW = ("-lfftw3f_omp", "-lfftw3f")
Function = Callable[[np.ndarray], np.ndarray]


@functools.cache
def is_available() -> bool:
    """Whether this machine can build the programs."""
    try:
        _library("force", *FFTW)
    except (OSError, subprocess.CalledProcessError):
        return False
    return True


def force(n: int) -> Function:
    """`corpus.force` on a grid of n³ cells."""
    library = _library("force", *FFTW)
    library.prepare(n)
    return _bound(library.force, np.zeros((n, n, n, 3), np.float32))


def multigrid(n: int) -> Function:
    """`corpus.multigrid` on a grid of n³ cells."""
    workspace = np.zeros(2 * n**3, np.float32)
    return _bound(_library("multigrid").solve, np.zeros((n, n, n), np.float32), n, workspace.ctypes)


def ranges(n: int) -> Function:
    """`corpus.ranges` for n³ particles. It takes their positions inside the box, in any order."""
    return _bound(_library("pairs").short_range, np.zeros((n**3, 3), np.float32), n**3, n)


def runner(name: str, n: int, x: np.ndarray) -> Callable[[], np.ndarray]:
    """A call of the C version of a program of the corpus, on that program's argument."""
    if name == "pairs":  # it has the forces of `ranges`, but takes displacements from a lattice
        name, x = "ranges", (np.indices((n, n, n), np.float32).transpose(1, 2, 3, 0) + x).reshape(-1, 3) % n
    return functools.partial({"force": force, "multigrid": multigrid, "ranges": ranges}[name](n), x)


def _library(name: str, *libraries: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name(f"{name}.c"), f"{folder}/{name}.so"
        subprocess.run(["gcc", *FLAGS, source, "-o", built, *libraries, "-lm"], check=True, capture_output=True)
        return ctypes.CDLL(built)


def _bound(function: Any, out: np.ndarray, *rest: Any) -> Function:
    """Wraps `function(x, out, *rest)`. Every call overwrites and returns the same `out`, as a C code would."""

    def run(x: np.ndarray) -> np.ndarray:
        function(np.ascontiguousarray(x, np.float32).ctypes, out.ctypes, *rest)
        return out

    return run
