"""Runs a row program as generated code, and says where and for what that is possible."""

from __future__ import annotations

import os
import platform
import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import Mesh

from autopm import compat
from autopm.backend.targets.llvm import arithmetic, ffi, host, numbers, ptx
from autopm.backend.targets.llvm.handlers import features, handlers
from autopm.settings import Settings
from planner.kernel.builder import KernelBuilder
from planner.kernel.program import Buffer, KernelProgram, Paint, Store
from planner.kernel.support import KernelSupport

# All PTX comes from one target machine.
_compiling = threading.Lock()


def run(program: KernelProgram, arrays: Sequence[Array], settings: Settings) -> list[Array]:
    """`arrays` are the program's operands, then the grids that it paints in place."""
    sharers = (
        len(settings.devices.local_devices)
        if settings.platform == "cpu" and isinstance(settings.devices, Mesh)
        else 1
    )
    return _call(program, arrays, settings.platform, sharers)


def when_compiled(results: Sequence[Array]) -> list[Array]:
    """The same results. Kernels for the host compile in the background, and JAX's lowering waits for them here."""
    if not results:
        handlers.finish()
    return _wait_p.bind(*results)


def _wait(_: Any, *operands: Any) -> Sequence[Any]:
    handlers.finish()
    return operands


_wait_p = Primitive("autopm_wait_for_kernels")
_wait_p.multiple_results = True
_wait_p.def_abstract_eval(lambda *types: types)
mlir.register_lowering(_wait_p, _wait, cacheable=False)


def _call(program: KernelProgram, arrays: Sequence[Any], where: str, sharers: int = 1) -> list[Array]:
    results = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in program.results]
    aliases = {len(program.operands) + i: len(program.stores) + i for i in range(len(program.paints))}
    if where == "cpu":
        return list(
            jax.ffi.ffi_call(host.target(program, sharers), results, input_output_aliases=aliases)(*arrays)
        )
    with _compiling:
        options: dict[str, Any] = {
            "custom_call_api_version": 1,
            "legacy_backend_config": ptx.launch_config(program),
        }
    return list(jax.ffi.ffi_call(ptx.CALL, results, input_output_aliases=aliases, **options)(*arrays))


def kernel_support(settings: Settings) -> KernelSupport | None:
    """What the planner asks of each op in a region, or `None` if XLA is to run them all."""
    if settings.kernels == "xla":
        return None
    if settings.platform == "cpu":
        obstacle = ffi.obstacle() if os.name == "posix" else "they need a POSIX system"
    elif settings.platform == "cuda":
        obstacle = _failure_on(device) if (device := _real_device(settings)) else ""
    elif settings.kernels == "auto":
        return None
    else:
        obstacle = "they are generated only for CPUs and NVIDIA GPUs"
    if not obstacle:
        return _support(settings.platform)
    message = f"autopm's native kernels cannot run on this {settings.platform} device: {obstacle}."
    if settings.kernels == "native":
        raise RuntimeError(f'{message} Pass kernels="auto" or kernels="xla".')
    warnings.warn(
        f'{message} Paints and reads use XLA\'s slower path; kernels="xla" chooses that quietly.',
        RuntimeWarning,
        stacklevel=2,
    )
    return None


def _support(where: str) -> KernelSupport:
    lacks_half = where == "cpu" and platform.machine() == "x86_64" and not features()["f16c"]
    dtypes = numbers.SUPPORTED - ({"float16"} if lacks_half else set())
    missing = arithmetic.NEEDING_MATHS if where == "cuda" and not ptx.libdevice() else frozenset()
    return KernelSupport(where, dtypes, arithmetic.SUPPORTED, missing)


def _real_device(settings: Settings) -> Any:
    """One of this process's devices in the mesh, unless they are only described, to compile for."""
    if not isinstance(settings.devices, Mesh):
        return None
    return next((device for device in settings.devices.devices.flat if compat.is_local(device)), None)


_failures: dict[Any, str] = {}


def _failure_on(device: Any) -> str:
    """What goes wrong with a tiny kernel, found out once a process. A new thread is outside the caller's trace."""
    if device.client not in _failures:
        with ThreadPoolExecutor(1) as pool:
            error = pool.submit(check, device).exception()
        first_line = "".join(str(error).splitlines()[:1])
        _failures[device.client] = (
            f"a trial kernel failed with {type(error).__name__}: {first_line:.200}" if error else ""
        )
    return _failures[device.client]


def check(device: Any) -> None:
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
    where = compat.platform_of(device)
    read, grid = jax.jit(lambda *own: when_compiled(_call(kernel.program, own, where)))(*arrays)
    cells = given["x"].astype(int) % 7
    if not np.array_equal(read, cells * given["x"]) or not np.array_equal(
        grid, 1 + np.bincount(cells.ravel(), given["x"].ravel())
    ):
        raise ArithmeticError("its result is wrong")
