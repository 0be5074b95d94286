"""Free tensors: those that are cheaper to recompute wherever they are needed than to store or send.

A tensor is *free* if it follows from small tensors alone, by ops that give each device its block without any
communication. A lattice of particle positions is free, and so is a grid of k² built from three lines of
wavenumbers. Three stages rely on this:

- The solver chooses no layout for a free tensor. It is computed anew in the layout of each of its users.
- A kernel computes the free tensors that it needs, instead of loading them.
- Rematerialisation does not count free tensors as live, since they are not stored in the first place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from planner.ir import ops
from planner.ir.graph import Op
from planner.ir.tensor import Tensor
from planner.sharding.scale import Scale


def is_free(op: Op, is_small_or_free: Callable[[Tensor], bool]) -> bool:
    """Whether the op's result is free, given a test that says which of its inputs are small or free."""
    if len(op.outputs) != 1 or op.effectful or not all(map(is_small_or_free, op.inputs)):
        return False
    if not (einsum := op.einsum):
        return isinstance(op, ops.Reshape)
    # A move may read across blocks, but its inputs can then be computed in whatever layout avoids that.
    communicates = einsum.reduction or (einsum.exchange and not isinstance(op, ops.Move))
    # Recomputing is wasteful if a device has to compute more than its own block of the result.
    shrinks = any(tensor.size > op.output.size for tensor in op.inputs)
    return not communicates and not shrinks and None not in einsum.outputs[0]


def free_tensors(steps: Iterable[Op], scale: Scale) -> dict[Tensor, Op]:
    """The free results of these ops, each with its producer. Small tensors are left out."""
    free: dict[Tensor, Op] = {}
    for op in steps:
        if is_free(op, lambda x: x in free or scale.is_small(x.size)) and not scale.is_small(op.output.size):
            free[op.output] = op
    return free
