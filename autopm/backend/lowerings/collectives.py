"""Lowerings of the ops that communicate. Reshards and moves are in the emitter and in `shapes.py`."""

from __future__ import annotations

from jax import Array

from autopm.backend.registry import lowering
from autopm.runtime import halos, lines
from planner.ir import ops


@lowering(ops.HaloFill)
def halo_fill(op: ops.HaloFill, block: Array) -> Array:
    return halos.fill(block, op.exchange, op.how)


@lowering(ops.HaloFold)
def halo_fold(op: ops.HaloFold, wide: Array) -> Array:
    return halos.fold(wide, op.exchange, op.how)


@lowering(ops.ExclusiveScan)
def exclusive_scan(op: ops.ExclusiveScan, totals: Array) -> Array:
    return lines.exclusive_scan(totals, op.inputs[0].layout, op.axis, op.how, op.reverse)
