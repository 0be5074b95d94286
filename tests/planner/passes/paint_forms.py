"""One cloud-in-cell paint and one read, written in the many ways in which users arrange corners and particles.

Every paint is a function of `(pos, shape)` and equals `_pm.paint`. Every read is a function of `(field, pos)` and
equals `_pm.read`.
"""

import functools

import jax.numpy as jnp
import numpy as np

from bench.corpus import _pm


def one_corner(pos, offset, shape):
    """The cell (N, 3) and the weight (N,) of one corner of each particle."""
    corner = jnp.floor(pos) + offset
    w = 1 - jnp.abs(pos - corner)
    return corner.astype(jnp.int32) % np.array(shape, np.int32), w[:, 0] * w[:, 1] * w[:, 2]


def corner_lists(pos, shape):
    """Four lists, of x, y, z and the weight, each with one (N,) array for each corner."""
    return zip(*((*cell.T, weight) for cell, weight in (one_corner(pos, each, shape) for each in _pm.CORNERS)))


def cic(pos, shape):
    cell, weight = _pm.cic(pos, shape)
    return *cell, weight


def stacked_vectors(pos, shape):
    cells, weights = zip(*(one_corner(pos, each, shape) for each in _pm.CORNERS))
    return *jnp.concatenate(cells).T, jnp.concatenate(weights)


def tiled(pos, shape):
    cell, weight = one_corner(jnp.tile(pos, (8, 1)), jnp.repeat(_pm.CORNERS, len(pos), axis=0), shape)
    return *cell.T, weight


def repeated(pos, shape):
    cell, weight = one_corner(jnp.repeat(pos, 8, axis=0), jnp.tile(_pm.CORNERS, (len(pos), 1)), shape)
    return *cell.T, weight


def each_list(arrange):
    return lambda pos, shape: [arrange(each) for each in corner_lists(pos, shape)]


def each_array(arrange):
    return lambda pos, shape: [arrange(each) for each in cic(pos, shape)]


def corners_first(x):
    return x.reshape(8, -1).sum(0)


def corners_last(x):
    return x.reshape(-1, 8).sum(1)


# How x, y, z and the weights are arranged, and how to sum over the corners in that arrangement.
ARRANGEMENTS = {
    "ravelled": (each_array(jnp.ravel), corners_last),
    "transposed": (each_array(jnp.transpose), corners_first),
    "transposed_and_ravelled": (each_array(lambda x: x.T.ravel()), corners_first),
    "as_cubes": (each_array(lambda x: x.T.reshape(2, 2, 2, -1)), corners_first),
    "stacked_first": (each_list(jnp.stack), corners_first),
    "stacked_last": (each_list(functools.partial(jnp.stack, axis=1)), corners_last),
    "stacked_first_and_ravelled": (each_list(lambda x: jnp.stack(x).ravel()), corners_first),
    "stacked_last_and_ravelled": (each_list(lambda x: jnp.stack(x, 1).ravel()), corners_last),
    "concatenated": (each_list(jnp.concatenate), corners_first),
    "concatenated_in_two_steps": (
        each_list(lambda x: jnp.concatenate([jnp.concatenate(x[:4]), jnp.concatenate(x[4:])])),
        corners_first,
    ),
    "concatenated_columns": (each_list(lambda x: jnp.concatenate([each[:, None] for each in x])), corners_first),
    "concatenated_vectors": (stacked_vectors, corners_first),
    "tiled": (tiled, corners_first),
    "repeated": (repeated, corners_last),
}


def arranged_paint(arrange, pos, shape):
    x, y, z, weight = arrange(pos, shape)
    return jnp.zeros(shape, pos.dtype).at[x, y, z].add(weight)


def arranged_read(arrange, total, field, pos):
    x, y, z, weight = arrange(pos, field.shape)
    return total(field[x, y, z] * weight)


def flat_paint(arrange, pos, shape):
    x, y, z, weight = arrange(pos, shape)
    return jnp.zeros(np.prod(shape), pos.dtype).at[(x * shape[1] + y) * shape[2] + z].add(weight).reshape(shape)


def in_turn(count, pos, shape):
    grid = jnp.zeros(shape, pos.dtype)
    for piece in jnp.array_split(pos, count):
        cell, weight = _pm.cic(piece, shape)
        grid = grid.at[cell].add(weight)
    return grid


def summed(count, pos, shape):
    return sum(_pm.paint(piece, shape) for piece in jnp.array_split(pos, count))


def summed_as_a_stack(count, pos, shape):
    return jnp.stack([_pm.paint(piece, shape) for piece in jnp.array_split(pos, count)]).sum(0)


def by_rows_of_a_reshape(count, pos, shape):
    pieces = pos.reshape(count, -1, 3)
    return sum(_pm.paint(pieces[i], shape) for i in range(count))


def strided(count, pos, shape):
    return sum(_pm.paint(pos[i::count], shape) for i in range(count))


def sliced_late(count, pos, shape):
    grid = jnp.zeros(shape, pos.dtype)
    for x, y, z, weight in zip(*(jnp.array_split(each, count) for each in cic(pos, shape))):
        grid = grid.at[x, y, z].add(weight)
    return grid


def pieces_of_stacked_corners(count, pos, shape):
    arrange = ARRANGEMENTS["stacked_first_and_ravelled"][0]
    return sum(arranged_paint(arrange, piece, shape) for piece in jnp.array_split(pos, count))


def pieces_corner_by_corner(count, pos, shape):
    grid = jnp.zeros(shape, pos.dtype)
    for piece in jnp.array_split(pos, count):
        for x, y, z, weight in zip(*corner_lists(piece, shape)):
            grid = grid.at[x, y, z].add(weight)
    return grid


def read_in_pieces(count, field, pos):
    return jnp.concatenate([_pm.read(field, piece) for piece in jnp.array_split(pos, count)])


def read_into_slices(count, field, pos):
    out, size = jnp.zeros(len(pos), pos.dtype), -(-len(pos) // count)
    for start in range(0, len(pos), size):
        out = out.at[start : start + size].set(_pm.read(field, pos[start : start + size]))
    return out


def read_by_rows_of_a_reshape(count, field, pos):
    return jnp.stack([_pm.read(field, piece) for piece in pos.reshape(count, -1, 3)]).ravel()


PAINTS = {name: functools.partial(arranged_paint, arrange) for name, (arrange, _) in ARRANGEMENTS.items()}
FLAT_PAINTS = {name: functools.partial(flat_paint, arrange) for name, (arrange, _) in ARRANGEMENTS.items()}
READS = {name: functools.partial(arranged_read, *pair) for name, pair in ARRANGEMENTS.items()}
# These take the number of pieces first.
PAINTS_IN_PIECES = [
    in_turn,
    summed,
    summed_as_a_stack,
    by_rows_of_a_reshape,
    strided,
    sliced_late,
    pieces_of_stacked_corners,
    pieces_corner_by_corner,
]
READS_IN_PIECES = [read_in_pieces, read_into_slices, read_by_rows_of_a_reshape]
