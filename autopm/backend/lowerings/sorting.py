"""Lowerings of sorts, and of the searches and scatters that sort their rows by the device they go to."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from autopm import compat
from autopm.backend.registry import Scope, lowering
from autopm.backend.targets import selection
from autopm.backend.targets.protocol import KernelTarget
from autopm.runtime import searching, setting, sorting, split_sort
from planner.ir import ops
from planner.kernel.program import index_type
from planner.kernel.radix import radix_sort


@dataclass(frozen=True)
class RadixSorter:
    """The generated radix sort, as a `Sorter`. It compares by value, so `jit` can cache on it.

    Attributes:
        target: What runs the sort's program.
    """

    target: KernelTarget

    def __call__(self, word: Array) -> Sequence[Array]:
        program = radix_sort(word.size // word.shape[-1], word.shape[-1], word.dtype)
        return [each.reshape(word.shape) for each in self.target.run(program, [word.ravel()])[:2]]


def _sorter(scope: Scope, op: ops.Sorting) -> sorting.Sorter:
    target = selection.target_for(scope.settings)
    return RadixSorter(target) if op.sorter and target else sorting.sorted_by_xla


def _with_wide_positions(op: ops.Sorting) -> AbstractContextManager[Any]:
    """Enables 64-bit integers if positions in the op's tensors, or a little past their ends, need them."""
    return compat.keeping([index_type(3 * max(tensor.size for tensor in op.inputs))])


@lowering(ops.Sort, with_scope=True)
def sort(scope: Scope, op: ops.Sort, *operands: Array) -> Sequence[Array]:
    if not op.sorter:
        return lax.sort(operands, op.axis, op.is_stable, op.keys)
    with _with_wide_positions(op):
        return sorting.sort_block(operands, op.axis, op.keys, _sorter(scope, op))


@lowering(ops.DistributedSort, with_scope=True)
def distributed_sort(scope: Scope, op: ops.DistributedSort, *operands: Array) -> Sequence[Array]:
    with _with_wide_positions(op):
        return split_sort.sort_across(operands, op.inputs[0].layout, op.axis, op.keys, _sorter(scope, op))


@lowering(ops.Search, with_scope=True)
def search(scope: Scope, op: ops.Search, table: Array, queries: Array) -> Array:
    layouts = op.inputs[0].layout, op.output.layout
    with _with_wide_positions(op):
        return searching.search(table, queries, *layouts, op.side, op.output.dtype, _sorter(scope, op))


@lowering(ops.DistributedSet, with_scope=True)
def distributed_set(scope: Scope, op: ops.DistributedSet, block: Array, *per_row: Array) -> Array:
    (*indices, valid, values), grid, rows = map(jnp.asarray, per_row), op.inputs[0].layout, op.rows.layout
    how = op.passed, op.window_dims, op.rounds(grid, rows), _sorter(scope, op)
    with _with_wide_positions(op):
        return setting.set_across(jnp.asarray(block), indices, valid, values, grid, rows, *how)
