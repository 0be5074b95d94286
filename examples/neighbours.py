"""Loops over the neighbours of particles, and friends-of-friends groups, written for one device.

Nothing here refers to autopm, and nothing has a capacity that a dense clump could overflow. Positions have the
shape (particles, 3), and the box is periodic.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

AROUND = np.array(list(itertools.product((-1, 0, 1), repeat=3)), np.int32)


class CellList(NamedTuple):
    """Particles sorted by the cell that they are in.

    Attributes:
        box: The side of the box.
        side: The number of cells along each side.
        order: The original row of each sorted particle.
        position: The sorted positions.
        cell: The three coordinates of each sorted particle's cell.
        start: The first sorted particle of each cell, followed by the number of particles.
    """

    box: float
    side: int
    order: Array
    position: Array
    cell: Array
    start: Array


def nearest_image(offset: Array, box: float) -> Array:
    return offset - box * jnp.round(offset / box)


def cell_number(cell: Array, side: int) -> Array:
    cell = cell.astype(int)  # with x64 this has 64 bits, which 2048³ cells need
    return (cell[..., 0] * side + cell[..., 1]) * side + cell[..., 2]


def cell_list(position: Array, box: float, reach: float) -> CellList:
    """Sorts the particles into cells that are at least `reach` wide. There are no more cells than particles."""
    if box < 3 * reach:
        raise ValueError(f"The box, {box:g} wide, must be at least three times the reach of {reach:g}.")
    side = max(3, min(int(box / reach), round(len(position) ** (1 / 3))))
    cell = jnp.floor(position * (side / box)).astype(jnp.int32) % side
    number = cell_number(cell, side)
    order = jnp.argsort(number)
    start = jnp.searchsorted(number[order], jnp.arange(side**3 + 1))
    return CellList(box, side, order, position[order], cell[order], start)


def over_neighbours(cells: CellList, visit: Callable[[Array, Array, Array], Array], initial: Array) -> Array:
    """For each sorted particle, applies `total = visit(total, j, offset)` to every particle in its 27 cells.

    `j` is that particle's sorted row, and `offset` points to it. A particle visits itself too.
    """

    def for_one(position: Array, cell: Array, total: Array) -> Array:
        def visit_particle(j: Array, total: Array) -> Array:
            return visit(total, j, nearest_image(cells.position[j] - position, cells.box))

        def visit_cell(total: Array, step: Array) -> tuple[Array, None]:
            number = cell_number((cell + step) % cells.side, cells.side)
            return lax.fori_loop(cells.start[number], cells.start[number + 1], visit_particle, total), None

        return lax.scan(visit_cell, total, AROUND)[0]

    return jax.vmap(for_one)(cells.position, cells.cell, initial)


def unsorted(cells: CellList, values: Array) -> Array:
    """Puts the values of the sorted particles back in the original order."""
    return jnp.zeros_like(values).at[cells.order].set(values, unique_indices=True)


def friends_of_friends(position: Array, box: float, link: float) -> Array:
    """Joins particles closer than `link`. Returns each one's root: the row of one member of its group."""
    cells = cell_list(position, box, link)

    def merge(state: tuple[Array, Array]) -> tuple[Array, Array]:
        root, _ = state

        def lower(lowest: Array, j: Array, offset: Array) -> Array:
            return jnp.where((offset**2).sum() < link**2, jnp.minimum(lowest, root[j]), lowest)

        # A particle passes the lowest root among its friends on to its own root, and then follows that root's
        # link. So whole groups merge at once, and a long chain needs few iterations.
        lowest = over_neighbours(cells, lower, root)
        lowest = lowest.at[root].min(lowest)
        lowest = lowest[lowest]
        return lowest, (lowest != root).any()

    root, _ = lax.while_loop(lambda state: state[1], merge, (jnp.arange(len(position)), jnp.array(True)))
    return unsorted(cells, cells.order[root])


def group_members(root: Array) -> Array:
    """The number of particles in each group, in its root's row. All other rows are zero."""
    return jax.ops.segment_sum(jnp.ones(len(root), jnp.int32), root, len(root))


def group_mean(values: Array, root: Array) -> Array:
    """The mean of a vector over each group, in its root's row."""
    return jax.ops.segment_sum(values, root, len(root)) / jnp.maximum(group_members(root), 1)[:, None]


def group_centre(position: Array, root: Array, box: float) -> Array:
    """The centre of mass of each group, in its root's row. A group may lie across the edge of the box."""
    return (position + group_mean(nearest_image(position - position[root], box), root)) % box
