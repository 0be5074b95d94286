"""The CPU target: machine code from LLVM, which XLA calls through its FFI."""

from __future__ import annotations

import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from autopm.backend.targets.llvm import arithmetic, ffi, host, nests, numbers, tiles
from autopm.backend.targets.llvm.handlers import features, handlers
from autopm.backend.targets.protocol import result_types
from planner.kernel.program import KernelProgram
from planner.kernel.support import KernelSupport

# LLVM's level of optimisation for programs with outputs. Their loops are written as they should run.
TILES_LEVEL = 1


@dataclass(frozen=True)
class CpuTarget:
    """`devices` is the number of devices that share this process's cores."""

    devices: int = 1

    def run(self, program: KernelProgram, arrays: Sequence[Array]) -> list[Array]:
        results = result_types(program, arrays)
        call = jax.ffi.ffi_call(self._handler(program), results, input_output_aliases=program.in_place)
        return list(call(*arrays))

    def _handler(self, program: KernelProgram) -> str:
        """Starts to compile the program in the background, and returns the name of its FFI handler."""
        if not program.statements and not program.outputs:
            return host.target(program, self.devices)
        if not tiles.suits(program):
            return nests.target(program, self.devices)
        name, threads = host.name_of(program, self.devices), host.threads_for(self.devices)
        return handlers.start(name, lambda: tiles.module(program, threads), TILES_LEVEL)

    def support(self) -> KernelSupport:
        lacks_half = platform.machine() == "x86_64" and not features()["f16c"]
        dtypes = numbers.SUPPORTED - ({"float16"} if lacks_half else set())
        return KernelSupport("cpu", dtypes, arithmetic.SUPPORTED, arithmetic.NEEDING_MATHS)

    def obstacle(self, device: Any) -> str:
        return ffi.obstacle() if os.name == "posix" else "they need a POSIX system"


def when_compiled(results: Sequence[Array]) -> list[Array]:
    """Returns the same results. Kernels compile in the background, and JAX's lowering waits for them here."""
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
