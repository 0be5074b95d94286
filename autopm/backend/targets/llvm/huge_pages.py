"""Asks Linux for huge pages under the memory that XLA allocates for one call.

XLA's CPU back end gets its temporaries and results from `malloc` on every call. glibc maps large blocks afresh,
so the first touch of each 4 KiB page is a page fault, and those faults can take a third of a program's time.
With huge pages there are 512 times fewer, but many systems grant them only on request (`madvise`).

XLA does not tell where its allocations are. So the program starts with a custom call that has a few one-byte
results which nothing reads. XLA reuses each result's allocation for one of them, and puts the last near the start
of its temporaries. The handler then finds glibc's header just before it, which gives the size of the mapping.

If XLA places those bytes elsewhere, or `malloc` is not glibc's, no header is found and nothing happens. The
advice ends with the mapping, when XLA frees it, so the process keeps no memory and no setting.

Some virtual machines return free huge pages to their host every two seconds (*free page reporting*). Touching
such a page again is several times slower than faulting in small pages, which are mostly too scattered to be
returned. There, a program asks for huge pages only if it follows closely on another call, of itself or of another
program, whose pages it can reuse.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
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
# XLA may put small temporaries before the request's, so the header is looked for in this many pages.
_SEARCHED_PAGES = 16
# Linux has this advice from 5.14 on, and refuses it before. Python does not name it.
_MADV_POPULATE_READ = 22
# Under free page reporting: the longest time from the start of one call to that of the next that counts as often.
# The chance that the pages have gone back to the host grows with the pause, and huge ones stop paying about here.
OFTEN_SECONDS = 1.5
# Requests that are closer than this come from the devices of one call.
_SAME_CALL_SECONDS = 0.05
# The position of VIRTIO_BALLOON_F_REPORTING among the feature bits of the balloon device.
_REPORTING_FEATURE = 5
# When the latest call and the one before it began, in nanoseconds. The handlers of all programs share these.
_call_times = (ctypes.c_int64 * 2)()


def is_available() -> bool:
    return sys.platform == "linux" and hasattr(mmap, "MADV_HUGEPAGE") and not ffi.obstacle()


def reports_free_pages() -> bool:
    with contextlib.suppress(OSError):
        devices = Path("/sys/bus/virtio/drivers/virtio_balloon").glob("virtio*/features")
        return any(each.read_text()[_REPORTING_FEATURE:].startswith("1") for each in devices)
    return False


def requested_for(results: Sequence[Array]) -> list[Array]:
    """Returns a program's results unchanged, and makes the program start with the request for huge pages."""
    allocations = len(results) + 1
    name = handlers.start(f"autopm_huge_pages_{allocations}", lambda: _handler(allocations), 0)
    return _request_p.bind(*results, name=name, allocations=allocations)


def _handler(allocations: int) -> Code:
    code = Code()
    with (
        ffi.handler(code, 0, allocations) as pointers,
        code.when(_is_called_often(code) if reports_free_pages() else "true"),
    ):
        for pointer in pointers:
            with _mapping_of(code, pointer) as (start, size):
                code.call("i32", "madvise", f"ptr {start}", f"i64 {size}", f"i32 {mmap.MADV_HUGEPAGE}")
    return code


@contextlib.contextmanager
def _mapping_of(code: Code, pointer: str) -> Iterator[tuple[str, str]]:
    """Yields the start and size of the block that glibc has mapped around a pointer, if its header is found."""
    page = mmap.PAGESIZE
    own = code.call("ptr", "llvm.ptrmask.p0.i64", f"ptr {pointer}", f"i64 {-page}")
    with code.count(0, _SEARCHED_PAGES * page, page) as distance:
        start = code.at("i8", own, code.emit(f"sub i64 0, {distance}"))
        # The pointer's own page can be read. For an earlier one, this advice fails unless it can be.
        failure = code.call("i32", "madvise", f"ptr {start}", f"i64 {page}", f"i32 {_MADV_POPULATE_READ}")
        flags = code.emit(f"icmp eq i32 {failure}, 0"), code.emit(f"icmp eq i64 {distance}, 0")
        with code.when(code.emit(f"or i1 {flags[0]}, {flags[1]}")):
            # The header is two words: zero, and the size with its flags.
            zero, word = (code.emit(f"load i64, ptr {code.at('i64', start, i)}") for i in range(2))
            size = code.emit(f"xor i64 {word}, {_IS_MAPPED}")
            wrong_bits = code.emit(f"or i64 {zero}, {code.emit(f'and i64 {size}, {page - 1}')}")
            flags = code.emit(f"icmp eq i64 {wrong_bits}, 0"), code.emit(f"icmp ugt i64 {size}, {distance}")
            with code.when(code.emit(f"and i1 {flags[0]}, {flags[1]}")):
                yield start, size


def _is_called_often(code: Code) -> str:
    """Notes the time of this call, and returns whether the previous call was recent. A race costs only speed."""
    clock, times = code.stack("[2 x i64]"), f"inttoptr (i64 {ctypes.addressof(_call_times)} to ptr)"
    latest, previous = (code.at("i64", times, i) for i in range(2))
    code.call("i32", "clock_gettime", f"i32 {time.CLOCK_MONOTONIC}", f"ptr {clock}")
    seconds, nanoseconds = (code.emit(f"load i64, ptr {code.at('i64', clock, i)}") for i in range(2))
    now = code.emit(f"add i64 {code.emit(f'mul i64 {seconds}, {10**9}')}, {nanoseconds}")

    def is_within(limit: float, place: str) -> str:
        then = code.emit(f"load atomic i64, ptr {place} seq_cst, align 8")
        return code.emit(f"icmp slt i64 {code.emit(f'sub i64 {now}, {then}')}, {int(limit * 10**9)}")

    with code.when(code.emit(f"xor i1 {is_within(_SAME_CALL_SECONDS, latest)}, true")):
        before = code.emit(f"atomicrmw xchg ptr {latest}, i64 {now} seq_cst")
        code.do(f"store atomic i64 {before}, ptr {previous} seq_cst, align 8")
    return is_within(OFTEN_SECONDS, previous)


def _lower(context: Any, *results: Any, name: str, allocations: int) -> Sequence[Any]:
    # XLA keeps the call for its side effect. JAX is not told of that, since effects slow down its dispatch.
    probes = [jax.core.ShapedArray((1,), np.uint8)] * allocations
    jax.ffi.ffi_lowering(name, has_side_effect=True)(context.replace(avals_in=[], avals_out=probes))
    return results


_request_p = Primitive("autopm_request_huge_pages")
_request_p.multiple_results = True
_request_p.def_abstract_eval(lambda *types, **_: types)
mlir.register_lowering(_request_p, _lower)
