"""Shards arguments and constants for the executable, without any device or other process holding them whole."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding

from autopm import compat, meshes
from autopm.cluster import agreement
from autopm.io import reading
from autopm.io.padded import Padded
from autopm.runtime.blocks import on_key_data
from autopm.runtime.reshard import run_reshard_step
from planner.comm.reshard import steps_between
from planner.kernel.program import index_type
from planner.sharding.layout import Layout, Shape, ceil_div

# To compare a file argument between processes, it is read whole if it has at most this many elements.
SMALL_FILE = 1024


def place_all(
    function: str, values: Sequence[Any], shardings: Sequence[NamedSharding], shapes: Sequence[Shape]
) -> list[Array]:
    """Returns each of `values` with its sharding and padded shape. `function` is named in errors."""
    reading.check_in_memory(function, values)
    if files := [i for i, value in enumerate(values) if reading.is_stored(value)]:
        arrays = list(values)

        def read() -> None:
            for i in files:
                arrays[i] = placed(arrays[i], shardings[i], shapes[i])

        # If one process cannot read its block, all must raise, or the others would wait for it in a collective.
        agreement.on_all(agreement.processes_of(_concrete_mesh(shardings[0])), read)
        values = arrays
    return list(map(placed, values, shardings, shapes))


def _concrete_mesh(sharding: NamedSharding) -> Mesh:
    assert isinstance(sharding.mesh, Mesh), "Only a program with devices places arrays."
    return sharding.mesh


def process_local_values(arguments: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    """Yields the position and value of each argument of which every process has a copy of its own.

    Large files are left out, because each process reads only a part of them.
    """
    for i, argument in enumerate(arguments):
        if not reading.is_stored(argument):
            if getattr(argument, "is_fully_addressable", True):
                yield i, argument
        elif math.prod(argument.shape) <= SMALL_FILE:
            yield i, reading.whole(argument)


def padded(array: Array, shape: Shape) -> Array:
    """Pads an array with zeros at the end of each dimension, up to `shape`."""

    def pad(data: Array) -> Array:
        widths = [(0, new - old) for old, new in zip(array.shape, shape)]
        return jnp.pad(data, [*widths, *[(0, 0)] * (data.ndim - len(shape))])

    return array if array.shape == shape else on_key_data(pad, [array])


def with_zero_padding(array: Array, shape: Shape) -> Array:
    """Sets everything outside `shape` to zero. Inside a program, the contents of the padding are undefined."""

    def cleared(data: Array) -> Array:
        for dim, size in enumerate(shape):
            if size < data.shape[dim]:
                dtype = np.dtype(index_type(data.shape[dim]))
                with compat.keeping([dtype, data.dtype]):
                    is_real = lax.broadcasted_iota(dtype, data.shape, dim) < dtype.type(size)
                    data = lax.select(is_real, data, jnp.zeros_like(data))
        return data

    return array if array.shape == shape else on_key_data(cleared, [array])


@functools.lru_cache(64)
def _padder(shape: Shape, sharding: NamedSharding) -> Callable[[Array], Array]:
    return jax.jit(functools.partial(padded, shape=shape), out_shardings=sharding)


def placed(value: Any, sharding: NamedSharding, shape: Shape) -> Array:
    """Returns `value` with this sharding. An array that the mesh does not divide is first padded to `shape`."""
    if isinstance(value, Padded):
        return _repadded(value, sharding, shape)
    needs_padding = np.shape(value) != shape
    if reading.is_stored(value) or (needs_padding and not isinstance(value, Array)):
        return reading.in_blocks(value, sharding, shape)
    if needs_padding and value.sharding.device_set == sharding.device_set:
        return _padder(shape, sharding)(_on_mesh_of(value, sharding))
    value = padded(value, shape) if needs_padding else value
    if isinstance(value, Array) and value.sharding == sharding:
        return value
    if sharding.is_fully_addressable:
        return jax.device_put(value, sharding)
    if isinstance(value, Array) and not value.is_fully_addressable:
        return _moved(value, sharding)

    def by_blocks(data: Any) -> Array:
        # This does not copy a memory map, so only this process's blocks are read.
        host = np.asarray(data)
        dtype = jax.dtypes.canonicalize_dtype(host.dtype)
        return jax.make_array_from_callback(host.shape, sharding, lambda block: np.asarray(host[block], dtype))

    array = on_key_data(by_blocks, [value]) if hasattr(value, "dtype") else by_blocks(value)
    return compat.with_weak_type(array, jax.typeof(value).weak_type)


def _repadded(value: Padded, target: NamedSharding, shape: Shape) -> Array:
    """Returns the array of a `Padded` with the target's sharding, and with its padding changed to give `shape`."""
    array, given = value.padded, value.sharding
    if array.shape == shape:
        return placed(array, target, shape)
    if isinstance(given, NamedSharding) and given.mesh != target.mesh:
        # It moves between the meshes at a shape that both divide, so that it is whole on neither.
        blocks = zip(array.shape, given.shard_shape(array.shape), shape, target.shard_shape(shape))
        steps = [math.lcm(old // old_block, new // new_block) for old, old_block, new, new_block in blocks]
        common = tuple(step * ceil_div(size, step) for size, step in zip(array.shape, steps))
        array = placed(_padder(common, given)(array), target, common)
    return _resizer(value.shape, shape, target)(array)


@functools.lru_cache(64)
def _resizer(real: Shape, shape: Shape, sharding: NamedSharding) -> Callable[[Array], Array]:
    return jax.jit(lambda array: padded(array[tuple(map(slice, real))], shape), out_shardings=sharding)


def _on_mesh_of(array: Array, target: NamedSharding) -> Array:
    """Moves an array to the target's mesh, keeping it sharded where possible.

    A jitted function needs its argument on its own devices, in the same order.
    """
    given = array.sharding
    if isinstance(given, NamedSharding) and given.mesh == target.mesh:
        return array
    mesh = meshes.resolve(target.mesh, "auto")[0].mesh
    spec = meshes.outside_spec(Layout.blocks(mesh, array.shape, meshes.spec_axes(target.spec, mesh)))
    return placed(array, NamedSharding(target.mesh, spec), array.shape)


def _moved(array: Array, target: NamedSharding) -> Array:
    """Reshards an array that spans processes with autopm's own collectives.

    `device_put` would leave that to XLA, which may gather the whole array on each device.
    """
    given = array.sharding
    if isinstance(given, NamedSharding) and not given.is_equivalent_to(target, array.ndim):
        source = NamedSharding(target.mesh, given.spec) if given.mesh.shape == target.mesh.shape else None
        if source and source.is_equivalent_to(given, array.ndim):
            return _reshard(array.shape, source, target)(jax.device_put(array, source))
    return jax.device_put(array, target)


@functools.lru_cache(64)
def _reshard(shape: Shape, source: NamedSharding, target: NamedSharding) -> Callable[[Array], Array]:
    mesh = meshes.resolve(target.mesh, "auto")[0].mesh
    start, end = (Layout.blocks(mesh, shape, meshes.spec_axes(each.spec, mesh)) for each in (source, target))

    def reshard(block: Array) -> Array:
        moved = functools.reduce(run_reshard_step, steps_between(start, end), block)
        return compat.with_weak_type(moved, jax.typeof(block).weak_type)

    return jax.jit(
        jax.shard_map(reshard, mesh=target.mesh, in_specs=source.spec, out_specs=target.spec, check_vma=False),
        out_shardings=target,
    )
