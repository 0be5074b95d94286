"""Asks Linux for huge pages under the memory that XLA allocates for one call.

XLA's CPU back end gets its temporaries and results from `malloc` on every call. glibc maps large blocks afresh,
so the first touch of each 4 KiB page is a page fault, and those faults can take a third of a program's time.
With huge pages there are 512 times fewer, but many systems grant them only on request (`madvise`).

XLA does not tell where its allocations are. So the program starts with a custom call that has a few one-byte
results which nothing reads. XLA reuses each result's allocation for one of them, and puts the last at the start
of its temporaries. The handler then finds glibc's header in the same page, which gives the size of the mapping.

If XLA places those bytes elsewhere, or `malloc` is not glibc's, no header is found and nothing happens. The
advice ends with the mapping, when XLA frees it, so the process keeps no memory and no setting.
"""

from __future__ import annotations

import mmap
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from autopm.backend.targets.llvm import ffi
from autopm.backend.targets.llvm.code import Code
from autopm.backend.targets.llvm.handlers import handlers

# A program whose blocks are all smaller than this has few page faults to save.
HUGE_PAGE_BYTES = 2**21
# The low bits of the size in the header of a block that glibc has mapped by itself (its `IS_MMAPPED`).
_IS_MAPPED = 2


def is_available() -> bool:
    return sys.platform == "linux" and hasattr(mmap, "MADV_HUGEPAGE") and not ffi.obstacle()


def requested_for(results: Sequence[Array], allocations: int) -> list[Array]:
    """Returns `results` unchanged, and makes the program that computes them start with the request.

    Args:
        results: Any values that the program keeps. They only stop JAX from dropping the request as dead code.
        allocations: How many allocations to cover: one for each of the program's results, and one more.
    """
    name = handlers.start(f"autopm_huge_pages_{allocations}", lambda: _handler(allocations), 0)
    return _request_p.bind(*results, name=name, allocations=allocations)


def _handler(allocations: int) -> Code:
    code, page = Code(), mmap.PAGESIZE
    with ffi.handler(code, 0, allocations) as pointers:
        for pointer in pointers:
            # The header is two words: zero, and the size with its flags. This page is mapped, so it can be read.
            start = code.call("ptr", "llvm.ptrmask.p0.i64", f"ptr {pointer}", f"i64 {-page}")
            zero, word = (code.emit(f"load i64, ptr {code.at('i64', start, i)}") for i in range(2))
            size = code.emit(f"xor i64 {word}, {_IS_MAPPED}")
            wrong_bits = code.emit(f"or i64 {zero}, {code.emit(f'and i64 {size}, {page - 1}')}")
            with code.when(code.emit(f"icmp eq i64 {wrong_bits}, 0")):
                code.call("i32", "madvise", f"ptr {start}", f"i64 {size}", f"i32 {mmap.MADV_HUGEPAGE}")
    return code


def _lower(context: Any, *results: Any, name: str, allocations: int) -> Sequence[Any]:
    # XLA keeps the call for its side effect. JAX is not told of that, since effects slow down its dispatch.
    probes = [jax.core.ShapedArray((1,), np.uint8)] * allocations
    jax.ffi.ffi_lowering(name, has_side_effect=True)(context.replace(avals_in=[], avals_out=probes))
    return results


_request_p = Primitive("autopm_request_huge_pages")
_request_p.multiple_results = True
_request_p.def_abstract_eval(lambda *types, **_: types)
mlir.register_lowering(_request_p, _lower)
