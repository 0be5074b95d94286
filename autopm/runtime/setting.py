"""`grid.at[indices].set(values)` where both the grid and the rows are split, with one exchange.

Each row goes to the device that has its place, together with its number among all rows. There the greatest number
wins, so the last write does, as on one device.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.runtime.blocks import along, global_index, position, real_elements
from autopm.runtime.combine import scatter
from autopm.runtime.indexing import Passed
from autopm.runtime.routing import NOWHERE
from autopm.runtime.runs import Runs, as_bits, cuts_of, from_bits, rows_at, with_rows
from autopm.runtime.sorting import Sorter
from planner.comm.runs import RunRounds
from planner.kernel.program import index_type
from planner.sharding.layout import Layout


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
    owners, places = _addresses(indices, grid, passed, windows, shape)
    owners, places, numbers = (
        jnp.broadcast_to(each, shape).ravel()
        for each in (jnp.where(valid, owners, rounds.devices), places, _row_numbers(rows, passed))
    )
    # Programs often send all their masked rows to one spare place. A row that the next overwrites is not sent.
    is_overwritten = jnp.pad((owners[1:] == owners[:-1]) & (places[1:] == places[:-1]), (0, 1))
    owners = jnp.where(is_overwritten, rounds.devices, owners)

    dims = [*(dim for dim, own in enumerate(passed) if own not in windows), *map(list(passed).index, windows)]
    window = [values.shape[dim] for dim in windows]
    cells = as_bits(block.transpose(dims).reshape(-1, *window))
    messages = [places, numbers, as_bits(values.transpose([*points, *windows]).reshape(-1, *window))]

    def write(state: tuple[Array, Array], is_here: Array, messages: Sequence[Array]) -> tuple[Array, Array]:
        (cells, winners), (places, numbers, values) = state, messages
        winners = scatter(winners, jnp.where(is_here, places, NOWHERE), numbers, "max")
        has_won = is_here & (rows_at(winners, places) == numbers)
        return with_rows(cells, jnp.where(has_won, places, NOWHERE), values), winners

    nobody = jnp.full(len(cells), -1, numbers.dtype)
    state = write((cells, nobody), owners == position(rounds.mesh, rounds.axes), messages)
    owners, order = sorter(owners)
    runs = Runs(rounds, order, cuts_of(owners, rounds.devices))
    # As bits, the parts of a message that have one width share an all-to-all.
    sent = [as_bits(each) for each in messages]

    def receive(state: tuple[Array, Array], slots: Array, arrived: list[Array]) -> tuple[Array, Array]:
        return write(state, slots != NOWHERE, [from_bits(x, like.dtype) for x, like in zip(arrived, messages)])

    cells, _ = runs.deliver(sent, runs.outboxes(sent), receive, state)
    return from_bits(cells, block.dtype).reshape([block.shape[dim] for dim in dims]).transpose(np.argsort(dims))


def _addresses(
    indices: Sequence[Array], grid: Layout, passed: Passed, windows: Sequence[int], shape: Sequence[int]
) -> tuple[Array, Array]:
    """Each row's device, and its row-major place in that device's block, not counting the windows' dimensions."""
    given, dtype = iter(indices), index_type(grid.local_size)
    owners, places = jnp.zeros((), np.int32), jnp.zeros((), dtype)
    for dim, row_dim in enumerate(passed):
        if row_dim is None:
            index = next(given)
            for factor in grid.factors[dim]:
                digit = lax.rem(lax.div(index, index.dtype.type(factor.stride)), index.dtype.type(factor.size))
                owner = lax.div(digit, index.dtype.type(factor.block))
                owners = owners * grid.mesh.parts(factor.axes) + owner.astype(np.int32)
                places = places * factor.block + (digit - owner * factor.block).astype(dtype)
        elif row_dim not in windows:
            places = places * shape[row_dim] + along(lax.iota(dtype, shape[row_dim]), row_dim, len(shape))
    return owners, places


def _row_numbers(rows: Layout, passed: Passed) -> Array:
    """Numbers that give the order in which one device would write the rows that can have the same place."""
    dims = [dim for dim in range(len(rows.shape)) if dim not in passed]
    numbers = jnp.zeros((), index_type(math.prod(rows.shape[dim] for dim in dims)))
    for dim in dims:
        numbers = numbers * rows.shape[dim] + along(
            global_index(rows, dim, numbers.dtype.type), dim, len(rows.shape)
        )
    return numbers
