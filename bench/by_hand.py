"""`corpus.force` sharded by hand with `shard_map`: the fastest and leanest version known in plain JAX.

It needs even blocks, and is silently wrong once a particle moves further than `halo`.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from bench.corpus import _pm


def force(n, mesh, halo=8, tile=16384):
    """`mesh` has two axes. Particles are handled `tile` at a time, or all at once if that is None."""
    shape, names, parts = (n, n, n), mesh.axis_names, mesh.devices.shape
    block = (n // parts[0], n // parts[1], n)
    split = [axis for axis in (0, 1) if parts[axis] > 1]
    wide = [size + 2 * halo * (axis in split) for axis, size in enumerate(block)]
    half = n // 2 + 1
    padding = [(0, 0), (0, 0), (0, -half % parts[1])]

    def from_neighbours(x, axis):
        def send(start, step):
            ring = [(i, (i + step) % parts[axis]) for i in range(parts[axis])]
            return lax.ppermute(lax.slice_in_dim(x, start, start + halo, axis=axis), names[axis], ring)

        return send(x.shape[axis] - halo, 1), send(0, -1)

    def with_halo(x):
        for axis in split:
            low, high = from_neighbours(x, axis)
            x = jnp.concatenate([low, x, high], axis)
        return x

    def add_halo_to_owners(x):
        for axis in reversed(split):
            low, high = from_neighbours(x, axis)
            rest = block[axis] - halo
            x = lax.slice_in_dim(x, halo, halo + block[axis], axis=axis)
            for edge, width in ((low, (0, rest)), (high, (rest, 0))):
                x += jnp.pad(edge, [width if i == axis else (0, 0) for i in range(3)])
        return x

    def transpose(x, axis, cut, join):
        return lax.all_to_all(x, names[axis], cut, join, tiled=True) if axis in split else x

    def rfft(x):
        x = transpose(jnp.pad(jnp.fft.rfft(x), padding), 1, 2, 1)
        return jnp.fft.fft(transpose(jnp.fft.fft(x, axis=1), 0, 1, 0), axis=0)

    def irfft(x):
        x = jnp.fft.ifft(transpose(jnp.fft.ifft(x, axis=0), 0, 0, 1), axis=1)
        return jnp.fft.irfft(transpose(x, 1, 1, 2)[..., :half], n)

    def local(displacement):
        i, j = (lax.axis_index(name) for name in names)
        origin = jnp.array([i * block[0], j * block[1], 0])
        pos = _pm.lattice(block) + origin + displacement
        pos = pos.reshape(-1, min(tile or math.inf, math.prod(block)), 3)

        def cells(p):
            cell, weight = _pm.cic(p, shape)
            x, y, z = ((c - origin[a] + halo) % n if a in split else c for a, c in enumerate(cell))
            return (x * wide[1] + y) * wide[2] + z, weight

        def deposit(grid, p):
            cell, weight = cells(p)
            return grid.at[cell].add(weight, wrap_negative_indices=False), None

        def read(p):
            cell, weight = cells(p)
            values = (f.at[cell].get(mode="clip", wrap_negative_indices=False) for f in fields)
            return jnp.stack([(v * weight).sum(-1) for v in values], -1)

        density = lax.scan(deposit, jnp.zeros(math.prod(wide)), pos)[0]
        density_k = rfft(add_halo_to_owners(density.reshape(wide)))
        kx, ky, kz = _pm.wavevectors(shape)
        _, rows, columns = density_k.shape
        ky = lax.dynamic_slice_in_dim(ky, i * rows, rows, 1)
        kz = lax.dynamic_slice_in_dim(jnp.pad(kz, padding), j * columns, columns, 2)
        potential = density_k * _pm.inverse_k2((kx, ky, kz))
        fields = [with_halo(irfft(1j * k * potential)).ravel() for k in (kx, ky, kz)]
        return lax.map(read, pos).reshape(displacement.shape)

    spec = P(*names)
    return jax.jit(jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))
