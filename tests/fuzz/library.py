"""Functions that the random programs call, as a particle-mesh code would have written them."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _corners(shape, positions, periodic, dtype):
    cells = jnp.floor(positions)[:, None] + np.array(list(itertools.product((0, 1), repeat=len(shape))), np.int8)
    weights = (1 - jnp.abs(positions[:, None] - cells)).prod(-1)
    index = cells.astype(dtype) % np.array(shape, dtype) if periodic else cells.astype(dtype)
    return tuple(index[..., dim] for dim in range(len(shape))), weights


def paint(grid, positions, periodic, dtype):
    index, weights = _corners(grid.shape, positions, periodic, dtype)
    return grid.at[index].add(weights, mode="drop")


def read(grid, positions, periodic, dtype):
    index, weights = _corners(grid.shape, positions, periodic, dtype)
    return (grid.at[index].get(mode="fill", fill_value=0) * weights).sum(-1)


def chunked(body, carry, rows, chunk, remainder_first):
    """Scans `body` over chunks of rows. The rows that are left over are handled first or last."""
    spare = len(rows) % chunk
    rest, most = (
        (rows[:spare], rows[spare:]) if remainder_first else (rows[len(rows) - spare :], rows[: len(rows) - spare])
    )
    results = []
    if spare and remainder_first:
        carry, result = body(carry, rest)
        results.append(result)
    carry, stacked = lax.scan(body, carry, most.reshape(-1, chunk, *rows.shape[1:]))
    results.append(None if stacked is None else stacked.ravel())
    if spare and not remainder_first:
        carry, result = body(carry, rest)
        results.append(result)
    return carry, None if stacked is None else jnp.concatenate(results)


def unrolled(step, state, items):
    """A Python loop, which tracing unrolls."""
    for item in items:
        state = step(state, item)
    return state


def force(positions, shape):
    modes = jnp.fft.fftn(paint(jnp.zeros(shape), positions, True, "int32"))
    waves = jnp.meshgrid(*map(jnp.fft.fftfreq, shape), indexing="ij", sparse=True)
    grids = (jnp.fft.ifftn(1j * k * modes / (1 + sum(each**2 for each in waves))).real for k in waves)
    return jnp.stack([read(grid, positions, True, "int32") for grid in grids], -1)


def score(*arrays):
    """A scalar to differentiate, in which neighbouring elements have different weights."""
    return sum((x.real * (np.arange(x.size) % 5 - 1).reshape(x.shape).astype(np.int8)).sum() for x in arrays)


def under(setting, fn):
    with setting:
        return fn()


def through_a_reference(x):
    scratch = jax.new_ref(x)
    scratch[0] += scratch[len(x) - 1]
    return scratch[...]


def through_a_shard_map(x):
    alone = jax.sharding.AbstractMesh((1,), ("own",), (jax.sharding.AxisType.Auto,))

    def local(block):
        return lax.psum(block, "own") + lax.ppermute(jnp.roll(block, 1, 0), "own", [(0, 0)])

    return jax.shard_map(local, mesh=alone, in_specs=jax.P("own"), out_specs=jax.P("own"))(x)


def nearest_image(offset, box):
    return offset - box * jnp.round(offset / box)


def candidates(positions, box, cells, capacity, by_search):
    """The particles in the cells around each particle. An empty slot holds the number of particles."""
    count, rank = positions.shape
    strides = cells ** np.arange(rank, dtype=np.int32)
    cell = jnp.floor(positions * (cells / box)).astype("int32") % cells
    key = (cell * strides).sum(-1)
    order = jnp.argsort(key)
    if by_search:
        slot = jnp.arange(count) - jnp.searchsorted(key[order], key[order])
    else:  # the particles of a cell that is too full overwrite each other
        slot = jnp.arange(count) % capacity
    table = jnp.full((cells**rank, capacity), count).at[key[order], slot].set(order, mode="drop")
    around = (cell[:, None] + np.array(list(itertools.product((-1, 0, 1), repeat=rank)), np.int32)) % cells
    return table[(around * strides).sum(-1)].reshape(count, -1)


def quarters(x):
    """`x` as a multiple of 1/4 between -4 and 4, with the gradient of `x / 2`."""
    fixed = lax.stop_gradient(x)
    return jnp.floor(4 * fixed) % 32 / 4 - 4 + (x - fixed) / 2


def on_the_host(x):
    """A running total that a callback computes, and that has no gradient."""
    x, total = lax.stop_gradient(x), lambda x: np.cumsum(x, dtype=x.dtype)
    return jax.pure_callback(total, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="sequential")
