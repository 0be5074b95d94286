"""`grid.at[indices].set(values)` where both the grid and the rows are split, with one exchange.

Each row goes to the device that has its place, together with its number among all rows. There the greatest number
wins, so the last write does, as on one device. The rows are taken in batches, so that the messages need little
memory. Writing a row twice changes nothing, so the last batch may overlap the one before it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.runtime.blocks import along, position, real_elements
from autopm.runtime.combine import max_over_devices, scatter
from autopm.runtime.indexing import Passed
from autopm.runtime.runs import Runs, as_bits, cuts_of, from_bits, rows_at, with_rows
from autopm.runtime.sorting import Sorter
from planner.comm.runs import RunRounds
from planner.sharding.layout import NOWHERE, Layout, ceil_div, index_type

# A device's cells, and for each the number of the last row so far that has written to it.
_State = tuple[Array, Array]


def set_across(
    block: Array, indices: Sequence[Array], valid: Array, values: Array, grid: Layout, rows: Layout,
    passed: Passed, windows: Sequence[int], rounds: RunRounds, sorter: Sorter,
) -> Array:  # fmt: skip
    """Returns this device's block of the grid, after the `valid` rows of all devices have been written.

    `passed` is as in `ops.Indexing`. The `windows` are the dimensions of the rows that are sent whole.
    """
    points = [dim for dim in range(values.ndim) if dim not in windows]
    shape = [1 if dim in windows else size for dim, size in enumerate(values.shape)]
    if (real := real_elements(rows, points)) is not None:
        valid &= real
    dims = [*(dim for dim, own in enumerate(passed) if own not in windows), *map(list(passed).index, windows)]
    window = [values.shape[dim] for dim in windows]
    values = values.transpose([*points, *windows]).reshape(-1, *window)
    given, index = iter(indices), index_type(math.prod(rows.shape[dim] for dim in points))
    # A batch dimension is indexed by the rows' own positions along it.
    index_by_dim = {
        dim: next(given) if own is None else along(lax.iota(index_type(shape[own]), shape[own]), own, len(shape))
        for dim, own in enumerate(passed)
        if own not in windows
    }

    # XLA scatters most types quickly and unchanged. Turning those into bits would only cost a copy of the grid.
    is_plain = block.dtype.kind in "iuf" and block.dtype.itemsize >= 4
    stored = jnp.asarray if is_plain else as_bits

    def one_batch(number: Array, state: _State) -> _State:
        first = jnp.minimum(number * rounds.elements, len(values) - rounds.elements)

        def batch_of(per_row: Array) -> Array:
            return lax.dynamic_slice_in_dim(per_row, first, rounds.elements, allow_negative_indices=False)

        def flat_batch_of(per_point: Array) -> Array:
            return batch_of(jnp.broadcast_to(per_point, shape).ravel())

        owners, places = _addresses({dim: flat_batch_of(x) for dim, x in index_by_dim.items()}, grid, passed)
        owners = jnp.where(flat_batch_of(valid), owners, rounds.devices)
        numbers = _row_numbers(first + lax.iota(index, rounds.elements), rows, points)
        messages = [places, numbers, stored(batch_of(values))]
        return _after_sending(state, owners, messages, rounds, sorter)

    cells = stored(block.transpose(dims).reshape(-1, *window))
    winners = jnp.full(len(cells), -1, index)
    batches = np.asarray(ceil_div(len(values), rounds.elements), index)
    cells, _ = lax.fori_loop(np.zeros((), index), batches, one_batch, (cells, winners))
    cells = cells if is_plain else from_bits(cells, block.dtype)
    return cells.reshape([block.shape[dim] for dim in dims]).transpose(np.argsort(dims))


def _after_sending(
    state: _State, owners: Array, messages: list[Array], rounds: RunRounds, sorter: Sorter
) -> _State:
    """Writes all devices' messages: places, row numbers and values. An owner past the last device drops one."""

    def written(state: _State, is_here: Array, places: Array, numbers: Array, values: Array) -> _State:
        cells, winners = state
        winners = scatter(winners, jnp.where(is_here, places, NOWHERE), numbers, "max")
        has_won = is_here & (rows_at(winners, places) == numbers)
        return with_rows(cells, jnp.where(has_won, places, NOWHERE), values), winners

    def receive(state: _State, slots: Array, arrived: list[Array]) -> _State:
        return written(state, slots != NOWHERE, *(from_bits(x, like.dtype) for x, like in zip(arrived, messages)))

    def send(state: _State) -> _State:
        # Programs often send all their masked rows to one spare place. A row that the next overwrites is not sent.
        is_overwritten = jnp.pad((owners[1:] == owners[:-1]) & (messages[0][1:] == messages[0][:-1]), (0, 1))
        ordered, order = sorter(jnp.where(is_overwritten, rounds.devices, owners))
        # As bits, the parts of a message that have one width share an all-to-all.
        runs, sent = Runs(rounds, order, cuts_of(ordered, rounds.devices)), [as_bits(each) for each in messages]
        return runs.deliver(sent, runs.outboxes(sent), receive, state)

    is_own = owners == position(rounds.mesh, rounds.axes)
    any_leaves = max_over_devices((~is_own & (owners < rounds.devices)).any().astype(np.int32), rounds.mesh)
    return written(lax.cond(any_leaves > 0, send, lambda state: state, state), is_own, *messages)


def _addresses(indices: Mapping[int, Array], grid: Layout, passed: Passed) -> tuple[Array, Array]:
    """Each row's device, and its row-major place among the dimensions of that device's block that have indices."""
    dtype = index_type(grid.local_size)
    owners, places = jnp.zeros((), np.int32), jnp.zeros((), dtype)
    for dim, index in indices.items():
        if passed[dim] is not None:
            places = places * grid.local_shape[dim] + index.astype(dtype)
            continue
        for factor in grid.factors[dim]:
            digit = lax.rem(lax.div(index, index.dtype.type(factor.stride)), index.dtype.type(factor.size))
            owner = lax.div(digit, index.dtype.type(factor.block))
            owners = owners * grid.mesh.parts(factor.axes) + owner.astype(np.int32)
            places = places * factor.block + (digit - owner * factor.block).astype(dtype)
    return owners, places


def _row_numbers(positions: Array, rows: Layout, points: Sequence[int]) -> Array:
    """The numbers, among all devices' rows, of the rows at these flat positions in this device's block."""
    numbers, place_value = jnp.zeros_like(positions), 1
    for factor in reversed([factor for dim in points for factor in rows.factors[dim]]):
        block, first = positions.dtype.type(factor.block), position(rows.mesh, factor.axes).astype(positions.dtype)
        numbers += (first * block + lax.rem(positions, block)) * place_value
        positions, place_value = lax.div(positions, block), place_value * factor.size
    return numbers
