"""Runs loop nests."""

from __future__ import annotations

from jax import Array

from autopm.backend.kernels import Arrays, run_kernel
from autopm.backend.registry import Scope, lowering
from planner.lower.nests.launch import NestLaunch


@lowering(NestLaunch, with_scope=True)
def loop_nest(scope: Scope, op: NestLaunch, *blocks: Array) -> list[Array]:
    assert op.kernel
    # The kernel knows a painted grid by its position among the outputs, which may also be that of an input.
    grids = {name: blocks[name - len(op.outputs)] for name in op.kernel.paints if isinstance(name, int)}
    kernel = op.kernel._replace(paints=tuple(("grid", name) for name in grids))
    arrays: Arrays = dict(enumerate(blocks)) | {("grid", name): grid for name, grid in grids.items()}
    results = run_kernel(kernel, arrays, scope.settings, op.xla_tile)
    return [
        results[("grid", i) if i in grids else i].reshape(tensor.layout.local_shape)
        for i, tensor in enumerate(op.outputs)
    ]
