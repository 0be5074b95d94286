"""The CUDA target: PTX from LLVM, which XLA's own custom call launches."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from autopm.backend.targets.cpu import when_compiled
from autopm.backend.targets.llvm import arithmetic, numbers, ptx
from autopm.backend.targets.protocol import KernelTarget, result_types
from planner.kernel.builder import KernelBuilder
from planner.kernel.program import Buffer, KernelProgram, Paint, Store
from planner.kernel.support import KernelSupport

# All PTX comes from one LLVM target machine, which is not thread-safe.
_compiling = threading.Lock()
# For each of JAX's clients, what went wrong with the trial kernel.
_failures: dict[Any, str] = {}


@dataclass(frozen=True)
class CudaTarget:
    def run(self, program: KernelProgram, arrays: Sequence[Array]) -> list[Array]:
        results = result_types(program, arrays)
        with _compiling:
            config = ptx.launch_config(program)
        options: dict[str, Any] = {"custom_call_api_version": 1, "legacy_backend_config": config}
        return list(jax.ffi.ffi_call(ptx.CALL, results, input_output_aliases=program.in_place, **options)(*arrays))

    def support(self) -> KernelSupport:
        has_library = ptx.libdevice() is not None
        return KernelSupport(
            "cuda", numbers.SUPPORTED, arithmetic.SUPPORTED, arithmetic.NEEDING_MATHS, has_library
        )

    def obstacle(self, device: Any) -> str:
        """Runs a trial kernel, once in each process. It uses a new thread to be outside the caller's trace."""
        if device is None:
            return ""
        if device.client not in _failures:
            with ThreadPoolExecutor(1) as pool:
                error = pool.submit(check, self, device).exception()
            first_line = "".join(str(error).splitlines()[:1])
            _failures[device.client] = (
                f"a trial kernel failed with {type(error).__name__}: {first_line:.200}" if error else ""
            )
        return _failures[device.client]


def check(target: KernelTarget, device: Any) -> None:
    """Reads, stores and paints on more rows than a block has threads, and raises unless all is as in NumPy."""
    rows, builder, f32 = ptx.THREADS + 44, KernelBuilder(), np.dtype(np.float32)
    column, table = Buffer(f32, (1, rows, 1)), Buffer(f32, (7,))
    x = builder.column("x", column)
    cell = builder.by("rem", builder.convert(builder.apply("floor", x), np.int32), 7)
    value = builder.apply("mul", builder.load("table", table, cell), x)
    kernel = builder.kernel(rows, {"read": Store(column, (value,))}, {"grid": Paint(table, "sum", (cell,), (x,))})
    given: dict[Any, np.ndarray] = {
        "x": np.arange(rows, dtype=f32).reshape(column.shape) / 2,
        "table": np.arange(7, dtype=f32),
        "grid": np.ones(7, f32),
    }
    arrays = jax.device_put([given[name] for name in (*kernel.operands, *kernel.paints)], device)
    read, grid = jax.jit(lambda *own: when_compiled(target.run(kernel.program, own)))(*arrays)
    cells = given["x"].astype(int) % 7
    if not np.array_equal(read, cells * given["x"]) or not np.array_equal(
        grid, 1 + np.bincount(cells.ravel(), given["x"].ravel())
    ):
        raise ArithmeticError("its result is wrong")
