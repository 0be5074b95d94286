"""Lowers the ops that sort particles by cell, and those that put them back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm import compat
from autopm.backend.kernels import run_kernel
from autopm.backend.registry import Scope, lowering
from autopm.backend.strays import CountingSort
from autopm.runtime import permutations, random, routing, strays
from autopm.runtime.permutations import Moves, Places, changed_if
from planner.ir.ops import WHILE_TRIPS
from planner.ir.ops.reordering import RandomBitsAt
from planner.kernel.builder import Kernel
from planner.kernel.program import index_type
from planner.lower.particles.cell_keys import DISORDER, KEYS
from planner.lower.particles.local_rows import destination_type
from planner.lower.reorders import CellSort, RowExchange

# The name under which the moves appear in XLA's profiles.
SCOPE = "reorder"
# The time of a sort, in units of the time of an iteration on rows that are in order.
SORT_COST = 4.0


@lowering(RandomBitsAt)
def random_bits_at(op: RandomBitsAt, keys: Array, numbers: Array) -> Array:
    layout = op.output.layout
    shape = [size if dim in op.rows else 1 for dim, size in enumerate(layout.local_shape)]
    numbers = numbers.transpose(np.argsort(op.rows)).reshape(shape)
    return random.bits(random.hashed_positions(keys, layout, {op.rows[-1]: numbers}), 8 * op.output.dtype.itemsize)


@lowering(RowExchange)
def permute_rows(op: RowExchange, is_needed: Array, targets: Array, *arrays: Array) -> list[Array]:
    layout, rounds, _ = op.transport
    return _moved_if(
        is_needed, op, arrays, lambda _, own: permutations.places_of_numbers(own, layout, rounds.axes), targets
    )


@lowering(CellSort, with_scope=True)
def reorder(scope: Scope, op: CellSort, history: Array, *inputs: Array) -> list[Array]:
    order, (layout, rounds, _), count = op.order, op.transport, len(op.rows)
    if order is None:
        return [history, jnp.zeros((), bool), *inputs[-count:]]

    def run(kernel: Kernel, name: Hashable, arrays: Sequence[Array]) -> Array:
        tile = order.xla_tile and min(order.xla_tile, kernel.program.rows)
        return run_kernel(kernel, dict(zip(order.names, (*inputs[:-count], *arrays))), scope.settings, tile)[name]

    def places(arrays: Sequence[Array], _: None) -> Places:
        rank = CountingSort(order.ranker) if order.ranker else routing.ranks_by_sorting
        return permutations.places_by_key(
            run(order.keys, KEYS, arrays), order.key_count, layout, rounds.axes, rank
        )

    # Whole numbers add up exactly, in any order, so all devices get the same sum and take the same decision.
    sampled, mesh = run(order.disorder, DISORDER, inputs[-count:]), layout.mesh
    total = lax.psum(sampled.astype(np.int32).sum(dtype=np.int32), mesh.names(mesh.live_axes))
    history, sorts = decided(
        op.trips_left, op.is_forced, history, total.astype(np.float32) / (sampled.size * mesh.size)
    )
    return [history, sorts, *_moved_if(sorts, op, inputs[-count:], places, None)]


def decided(trips: int | None, is_forced: bool, history: Array, disorder: Array) -> tuple[Array, Array]:
    """Returns the new history, and whether to sort.

    The disorder that remains just after a sort is due to clustering, and no sort would remove it. The next sort is
    due when the rest has cost as much time as a sort takes, if enough iterations are left to win that back. The
    first need not wait, since nothing suggests that the rows will fall into order by themselves.
    """
    runs, has_just_sorted, floor, lost = history
    floor = jnp.where(has_just_sorted > 0, disorder, jnp.minimum(floor, disorder))
    excess = disorder - floor
    lost += excess
    pays = excess * (WHILE_TRIPS if trips is None else trips - runs) >= SORT_COST
    is_due = (lost >= SORT_COST) | (runs == 0)
    sorts = runs % 2 == 0 if is_forced else (pays & is_due) | ((lost >= SORT_COST) & (trips is None))
    return jnp.stack([runs + 1, sorts.astype(runs.dtype), floor, jnp.where(sorts, 0, lost)]), sorts


def _moved_if(
    is_needed: Array,
    op: RowExchange,
    arrays: Sequence[Array],
    places_of: Callable[[Sequence[Array], Any], Places],
    targets: Array | None,
) -> list[Array]:
    """Moves the rows of the op's arrays, one group after another."""
    layout, rounds, counting_sort = op.transport
    lister = CountingSort(counting_sort) if counting_sort else strays.listed_by_sorting
    front, shapes = tuple(range(len(layout.shape))), [array.shape for array in arrays]

    def carried(i: int, array: Array) -> Array:
        """An array whose rows are not its leading dimensions goes flat through the loop of its group.

        Otherwise XLA would avoid its transposes by giving it another memory layout, in the user's loop too. It
        would then copy the array twice in every iteration, although few iterations move any rows.
        """
        return array if tuple(op.rows[i]) == front else array.ravel()

    def move_group(group: Sequence[int], moves: Moves, own: list[Array]) -> list[Array]:
        tables = [jnp.moveaxis(x.reshape(shapes[i]), op.rows[i], front) for i, x in zip(group, own)]
        tables = permutations.moved(tables, moves, rounds)
        return [carried(i, jnp.moveaxis(table, front, op.rows[i])) for i, table in zip(group, tables)]

    def move(state: tuple[Array, list[Array], Array | None]) -> tuple[Array, list[Array], Array | None]:
        # Without the barrier XLA would lift the work on unchanging targets out of the loop, and always do it.
        is_needed, arrays, targets = lax.optimization_barrier(state)
        moves = permutations.moves_to(
            places_of(arrays, targets), layout, rounds, lister, destination_type(rounds.devices)
        )
        for group in op.groups:
            # In a loop of its own, a group is back in its buffers before the next starts.
            own = [carried(i, arrays[i]) for i in group]
            own = changed_if(is_needed, functools.partial(move_group, group, moves), own)
            arrays = [own[group.index(i)].reshape(x.shape) if i in group else x for i, x in enumerate(arrays)]
        return is_needed, arrays, targets

    with compat.keeping([index_type(layout.local_size)]), jax.named_scope(SCOPE):
        return changed_if(is_needed, move, (is_needed, list(arrays), targets))[1]
